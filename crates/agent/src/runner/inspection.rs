//! What a job's processes are doing: their states, their Python stacks, and NCCL's own report.

use std::fs;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use fabrun_fabric::diagnosis::hang;
use fabrun_fabric::lines::printable;
use fabrun_protocol::job::Variables;
use fabrun_protocol::watchdog::{InspectedProcess, Inspection};
use futures_util::StreamExt;
use serde::Deserialize;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::{ChildStderr, ChildStdout};
use tokio::time::{Instant, timeout, timeout_at};

use super::nccl_settings::NcclSettings;
use super::processes::{Process, descendants, environment};
use super::shell_server::{Workspaces, listen};
use super::site::Site;
use super::workspace::Workspace;
use crate::folders::INSPECTION_SOCKET;

const RAS_ADDRESS: &str = "NCCL_RAS_ADDR";
/// The default RAS port of NCCL 2.24 and later. Several jobs of one user may listen on it at once.
pub const RAS_PORT: u16 = 28028;
/// The interval between two RAS queries, long enough for a working rank to make progress.
const RAS_INTERVAL: Duration = Duration::from_secs(2);
const TIMEOUT: Duration = Duration::from_secs(15);
const RANK_VARIABLES: [&str; 3] = ["RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK"];
const MAX_PROCESSES: usize = 128;
const MAX_FRAMES: usize = 12;
const MAX_RAS_BYTES: u64 = 32 << 10;
const DUMPS_AT_ONCE: usize = 8;

/// Unless the user has chosen one.
pub fn set_ras_port(env: &mut Variables, port: u16) {
    if NcclSettings::of(env).get(RAS_ADDRESS).is_none() {
        env.insert(RAS_ADDRESS.into(), format!("localhost:{port}"));
    }
}

/// Answers each connection with one inspection, as a line of JSON.
pub fn serve(site: &Site, workspaces: Workspaces) -> Result<()> {
    let listener = listen(site, INSPECTION_SOCKET)?;
    tokio::spawn(async move {
        while let Ok((mut stream, _)) = listener.accept().await {
            let Some(workspace) = workspaces.borrow().clone() else { continue };
            let json = serde_json::to_string(&take(&workspace).await).unwrap_or_default();
            let _ = timeout(TIMEOUT, stream.write_all(format!("{json}\n").as_bytes())).await;
        }
    });
    Ok(())
}

pub async fn take(workspace: &Workspace) -> Inspection {
    let deadline = Instant::now() + TIMEOUT;
    let mut processes: Vec<_> = descendants().iter().take(MAX_PROCESSES).map(describe).collect();
    let pids: Vec<_> = processes.iter().map(|process| process.pid).collect();
    let (mut notes, mut ras, mut is_ras_steady) = (Vec::new(), None, false);
    let ask_twice = async {
        let first = ras.insert(ask_ras(workspace, &pids).await?);
        tokio::time::sleep(RAS_INTERVAL).await;
        let second = ask_ras(workspace, &pids).await?;
        is_ras_steady = hang::is_ras_steady(first, &second);
        ras.replace(second)
    };
    let dump_all = async {
        let pythons = pids.iter().copied().enumerate().filter(|(_, pid)| is_python(*pid));
        let dumps: Vec<_> =
            pythons.map(|(index, pid)| async move { (index, python_stack(workspace, pid).await) }).collect();
        let mut dumps = futures_util::stream::iter(dumps).buffered(DUMPS_AT_ONCE);
        while let Some((index, stack)) = dumps.next().await {
            match stack {
                Ok(stack) => processes[index].stack = stack,
                Err(error) => notes.extend(notes.is_empty().then(|| format!("no Python stack: {error:#}"))),
            }
        }
    };
    let (dumped, asked) = tokio::join!(timeout_at(deadline, dump_all), timeout_at(deadline, ask_twice));
    notes.extend(dumped.err().map(|_| "py-spy did not finish in time".into()));
    notes.extend(asked.is_err().then(|| "NCCL's RAS did not answer in time".into()));
    Inspection { processes, ras, is_ras_steady, notes }
}

fn read_of(pid: i32, file: &str) -> Vec<u8> {
    fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default()
}

