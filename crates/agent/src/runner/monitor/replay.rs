//! Replays one process's NCCL log at the level, and to the destination, that the user chose.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::PathBuf;

use fabrun_fabric::nccl::{Level, Line};
use nix::libc::{O_NOCTTY, O_NONBLOCK};

use super::level::{UserLogSettings, Verbosity};
use crate::runner::workspace::Workspace;

/// Older releases print their version to standard output themselves, wherever their log goes.
const FIRST_TO_LOG_ITS_VERSION: (u32, u32) = (2, 22);

pub struct Replay {
    verbosity: Verbosity,
    /// The process's folder in /proc.
    process: PathBuf,
    /// The user's own file.
    file: Option<PathBuf>,
    /// A log with no INFO line means that the process lowered the level itself, so all of it is shown.
    has_had_info: bool,
    /// Whether the last message was shown, for the lines that go on with it.
    is_showing: bool,
}

impl Replay {
    /// `name` is the log file's, `HOST.PID`.
    pub fn new(name: &str, user_settings: &UserLogSettings, workspace: &Workspace) -> Self {
        let (host, pid) = name.rsplit_once('.').unwrap_or((name, ""));
        let process = PathBuf::from("/proc").join(pid);
        let create = |pattern: &String| {
            let parts: Vec<_> =
                pattern.split("%%").map(|part| part.replace("%h", host).replace("%p", pid)).collect();
            let path =
                fs::read_link(process.join("cwd")).unwrap_or(workspace.folder.clone()).join(parts.join("%"));
            File::create(&path).and_then(|_| workspace.account.give(&path)).ok().map(|()| path)
        };
        let is_a_file = |pattern: &&String| {
            user_settings.verbosity > Verbosity::Version && !pattern.starts_with("/dev/std")
        };
        Self {
            verbosity: user_settings.verbosity,
            file: user_settings.file.as_ref().filter(is_a_file).and_then(create),
            process,
            has_had_info: false,
            is_showing: false,
        }
    }

    /// Adds to `wanted` what the user would have seen of this line.
    pub fn filter(&mut self, message: Option<Line<'_>>, line: &[u8], wanted: &mut Vec<u8>) {
        self.has_had_info |= message.is_some_and(|message| message.level == Level::Info);
        if self.verbosity == Verbosity::Info || !self.has_had_info {
            return wanted.extend_from_slice(line);
        }
        self.is_showing = message.map_or(self.is_showing, |message| {
            message.level == Level::Warn && self.verbosity == Verbosity::Warn
        });
        match message {
            // NCCL starts each warning with an empty line.
            Some(_) if self.is_showing => wanted.extend([b"\n", line].concat()),
            Some(message)
                if self.verbosity >= Verbosity::Version
                    && version(message.text) >= Some(FIRST_TO_LOG_ITS_VERSION) =>
            {
                wanted.extend([message.text, b"\n"].concat())
            }
            None if self.is_showing && line != b"\n" => wanted.extend_from_slice(line),
            _ => {}
        }
    }

    /// Writes to the user's file, or else to the process's own output, which may be a pipe to `tee` or
    /// to mpirun. Gives back what could not go there.
    pub fn deliver(&self, mut wanted: Vec<u8>) -> Vec<u8> {
        let output = self.process.join("fd/1");
        // In a plain file, the process would write over whatever was added behind its back.
        let is_stream = |file: fs::Metadata| file.file_type().is_fifo() || file.file_type().is_char_device();
        let usable_output =
            || (!wanted.is_empty() && output.metadata().is_ok_and(is_stream)).then_some(&output);
        if let Some(path) = self.file.as_ref().or_else(usable_output)
            && let Ok(mut place) = File::options().append(true).custom_flags(O_NONBLOCK | O_NOCTTY).open(path)
        {
            let mut delivered = 0;
            for line in wanted.split_inclusive(|byte| *byte == b'\n') {
                let written = place.write(line).unwrap_or(0);
                delivered += written;
                if written < line.len() {
                    break;
                }
            }
            wanted.drain(..delivered);
        }
        wanted
    }
}

fn version(text: &[u8]) -> Option<(u32, u32)> {
    let mut parts = std::str::from_utf8(text.strip_prefix(b"NCCL version ")?).ok()?.split('.');
    Some((parts.next()?.parse().ok()?, parts.next()?.parse().ok()?))
}
