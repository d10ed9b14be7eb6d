//! Records which files fabrun put in a persistent folder, and which runs use them. A registry is beside its
//! files, so hosts that share those share it too.
//!
//! ```text
//! turn         locked by whoever reads or changes the registry
//! book.json    the files
//! <run's id>   holds the run's name, and is locked by each of its jobs
//! ```

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use fabrun_host::{digest, private};
use fabrun_protocol::RunId;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;
use serde::{Deserialize, Serialize};

const MANIFEST: &str = "book.json";

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Location {
    /// Paths are relative to this, since a volume has different paths in a container and on its host.
    pub base: PathBuf,
    pub folder: PathBuf,
}

#[derive(Default, Serialize, Deserialize)]
struct Manifest {
    files: BTreeMap<String, Entry>,
    /// The run that each repository was unpacked for.
    repos: BTreeMap<String, RunId>,
}

#[derive(Serialize, Deserialize)]
struct Entry {
    digest: String,
    /// The runs that may still use the file.
    runs: BTreeSet<RunId>,
    /// Whether it is removed once no run uses it.
    is_temporary: bool,
}

pub struct FileRegistry {
    location: Location,
    manifest: Manifest,
    is_running: HashMap<RunId, bool>,
    _lock: File,
}

/// Unlike `flock`, this kind of lock reaches across the nodes of GPFS.
fn whole_file(kind: i32) -> libc::flock {
    libc::flock { l_type: kind as _, l_whence: libc::SEEK_SET as _, l_start: 0, l_len: 0, l_pid: 0 }
}

fn allow_execution_like(model: &Path, path: &Path) -> io::Result<()> {
    let (wanted, present) = (model.symlink_metadata()?, path.symlink_metadata()?);
    let mode = present.permissions().mode() | (wanted.permissions().mode() & 0o111);
    if present.is_file() && wanted.is_file() {
        fs::set_permissions(path, Permissions::from_mode(mode))?;
    }
    Ok(())
}

pub fn content_digest(path: &Path) -> Option<String> {
    match fs::read_link(path) {
        Ok(target) => Some(digest::of_bytes(target.as_os_str().as_bytes())),
        Err(_) => file_digest(path),
    }
}

/// Opening a pipe would block.
fn file_digest(path: &Path) -> Option<String> {
    digest::of_reader(path.is_file().then(|| File::open(path))?.ok()?).ok()
}

impl Location {
    /// Gives the registry's folder the permissions of its parent.
    pub fn create(&self) -> io::Result<()> {
        if fs::create_dir(&self.folder).is_ok() {
            fs::set_permissions(&self.folder, self.folder.join("..").metadata()?.permissions())?;
            self.open(".gitignore")?.write_all(b"*\n")?;
        }
        Ok(rustix::fs::access(&self.folder, rustix::fs::Access::WRITE_OK)?)
    }

    fn open(&self, name: &str) -> io::Result<File> {
        let mut options = File::options();
        let file =
            options.read(true).write(true).create(true).truncate(false).open(self.folder.join(name))?;
        self.share(name);
        Ok(file)
    }

    fn share(&self, name: &str) {
        let mode = self.folder.metadata().map_or(0o600, |folder| folder.permissions().mode() & 0o666);
        // This fails for another user's file, whose owner has already set the mode.
        let _ = fs::set_permissions(self.folder.join(name), Permissions::from_mode(mode));
    }
}

impl FileRegistry {
    /// Blocks until no other process has it open.
    pub fn open(location: Location) -> Result<Self> {
        let lock = location.open("turn")?;
        // Some cluster file systems have no locks, which is no reason to refuse every job.
        while fcntl(&lock, FcntlArg::F_OFD_SETLKW(&whole_file(libc::F_WRLCK))) == Err(nix::Error::EINTR) {}
        // A missing manifest is safe: more files are then refused as unknown.
        let manifest =
            fs::read(location.folder.join(MANIFEST)).ok().and_then(|json| serde_json::from_slice(&json).ok());
        Ok(Self { location, manifest: manifest.unwrap_or_default(), is_running: HashMap::new(), _lock: lock })
    }

    pub fn save(&self) -> Result<()> {
        private::write(&self.location.folder.join(MANIFEST), &serde_json::to_vec(&self.manifest)?)?;
        self.location.share(MANIFEST);
        Ok(())
    }

