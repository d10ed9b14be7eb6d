//! Unix sockets at paths of any length. A socket address holds only about 100 bytes.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

const LONGEST_ADDRESS: usize = 100;

/// A path to a socket that fits an address, valid until this is dropped.
pub struct ShortPath {
    pub path: PathBuf,
    _folder: Option<File>,
}

impl ShortPath {
    pub fn new(path: &Path) -> io::Result<Self> {
        let is_long = cfg!(target_os = "linux") && path.as_os_str().len() > LONGEST_ADDRESS;
        let Some((folder, name)) = path.parent().zip(path.file_name()).filter(|_| is_long) else {
            return Ok(Self { path: path.into(), _folder: None });
        };
        let folder = File::open(folder)?;
        let path = Path::new("/proc/self/fd").join(folder.as_raw_fd().to_string()).join(name);
        Ok(Self { path, _folder: Some(folder) })
    }
}

pub fn bind_blocking(path: &Path) -> io::Result<UnixListener> {
    UnixListener::bind(&ShortPath::new(path)?.path)
}

pub fn bind(path: &Path) -> io::Result<tokio::net::UnixListener> {
    adopt(bind_blocking(path)?)
}

pub fn adopt(listener: UnixListener) -> io::Result<tokio::net::UnixListener> {
    listener.set_nonblocking(true)?;
    tokio::net::UnixListener::from_std(listener)
}

pub fn is_listening(path: &Path) -> bool {
    ShortPath::new(path).is_ok_and(|short| UnixStream::connect(&short.path).is_ok())
}

pub fn connect(path: &Path) -> io::Result<tokio::net::UnixStream> {
    let stream = UnixStream::connect(&ShortPath::new(path)?.path)?;
    stream.set_nonblocking(true)?;
    tokio::net::UnixStream::from_std(stream)
}
