//! Writes a job's output to disk. A full disk never stops the job: the output waits in memory, from where
//! an agent fetches it. If there is too much, the middle is dropped, with a notice in its place.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{SystemTime, UNIX_EPOCH};

use fabrun_host::socket;
use fabrun_protocol::frame::CHUNK_BYTES;
use fabrun_protocol::spool::{HEADER, NOTICE, Record, Source};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::folders::JobFolder;

/// The limit for the backlog, and again for the tail.
const MEMORY_BYTES: usize = 32 << 20;
/// Disk space that is set aside until the end, for the last output and the final status.
const RESERVE_BYTES: usize = 256 << 10;

/// The bytes that follow the file's. They keep their offsets, since the server may have them already.
struct Backlog {
    /// How much is on disk. A record may be there in part.
    offset: u64,
    bytes: Vec<u8>,
}

pub struct Spool {
    file: File,
    reserve: PathBuf,
    backlog: Arc<Mutex<Backlog>>,
    /// Whether an agent can fetch the backlog.
    is_served: bool,
    /// The latest records, which follow the backlog and have no offsets yet.
    tail: VecDeque<Vec<u8>>,
    tail_bytes: usize,
    /// Between the backlog and the tail.
    dropped_bytes: usize,
    error: Option<String>,
}

fn now_micros() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_micros() as i64)
}

fn lock(backlog: &Mutex<Backlog>) -> MutexGuard<'_, Backlog> {
    backlog.lock().expect("no holder of this lock panics")
}

/// A piece of a supervisor's backlog. It is empty if that has been written to the spool meanwhile.
pub async fn fetch_backlog(job: &JobFolder, offset: u64) -> io::Result<Vec<u8>> {
    let (mut stream, mut piece) = (socket::connect(&job.backlog_socket())?, Vec::new());
    stream.write_u64(offset).await?;
    stream.read_to_end(&mut piece).await.map(|_| piece)
}

async fn serve_backlog(listener: tokio::net::UnixListener, backlog: Arc<Mutex<Backlog>>) {
    loop {
        let Ok((mut stream, _)) = listener.accept().await else {
            tokio::time::sleep(super::DISK_RETRY).await;
            continue;
        };
        let backlog = backlog.clone();
        tokio::spawn(async move {
            let offset = stream.read_u64().await?;
            let piece = {
                let backlog = lock(&backlog);
                let rest =
                    offset.checked_sub(backlog.offset).and_then(|start| backlog.bytes.get(start as usize..));
                rest.and_then(|rest| rest.chunks(CHUNK_BYTES).next()).unwrap_or_default().to_vec()
            };
            stream.write_all(&piece).await
        });
    }
}

impl Spool {
    pub fn create(job: &JobFolder, is_served: bool) -> io::Result<Self> {
        let file = File::create(job.spool())?;
        file.write_all_at(HEADER, 0)?;
        let reserve = job.path.join("reserve");
        // Not every file system can set space aside.
        let flags = rustix::fs::FallocateFlags::empty();
        let _ = rustix::fs::fallocate(File::create(&reserve)?, flags, 0, RESERVE_BYTES as u64);
        let backlog = Arc::new(Mutex::new(Backlog { offset: HEADER.len() as u64, bytes: Vec::new() }));
        if is_served {
            tokio::spawn(serve_backlog(socket::bind(&job.backlog_socket())?, backlog.clone()));
        }
        let tail = VecDeque::new();
        Ok(Self { file, reserve, backlog, is_served, tail, tail_bytes: 0, dropped_bytes: 0, error: None })
    }

    /// How much is on disk.
    pub fn len(&self) -> u64 {
        lock(&self.backlog).offset
    }

    /// How much more an agent can fetch.
    pub fn served_bytes(&self) -> u64 {
        if self.is_served { lock(&self.backlog).bytes.len() as u64 } else { 0 }
    }

    pub fn has_backlog(&self) -> bool {
        self.error.is_some()
    }

    pub fn warning(&self) -> Option<String> {
        let error = self.error.as_ref()?;
        Some(format!("the job's output cannot be written to the host's disk: {error}"))
    }

    /// Where the next record will start.
    pub fn end(&self) -> u64 {
        let backlog = lock(&self.backlog);
        backlog.offset + (backlog.bytes.len() + self.tail_bytes) as u64
    }

    pub fn append(&mut self, source: Source, output: &[u8]) {
        self.append_at(now_micros(), source, output);
    }

    pub fn append_at(&mut self, micros: i64, source: Source, output: &[u8]) {
        let record = Record { source, micros, output };
        if self.error.is_none() {
            record.encode_into(&mut lock(&self.backlog).bytes);
            self.flush();
        } else if self.is_served && self.tail.is_empty() && self.served_bytes() < MEMORY_BYTES as u64 {
            record.encode_into(&mut lock(&self.backlog).bytes);
        } else {
            let mut encoded = Vec::new();
            record.encode_into(&mut encoded);
            self.tail_bytes += encoded.len();
            self.tail.push_back(encoded);
            self.shorten_tail(MEMORY_BYTES);
        }
    }

    fn shorten_tail(&mut self, limit: usize) {
        while self.tail_bytes > limit
            && let Some(oldest) = self.tail.pop_front()
        {
            self.tail_bytes -= oldest.len();
            self.dropped_bytes += oldest.len();
        }
    }

    fn commit_tail(&mut self) {
        let bytes = &mut lock(&self.backlog).bytes;
        if let dropped @ 1.. = std::mem::take(&mut self.dropped_bytes) {
            let notice = format!("about {dropped} bytes of output are missing here: the disk was full");
            Record { source: NOTICE, micros: now_micros(), output: notice.as_bytes() }.encode_into(bytes);
        }
        bytes.extend(self.tail.drain(..).flatten());
        self.tail_bytes = 0;
    }

    fn write_backlog(&self) -> io::Result<()> {
        let mut backlog = lock(&self.backlog);
        while !backlog.bytes.is_empty() {
            let written = self.file.write_at(&backlog.bytes, backlog.offset)?;
            backlog.offset += written as u64;
            backlog.bytes.drain(..written);
        }
        Ok(())
    }

    pub fn flush(&mut self) {
        let written = self.write_backlog().and_then(|()| {
            self.commit_tail();
            self.write_backlog()
        });
        self.error = written.err().map(|error| error.to_string());
    }

    /// Frees the reserve, once there will be no more output.
    pub fn close(&mut self) {
        self.flush();
        if !self.is_served {
            // Only what fits in the reserve will ever be read, and the last output is the most useful.
            self.shorten_tail(RESERVE_BYTES / 2);
        }
        self.commit_tail();
        let _ = fs::remove_file(&self.reserve);
    }

    /// The warning to give if the backlog is never written.
    pub fn loss(&self) -> Option<String> {
        let missing = self.end() - self.len();
        self.warning().map(|warning| format!("{warning}; about the last {missing} bytes are missing"))
    }
}
