//! Follows Python's tracebacks, which several processes may be writing at once behind their labels.

use std::sync::LazyLock;

use regex::bytes::Regex;

const START: &[u8] = b"Traceback (most recent call last)";
const MAX_OPEN: usize = 16;
const MAX_LABEL_BYTES: usize = 200;
/// One that has not ended after this many lines of any process was cut short.
const MAX_OPEN_LINES: u32 = 2000;

static EXCEPTION: LazyLock<Regex> =
    LazyLock::new(|| crate::pattern(r"^(?:\w+\.)*[A-Z][a-z]\w*(?:: \S|:?\s*$)"));

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Part {
    /// A frame's location or source line, which must not be matched as a message.
    Frame,
    Raised,
    /// Of an exception that Python itself says it ignored, as in a destructor.
    Ignored,
    Other,
}

struct Open {
    label: Vec<u8>,
    is_ignored: bool,
}

#[derive(Default)]
pub struct Tracebacks {
    open: Vec<Open>,
    lines_left: u32,
    ignores_next: bool,
}

impl Tracebacks {
    /// While a traceback is open, every line must be passed in.
    pub fn is_open(&self) -> bool {
        self.lines_left > 0 && !self.open.is_empty()
    }

    pub fn read(&mut self, line: &[u8]) -> Part {
        let is_ignored =
            std::mem::replace(&mut self.ignores_next, crate::position(line, b"Exception ignored").is_some());
        if let Some(at) = crate::position(line, START).filter(|at| *at <= MAX_LABEL_BYTES) {
            let keeps_others = self.lines_left > 0 && self.open.len() < MAX_OPEN;
            self.open.retain(|open| keeps_others && open.label != line[..at]);
            self.open.push(Open { label: line[..at].to_vec(), is_ignored });
            self.lines_left = MAX_OPEN_LINES;
            return if is_ignored { Part::Ignored } else { Part::Other };
        }
        let is_its = |(_, open): &(usize, &Open)| self.lines_left > 0 && line.starts_with(&open.label);
        let matching = self.open.iter().enumerate().filter(is_its).max_by_key(|(_, open)| open.label.len());
        self.lines_left = self.lines_left.saturating_sub(1);
        match matching.map(|(index, open)| (index, &line[open.label.len()..])) {
            Some((_, rest)) if rest.starts_with(b"  ") => Part::Frame,
            Some((index, rest)) if EXCEPTION.is_match(rest) || names_error(rest) => {
                if self.open.remove(index).is_ignored { Part::Ignored } else { Part::Raised }
            }
            _ => Part::Other,
        }
    }
}

/// Such as `OSError` or `socket.gaierror`, which do not look like other classes.
fn names_error(line: &[u8]) -> bool {
    line.split(|byte| matches!(byte, b':' | b'(' | b' ')).next().is_some_and(|name| name.ends_with(b"rror"))
}
