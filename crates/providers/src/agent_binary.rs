//! The binary that is copied to a host.

use std::fs::File;
use std::io::{self, Seek};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use fabrun_host::digest;
use object::{Object, ReadCache};

/// Held open, so that it stays whole even if the file is replaced by an upgrade.
pub struct AgentBinary {
    pub file: File,
    pub size: u64,
    /// Names this version on hosts.
    pub id: String,
    pub modified: SystemTime,
}

impl AgentBinary {
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        let metadata = file.metadata()?;
        let id = identify(&file, metadata.len())?[..16].to_owned();
        Ok(Self { file, size: metadata.len(), id, modified: metadata.modified()? })
    }

    /// Reaches this process's own binary, even after it was deleted.
    pub fn own_path() -> PathBuf {
        "/proc/self/exe".into()
    }

    /// The path of a file in the folder that this binary really is in.
    pub fn beside_own(name: &str) -> Option<PathBuf> {
        let own = std::env::current_exe().ok()?;
        Some(own.canonicalize().unwrap_or(own).with_file_name(name))
    }

    /// The small agent beside this binary, if it was built from the same source.
    pub async fn small_agent() -> Option<Self> {
        let names = [format!("fabrun-agent-linux-{}", std::env::consts::ARCH), "fabrun-agent".into()];
        let path = names.iter().filter_map(|name| Self::beside_own(name)).find(|path| path.is_file())?;
        let twin = Self::open(&path).ok()?;
        let source = async |binary: PathBuf| {
            let output =
                tokio::process::Command::new(binary).args(["agent", "source"]).output().await.ok()?;
            output.status.success().then_some(output.stdout)
        };
        let (own, twins) = tokio::join!(source(Self::own_path()), source(path));
        (own? == twins?).then_some(twin)
    }
}

/// The linker's build id is a digest of the code, and saves reading the whole binary at each start.
/// The size tells a stripped copy from its original.
fn identify(mut file: &File, size: u64) -> io::Result<String> {
    let cache = ReadCache::new(file);
    match object::File::parse(&cache).ok().and_then(|binary| binary.build_id().ok()?) {
        Some(build_id) => Ok(digest::of_bytes(&[build_id, &size.to_le_bytes()].concat())),
        None => file.rewind().and_then(|()| digest::of_reader(file)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn different_binaries_have_different_ids_with_or_without_a_build_id() {
        let source = |name: &str| Path::new(env!("CARGO_MANIFEST_DIR")).join("src").join(name);
        let id = |path: &Path| AgentBinary::open(path).unwrap().id;
        let paths = [AgentBinary::own_path(), "/bin/sh".into(), source("lib.rs"), source("ssh.rs")];
        let ids: std::collections::HashSet<_> = paths.iter().map(|path| id(path)).collect();
        assert_eq!(ids.len(), paths.len());
        assert_eq!(id(&source("lib.rs")), digest::of_bytes(include_bytes!("lib.rs"))[..16]);
    }
}
