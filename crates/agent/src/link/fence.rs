//! Fencing: refuses a server once one with a higher epoch of the same database has connected.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use fabrun_host::private;
use fabrun_protocol::agent::LeaderEpoch;

pub struct Fence {
    /// Holds the highest epoch that has been seen. Each server has an agent process of its own.
    file: PathBuf,
    epoch: i64,
}

impl Fence {
    pub fn raise(root: &Path, LeaderEpoch { server, epoch }: LeaderEpoch) -> Result<Self> {
        let folder = root.join("epochs");
        let fence = Self { file: folder.join(server.to_string()), epoch };
        // A full disk, or one with no locks, is no reason to refuse the active server.
        let lock =
            private::create_folder(&folder).and_then(|()| File::create(fence.file.with_extension("lock")));
        let _ = lock.as_ref().map(File::lock);
        if fence.highest() < Some(epoch) {
            let _ = private::write(&fence.file, epoch.to_string().as_bytes());
        }
        fence.check()?;
        Ok(fence)
    }

    fn highest(&self) -> Option<i64> {
        fs::read_to_string(&self.file).ok()?.parse().ok()
    }

    /// Fails if a newer server has taken over. Call before acting on each message.
    pub fn check(&self) -> Result<()> {
        ensure!(self.highest() <= Some(self.epoch), "another server has taken over, and this one is refused");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use uuid::Uuid;

    use super::*;

    #[test]
    fn only_a_newer_epoch_of_the_same_server_ends_a_claim() {
        let root = tempfile::tempdir().unwrap();
        let raise = |server, epoch| Fence::raise(root.path(), LeaderEpoch { server, epoch });
        let old = raise(Uuid::nil(), 1).unwrap();
        raise(Uuid::max(), 9).unwrap();
        assert!(old.check().is_ok());
        let new = raise(Uuid::nil(), 2).unwrap();
        assert!(old.check().is_err() && raise(Uuid::nil(), 1).is_err() && new.check().is_ok());
    }
}