    /// The run counts as running for as long as the file is open.
    pub fn register(&mut self, run: RunId, name: &str) -> io::Result<File> {
        let mut file = self.location.open(&run.to_string())?;
        file.write_all(name.as_bytes())?;
        let _ = fcntl(&file, FcntlArg::F_OFD_SETLK(&whole_file(libc::F_RDLCK)));
        self.is_running.insert(run, true);
        Ok(file)
    }

    /// `None` where there are no locks.
    fn is_locked(path: &Path) -> Option<bool> {
        let (Ok(file), mut lock) = (File::open(path), whole_file(libc::F_WRLCK)) else { return Some(false) };
        fcntl(&file, FcntlArg::F_OFD_GETLK(&mut lock)).ok().map(|_| i32::from(lock.l_type) != libc::F_UNLCK)
    }

    /// Call once the job has closed what `register` gave.
    pub fn unregister(&mut self, run: RunId) {
        let path = self.location.folder.join(run.to_string());
        if Self::is_locked(&path) != Some(true) {
            let _ = fs::remove_file(path);
        }
    }

    fn running(&mut self, key: &str) -> Vec<RunId> {
        let runs = self.manifest.files.get(key).into_iter().flat_map(|entry| &entry.runs).copied();
        let look = |run: RunId| Self::is_locked(&self.location.folder.join(run.to_string())) != Some(false);
        runs.filter(|run| *self.is_running.entry(*run).or_insert_with(|| look(*run))).collect()
    }

    fn key(&self, path: &Path) -> String {
        path.strip_prefix(&self.location.base).unwrap_or(path).to_string_lossy().into_owned()
    }

    /// Whether `run` is to replace `existing`. That takes a file which fabrun put there, which nobody has
    /// changed since, and which no other run is using. The host's `receipt` counts for an unlisted file.
    pub fn replaces(
        &mut self,
        run: RunId,
        incoming: &Path,
        existing: &Path,
        receipt: Option<String>,
    ) -> Result<bool> {
        let (key, present, wanted) = (self.key(existing), content_digest(existing), content_digest(incoming));
        let running = self.running(&key);
        let entry = self.manifest.files.get_mut(&key);
        if present == wanted || (existing.is_symlink() && file_digest(existing) == wanted) {
            if let Some(entry) = entry {
                entry.runs = running.iter().copied().chain([run]).collect();
                // Another user's file stays as it is.
                let _ = allow_execution_like(incoming, existing);
            }
            return Ok(false);
        }
        let is_unchanged =
            present.is_some() && entry.as_ref().map(|entry| entry.digest.clone()).or(receipt) == present;
        match (running.iter().find(|other| **other != run), existing.display()) {
            // An earlier attempt has changed it, and may need it as it is.
            _ if !is_unchanged && entry.is_some_and(|entry| entry.runs.contains(&run)) => Ok(false),
            (Some(other), path) => {
                let name =
                    fs::read_to_string(self.location.folder.join(other.to_string())).unwrap_or_default();
                bail!(
                    "`files` would replace {path} under the run {name}, which is still going; wait for that, or use another `working_dir`"
                )
            }
            (None, path) if !is_unchanged => bail!(
                "`files` would overwrite {path}, which fabrun did not put there or which has been changed since; remove it, or send the file elsewhere"
            ),
            (None, _) => Ok(true),
        }
    }

    pub fn note_file(&mut self, run: RunId, path: &Path, is_temporary: bool) {
        if let Some(digest) = content_digest(path) {
            self.manifest.files.insert(self.key(path), Entry { digest, runs: [run].into(), is_temporary });
        }
    }

    pub fn repo_owner(&self, path: &Path) -> Option<RunId> {
        self.manifest.repos.get(&self.key(path)).copied()
    }

    pub fn note_repo(&mut self, run: RunId, path: &Path) {
        self.manifest.repos.insert(self.key(path), run);
    }

    /// Removes the temporary files that no run uses. One that has been changed is a job's own work.
    pub fn remove_temporary_files(&mut self) {
        let temporary = self.manifest.files.iter().filter(|(_, entry)| entry.is_temporary);
        for (key, digest) in Vec::from_iter(temporary.map(|(key, entry)| (key.clone(), entry.digest.clone())))
        {
            let path = self.location.base.join(&key);
            if self.running(&key).is_empty()
                && content_digest(&path) == Some(digest)
                && fs::remove_file(path).is_ok()
            {
                self.manifest.files.remove(&key);
            }
        }
    }
}
