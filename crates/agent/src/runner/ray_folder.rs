//! Where Ray keeps its sockets and logs. It is under /tmp because a socket's path must be short, and it
//! has the same path on every node because workers take it from the head.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use fabrun_host::private;
use fabrun_protocol::job::JobId;

use super::account::Account;

pub struct RayFolder(pub PathBuf);

impl RayFolder {
    pub const VARIABLE: &str = "RAY_TMPDIR";

    pub fn create(job: JobId, account: &Account) -> Result<Self> {
        let path =
            PathBuf::from(format!("/tmp/fabrun-{}-{}", &job.run.0.simple().to_string()[..12], job.attempt));
        private::create_folder(&path).with_context(|| format!("cannot create {}", path.display()))?;
        let is_own = path.symlink_metadata()?.uid() == rustix::process::getuid().as_raw();
        ensure!(is_own, "{} belongs to another user; set {} in `env`", path.display(), Self::VARIABLE);
        account.give(&path)?;
        Ok(Self(path))
    }

    pub fn remove(&self) {
        let _ = fabrun_host::removal::remove_tree(&self.0);
    }
}

impl Drop for RayFolder {
    fn drop(&mut self) {
        self.remove();
    }
}