fn describe(process: &Process) -> InspectedProcess {
    let pid = process.id.as_raw_pid();
    // Reading these waits for the process's memory, which one that is stuck in a driver may hold.
    let env = if process.state == 'D' { None } else { environment(pid) };
    let value = |name: &str| env.as_ref()?.get(name)?.parse().ok();
    InspectedProcess {
        pid,
        name: printable(read_of(pid, "comm").trim_ascii()),
        rank: RANK_VARIABLES.into_iter().find_map(value),
        state: process.state,
        stack: Vec::new(),
    }
}

fn is_python(pid: i32) -> bool {
    let program = fs::read_link(format!("/proc/{pid}/exe")).ok();
    let name = program.and_then(|path| Some(path.file_name()?.as_encoded_bytes().to_vec()));
    name.unwrap_or_else(|| read_of(pid, "comm")).starts_with(b"python")
}

#[derive(Deserialize)]
struct Thread {
    thread_name: Option<String>,
    frames: Vec<Frame>,
}

#[derive(Deserialize)]
struct Frame {
    name: String,
    filename: String,
    short_filename: Option<String>,
    line: i64,
}

async fn python_stack(workspace: &Workspace, pid: i32) -> Result<Vec<String>> {
    // Pausing a process that is stopped, or stuck in a driver, would never return.
    let words = ["py-spy", "dump", "--json", "--nonblocking", "--pid", &pid.to_string()].map(String::from);
    let mut command = workspace.command(&words, false);
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = workspace.processes.spawn(command).ok().context("py-spy is not on the job's PATH")?;
    let (stdout, stderr) =
        child.handle.stdout.take().zip(child.handle.stderr.take()).expect("both were piped");
    let (mut stdout, mut stderr) = (ChildStdout::from_std(stdout)?, ChildStderr::from_std(stderr)?);
    let (mut json, mut said) = (Vec::new(), Vec::new());
    tokio::try_join!(stdout.read_to_end(&mut json), stderr.read_to_end(&mut said))?;
    let Ok(threads) = serde_json::from_slice::<Vec<Thread>>(&json) else {
        bail!("py-spy said: {}", printable(said.split(|byte| *byte == b'\n').next().unwrap_or_default()));
    };
    // Threads have names only once `threading` is imported, and the oldest is listed last.
    let main =
        threads.iter().find(|thread| thread.thread_name.as_deref() == Some("MainThread")).or(threads.last());
    let describe = |Frame { name, filename, short_filename, line }: &Frame| {
        printable(format!("{name} ({}:{line})", short_filename.as_ref().unwrap_or(filename)).as_bytes())
    };
    Ok(main.iter().flat_map(|thread| &thread.frames).take(MAX_FRAMES).map(describe).collect())
}

/// The inodes of a process's open sockets.
pub fn sockets_of(pid: i32) -> impl Iterator<Item = String> {
    let files = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    let targets = files.filter_map(|file| fs::read_link(file.path()).ok());
    targets.filter_map(|target| Some(target.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.into()))
}

/// Whether one of these processes listens on the port, and not another job's.
fn holds_port(pids: &[i32], port: u16) -> bool {
    const LISTENING: &str = "0A";
    let tables =
        ["tcp", "tcp6"].map(|name| fs::read_to_string(format!("/proc/net/{name}")).unwrap_or_default());
    let rows =
        tables.iter().flat_map(|table| table.lines()).map(|row| row.split_whitespace().collect::<Vec<_>>());
    let listening =
        rows.filter(|row| row.len() > 9 && row[3] == LISTENING && row[1].ends_with(&format!(":{port:04X}")));
    let inodes: Vec<_> = listening.map(|row| row[9]).collect();
    !inodes.is_empty()
        && pids.iter().copied().flat_map(sockets_of).any(|inode| inodes.contains(&inode.as_str()))
}

async fn ask_ras(workspace: &Workspace, pids: &[i32]) -> Option<String> {
    let settings = NcclSettings::of(&workspace.env);
    let address = settings.get(RAS_ADDRESS).map_or(format!("localhost:{RAS_PORT}"), str::to_owned);
    if !holds_port(pids, address.rsplit(':').next()?.parse().ok()?) {
        return None;
    }
    let (mut stream, mut report) = (tokio::net::TcpStream::connect(address).await.ok()?, Vec::new());
    stream.write_all(b"verbose status\n").await.ok()?;
    stream.take(MAX_RAS_BYTES).read_to_end(&mut report).await.ok()?;
    Some(report.split(|byte| *byte == b'\n').map(|line| printable(line) + "\n").collect())
}
