//! The lines of a job's commands that failed without ending the shell.

use std::io::{BufRead, BufReader, Read};
use std::path::PathBuf;

use anyhow::Result;
use fabrun_protocol::job::{JobSpec, LINE_FUNCTION};

use super::site::Site;
use super::workspace::Workspace;

const REPORTED_LINES: usize = 3;
/// A line in a loop may fail any number of times.
const READ_BYTES: u64 = 1 << 20;

fn path(site: &Site) -> PathBuf {
    site.private.join("script").join("failed-lines")
}

/// Shell that defines the function which the script calls. That leaves `$?` as it was.
pub fn prelude(spec: &JobSpec, site: &Site, workspace: &Workspace) -> Result<String> {
    if spec.lines.is_empty() {
        return Ok(String::new());
    }
    workspace.write_private(&path(site), b"")?;
    let file = shlex::try_quote(&path(site).to_string_lossy())?.into_owned();
    Ok(format!(r#"{LINE_FUNCTION}() {{ [ "$1" = 0 ] || echo "$1 $2" >>{file}; return "$1"; }}; "#))
}

pub fn read(spec: &JobSpec, site: &Site) -> Vec<String> {
    let Ok(file) = std::fs::File::open(path(site)) else { return Vec::new() };
    let describe = |note: String| {
        let (code, index) = note.split_once(' ')?;
        Some(format!("{} exited with code {code}", spec.lines.get(index.parse::<usize>().ok()?)?))
    };
    let mut failed = Vec::new();
    for line in BufReader::new(file.take(READ_BYTES)).lines().map_while(Result::ok).filter_map(describe) {
        if failed.len() < REPORTED_LINES && !failed.contains(&line) {
            failed.push(line);
        }
    }
    failed
}
