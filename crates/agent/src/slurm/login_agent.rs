//! The login agent: runs Slurm's commands and reads job folders for the server. It keeps no state, and exits
//! with its connection.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use fabrun_host::private;
use fabrun_protocol::HostId;
use fabrun_protocol::allocation::STARTER;
use fabrun_protocol::frame;
use fabrun_protocol::login_agent::{AWAIT_SECONDS, Answer, Request, Site};

use super::submit::Slurm;
use crate::folders::HostFolder;
use crate::link::Outbox;

const MIN_POLL_INTERVAL: Duration = Duration::from_millis(10);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(500);
/// NFS cannot remove a folder while another machine has a file in it open.
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(10);

pub async fn serve(root: PathBuf) -> Result<()> {
    let (host, slurm) = (HostFolder::new(root, HostId::default()), Arc::new(Slurm::find()));
    let root = host.root.clone();
    let binary = PathBuf::from(std::env::args().next().unwrap_or_default()).canonicalize()?;
    let text = |path: &Path| path.to_string_lossy().into_owned();
    let site = Site {
        root: text(&root),
        starter: text(&binary.with_file_name(STARTER)),
        srun: slurm.path_of("srun").as_deref().map(text),
        uid: rustix::process::getuid().as_raw(),
    };
    let outbox = Outbox::to_stdout()?;
    outbox.send(&(0, Answer::Hello(site)), &[]).await;
    tokio::task::spawn_blocking(move || host.prune());
    let mut requests = frame::Reader::<_, (u64, Request)>::new(tokio::io::stdin());
    while let Some(((number, request), payload)) = requests.next().await? {
        let (root, slurm, outbox) = (root.clone(), slurm.clone(), outbox.clone());
        tokio::spawn(async move {
            // Any of these may block on a file server.
            let done = tokio::task::spawn_blocking(move || answer(&root, &slurm, request, &payload)).await;
            let (answer, payload) = match done.unwrap_or_else(|panic| Err(io::Error::other(panic))) {
                Ok(answered) => answered,
                Err(error) => (Answer::Failed(error.to_string()), Vec::new()),
            };
            outbox.send(&(number, answer), &payload).await;
        });
    }
    Ok(())
}

fn answer(root: &Path, slurm: &Slurm, request: Request, payload: &[u8]) -> io::Result<(Answer, Vec<u8>)> {
    let found =
        |bytes: Option<Vec<u8>>| bytes.map_or((Answer::Missing, Vec::new()), |bytes| (Answer::Done, bytes));
    let done = |()| (Answer::Done, Vec::new());
    match request {
        Request::Run { words, env } => slurm.run(&words, &env, payload, Stdio::piped()),
        Request::Submit { folder, job_name, options, env } => {
            slurm.submit(&root.join(folder), &job_name, &options, &env, payload)
        }
        Request::Find { folder, job_name } => {
            slurm.find_job(&root.join(folder), &job_name).map(|job| found(job.map(String::into_bytes)))
        }
        Request::Write { path, offset } => write(&root.join(path), offset, payload).map(done),
        Request::Read { path, offset, length } => read(&root.join(path), offset, length).map(found),
        Request::Await { path, quiet_seconds } => {
            await_change(&root.join(path), payload, Duration::from_secs(quiet_seconds)).map(found)
        }
        Request::Remove { folders } => {
            folders.iter().try_for_each(|folder| remove(&root.join(folder))).map(done)
        }
    }
}

fn write(path: &Path, offset: u64, bytes: &[u8]) -> io::Result<()> {
    let attempt = || {
        private::create_folder(path.parent().unwrap_or(path))?;
        File::options().create(true).truncate(false).write(true).open(path)?.write_all_at(bytes, offset)
    };
    attempt().map_err(|error| io::Error::other(format!("cannot write {}: {error}", path.display())))
}

/// Opening the folder and the file anew is what makes NFS look past its caches.
fn read(path: &Path, offset: u64, length: u64) -> io::Result<Option<Vec<u8>>> {
    let mut bytes = Vec::new();
    let _ = path.parent().map(File::open);
    let read = File::open(path).and_then(|mut file| {
        file.seek(SeekFrom::Start(offset))?;
        file.take(length).read_to_end(&mut bytes)
    });
    match read {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        read => read.map(|_| Some(bytes)),
    }
}

/// Polls, because file systems do not notify other machines of writes. The interval grows while nothing changes.
fn await_change(path: &Path, known: &[u8], quiet: Duration) -> io::Result<Option<Vec<u8>>> {
    let started = Instant::now();
    loop {
        let has_waited = started.elapsed() > Duration::from_secs(AWAIT_SECONDS);
        match read(path, 0, u64::MAX) {
            // It was replaced between the opening and the reading.
            Err(error) if error.kind() == io::ErrorKind::StaleNetworkFileHandle && !has_waited => {}
            Ok(content) if content.as_deref().unwrap_or_default() == known && !has_waited => {}
            other => return other,
        }
        std::thread::sleep(((quiet + started.elapsed()) / 20).clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL));
    }
}

fn remove(folder: &Path) -> io::Result<()> {
    let started = Instant::now();
    loop {
        match fabrun_host::removal::remove_tree(folder) {
            Err(_) if started.elapsed() < REMOVAL_TIMEOUT => std::thread::sleep(MAX_POLL_INTERVAL),
            result => return result,
        }
    }
}
