//! Reads a log of any size, however it was saved.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::AsFd;
use std::path::Path;

use fabrun_spec::Problem;
use flate2::read::MultiGzDecoder;

use crate::terminal;

/// Small enough to stay in the processor's cache between being read and being searched.
const BUFFER_BYTES: usize = 256 * 1024;
/// For what a compressed log expands to.
const MAX_EXPANDED_BYTES: u64 = 1 << 30;
/// From here on, the ratio so far tells a file that is far past the limit.
const SAMPLE_BYTES: u64 = 8 << 20;
const OTHER_COMPRESSION: [(&[u8], &str); 3] =
    [(b"\x28\xb5\x2f\xfd", "zstdcat"), (b"\xfd7zXZ", "xzcat"), (b"BZh9", "bzcat")];

pub fn name(path: &Path) -> String {
    if path == Path::new("-") { "stdin".into() } else { path.display().to_string() }
}

/// The first bytes, and a reader that still starts with them.
fn peek(mut reader: Box<dyn Read>) -> (Vec<u8>, io::Result<Box<dyn Read>>) {
    let mut start = Vec::new();
    let result = reader.by_ref().take(6).read_to_end(&mut start);
    (start.clone(), result.map(|_| Box::new(io::Cursor::new(start).chain(reader)) as Box<dyn Read>))
}

/// Gives `take` the text piece by piece, and says whether that was all of it.
pub fn read(path: &Path, mut take: impl FnMut(&[u8])) -> Result<bool, Problem> {
    let name = name(path);
    let fix = "give the path of a log, or `-` for standard input";
    let unreadable = |error| Problem::new(format!("cannot read {name}: {error}"), fix);
    let opened = if path == Path::new("-") {
        io::stdin().as_fd().try_clone_to_owned().map(File::from)
    } else {
        File::open(path)
    };
    let opened = opened.map_err(unreadable)?;
    let size = opened.metadata().map_or(0, |file| file.len());
    let (start, file) = peek(Box::new(opened.try_clone().map_err(unreadable)?));
    let file = file.map_err(unreadable)?;
    if let Some((_, program)) = OTHER_COMPRESSION.iter().find(|(magic, _)| start.starts_with(magic)) {
        terminal::warn(format!("{name} is compressed, and only gzip is read; pipe it through `{program}`"));
        return Ok(false);
    }
    let (is_compressed, mut expanded) = (start.starts_with(b"\x1f\x8b"), 0);
    let is_too_long = |expanded: u64| {
        let whole = || {
            let consumed = (&opened).stream_position().ok()?.max(1);
            Some(u128::from(expanded) * u128::from(size) / u128::from(consumed))
        };
        expanded > MAX_EXPANDED_BYTES
            || (expanded > SAMPLE_BYTES && whole() > Some(u128::from(2 * MAX_EXPANDED_BYTES)))
    };
    let (start, text) =
        if is_compressed { peek(Box::new(MultiGzDecoder::new(file))) } else { (start, Ok(file)) };
    let (is_utf16, mut bom_bytes) = match start[..] {
        [0xFF, 0xFE, ..] | [0xFE, 0xFF, ..] => (true, 2),
        [0xEF, 0xBB, 0xBF, ..] => (false, 3),
        _ => (false, 0),
    };
    let (mut buffer, mut narrow) = (vec![0; BUFFER_BYTES], Vec::new());
    let result = text.and_then(|mut text| {
        loop {
            let piece = match text.read(&mut buffer)? {
                0 => return Ok(()),
                length => &buffer[std::mem::take(&mut bom_bytes).min(length)..length],
            };
            expanded += piece.len() as u64;
            if is_compressed && is_too_long(expanded) {
                return Err(io::ErrorKind::FileTooLarge.into());
            }
            if is_utf16 {
                // Every message that matters is ASCII, which is UTF-16 without its zeros.
                narrow.splice(.., piece.iter().copied().filter(|byte| *byte != 0));
            }
            take(if is_utf16 { &narrow } else { piece });
        }
    });
    let Err(error) = result else { return Ok(true) };
    if error.kind() == io::ErrorKind::FileTooLarge {
        let limit = MAX_EXPANDED_BYTES >> 30;
        let message = format!("{name} expands to more than {limit} GiB, the limit for a compressed log");
        let fix = "unpack it, or pipe the part that matters, as in `zcat FILE | tail -c 1G`, and pass `-`";
        return Err(Problem::new(message, fix));
    }
    terminal::warn(format_args!("only part of {name} can be read: {error}"));
    Ok(false)
}
