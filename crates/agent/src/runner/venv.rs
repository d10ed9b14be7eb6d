//! The virtual environment that `python:` asks for.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::SystemTime;

use anyhow::{Context, Result, bail};
use fabrun_host::archive::create_folders;
use fabrun_host::digest;
use fabrun_host::removal::remove_tree;
use fabrun_protocol::job::Venv;

use super::site::{Site, SiteKind};
use super::workspace::{Workspace, write_script};
use super::{Report, Reporter};

const CREATE: &str = include_str!("create-venv.sh");
const NO_PYTHON_AT_ALL: i32 = 3;
const UV_FAILED: i32 = 4;
const IN_CONTAINER: &str = "/dstack/python/venv";
const DSTACK_PATH: &str = "/dstack/venv";
const READY_MARKER: &str = ".fabrun-ready";

pub struct Provided {
    pub path: PathBuf,
    /// Goes last on PATH.
    pub fallback_bin: PathBuf,
    pub lock: Option<File>,
}

pub async fn provide(
    wanted: &Venv,
    site: &Site,
    workspace: &Workspace,
    reporter: &Reporter,
) -> Result<Option<Provided>> {
    let version = wanted.python.as_deref().unwrap_or("");
    let (path, lock) = match &site.kind {
        SiteKind::Host { venv_cache, .. } => {
            let (path, lock) = take_slot(venv_cache, version, &wanted.cache_key)
                .with_context(|| format!("cannot write in {}", venv_cache.display()))?;
            (path, Some(lock))
        }
        SiteKind::Image => (site.private.with_file_name("venv"), None),
        SiteKind::Container { .. } => {
            // The job's user must be able to create and remove it, which /dstack does not allow.
            let path = PathBuf::from(IN_CONTAINER);
            create_folders(path.parent().unwrap_or(&path), &mut &workspace.account)?;
            let _ = std::os::unix::fs::symlink(&path, DSTACK_PATH);
            (path, None)
        }
    };
    // The interpreter is a link, which breaks when the host's Python is removed.
    if !(path.join(READY_MARKER).exists() && path.join("bin/python").exists()) {
        let detail = format!("creating a Python {version} environment").replace("  ", " ");
        reporter.send(Report::Preparing(detail)).await;
        if !create(version, &path, site, workspace).await? {
            return Ok(None);
        }
    }
    // dstack's files call uv, which its image has. Here it is installed on first use.
    let fallback_bin = site.private.join("fallback");
    let bin = shlex::try_quote(&path.join("bin").to_string_lossy())?.into_owned();
    fs::create_dir_all(&fallback_bin)?;
    let install = format!(
        "[ -x {bin}/uv ] || {bin}/python -m pip install --quiet --disable-pip-version-check uv >&2 || exit"
    );
    write_script(&fallback_bin.join("uv"), &format!("{install}\nexec {bin}/uv \"$@\""))?;
    Ok(Some(Provided { path, fallback_bin, lock }))
}

/// The first environment for this key that no running job has. Two jobs that installed into one
/// would break each other.
fn take_slot(cache: &Path, version: &str, key: &str) -> std::io::Result<(PathBuf, File)> {
    fs::create_dir_all(cache)?;
    let name = format!("py{}-{}", version.replace('.', ""), &digest::of_bytes(key.as_bytes())[..12]);
    let mut slot = 0;
    loop {
        let path = cache.join(format!("{name}-{slot}"));
        let lock = File::options().create(true).append(true).open(path.with_extension("lock"))?;
        match lock.try_lock() {
            Ok(()) => return lock.set_modified(SystemTime::now()).map(|()| (path, lock)),
            Err(TryLockError::WouldBlock) => slot += 1,
            Err(TryLockError::Error(error)) => return Err(error),
        }
    }
}

async fn create(version: &str, path: &Path, site: &Site, workspace: &Workspace) -> Result<bool> {
    // The script removes what its own tries leave, and must find nothing else there.
    for folder in [path.to_owned(), PathBuf::from(format!("{}.uv", path.display()))] {
        remove_tree(&folder).with_context(|| format!("cannot clear {}", folder.display()))?;
    }
    let log_path = site.private.join("venv.log");
    let log = File::create(&log_path)?;
    let words = ["/bin/sh", "-c", CREATE, "create-venv", version, &path.to_string_lossy()].map(String::from);
    let mut command = workspace.command(&words, false);
    // Away from the job's files, whose `.python-version` or `venv.py` would get in the way.
    command.current_dir("/").stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
    match workspace.processes.spawn(command).context("cannot start /bin/sh")?.exit_code().await {
        0 => Ok(fs::write(path.join(READY_MARKER), "").map(|()| true)?),
        NO_PYTHON_AT_ALL if version.is_empty() => Ok(false),
        code => {
            let log = String::from_utf8_lossy(&fs::read(log_path)?).into_owned();
            let lines: Vec<_> = log.lines().filter(|line| !line.trim().is_empty()).collect();
            let last_lines: String =
                lines[lines.len().saturating_sub(6)..].iter().flat_map(|line| ["\n  ", line]).collect();
            let fix = match code {
                UV_FAILED => "uv failed: give it a package index, and a way to get that Python".into(),
                _ => format!("install uv, or python{version} with its venv module"),
            };
            bail!("cannot create a Python {version} environment; {fix}{last_lines}")
        }
    }
}
