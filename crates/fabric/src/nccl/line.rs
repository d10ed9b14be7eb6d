//! One message: `HOST:PID:TID [DEVICE] NCCL INFO text`, after whatever a launcher put before it.

use std::sync::LazyLock;

use memchr::memmem::Finder;
use memchr::memrchr_iter;

use crate::leading_number;

static MARKER: LazyLock<Finder<'static>> = LazyLock::new(|| Finder::new("NCCL "));
/// A warning has its source file and function between its origin and its marker.
const MAX_PREFIX_BYTES: usize = 300;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Level {
    Info,
    Warn,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Line<'a> {
    pub level: Level,
    /// `HOST:PID`, or empty where it was cut off.
    pub process: &'a [u8],
    pub text: &'a [u8],
    /// Where `process` starts, or else the marker, and where `text` does.
    span: (usize, usize),
}

impl<'a> Line<'a> {
    /// The first message in `line`.
    pub fn parse(line: &'a [u8]) -> Option<Self> {
        let (marker, level) = MARKER.find_iter(line).find_map(|at| match line.get(at + 5..at + 10)? {
            b"INFO " => Some((at, Level::Info)),
            b"WARN " => Some((at, Level::Warn)),
            _ => None,
        })?;
        let from = marker.saturating_sub(MAX_PREFIX_BYTES);
        let origin = memrchr_iter(b'[', &line[from..marker])
            .find_map(|bracket| process_before(&line[..from + bracket]));
        let (start, end) = origin.unwrap_or((marker, marker));
        let text = line[marker + 10..].trim_ascii_end();
        Some(Self { level, process: &line[start..end], text, span: (start, marker + 10) })
    }

    pub fn host(&self) -> &'a [u8] {
        self.process.split(|byte| *byte == b':').next().unwrap_or_default()
    }

    pub fn pid(&self) -> Option<u32> {
        leading_number(self.process.get(self.host().len() + 1..)?)
    }
}

/// Where `HOST:PID` stands, if `prefix` ends in `HOST:PID:TID `.
fn process_before(prefix: &[u8]) -> Option<(usize, usize)> {
    let without = |text: &[u8], is_part: fn(&u8) -> bool| {
        let length = text.iter().rev().take(MAX_PREFIX_BYTES).take_while(|byte| is_part(byte)).count();
        (length > 0).then(|| text.len() - length)
    };
    let without_number =
        |text: &[u8]| Some(text[..without(text, u8::is_ascii_digit)?].strip_suffix(b":")?.len());
    let end = without_number(prefix.strip_suffix(b" ")?)?;
    let host_end = without_number(&prefix[..end])?;
    let is_in_name = |byte: &u8| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_' | b'.');
    Some((without(&prefix[..host_end], is_in_name)?, end))
}

/// Splits a line in which several messages have run together.
pub fn messages(line: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut rest = Some(line);
    std::iter::from_fn(move || {
        let line = rest.take()?;
        let second = Line::parse(line)
            .and_then(|first| Some(first.span.1 + Line::parse(&line[first.span.1..])?.span.0));
        let (message, others) = line.split_at(second.unwrap_or(line.len()));
        rest = second.map(|_| others);
        Some(message)
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn the_origin_is_found_behind_any_label(
            label in prop::sample::select(&["", " 3: ", "[1,0]<stdout>:", "(Worker pid=7, ip=10.0.0.1) ", "[2026-01-01 10:00:00] "][..]),
            host in "[a-z][a-z0-9-]{0,20}",
            pid: u32,
            kind in prop::sample::select(&["NCCL INFO", "init.cc:12 (operator[]) NCCL WARN"][..]),
            text in "[a-z0-9:\\[\\] ]{0,30}x",
        ) {
            let message = format!("{host}:{pid}:5 [0] {kind} {text}");
            let twice = format!("{label}{message} {message}");
            let parts: Vec<_> = messages(twice.as_bytes()).map(|part| Line::parse(part).unwrap()).collect();
            prop_assert_eq!(parts.len(), 2);
            for line in parts {
                prop_assert_eq!((line.host(), line.pid(), line.text), (host.as_bytes(), Some(pid), text.as_bytes()));
            }
        }
    }
}
