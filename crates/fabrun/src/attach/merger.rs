//! Merges several processes' output into one stream of whole, labelled lines.
//!
//! A progress bar is a line that is redrawn after `\r`. In a file or a pipe, each drawing is passed on
//! behind its label. On a terminal, each process's unfinished line stays in a row of its own below
//! the finished ones, so that bars never overwrite each other.

use std::collections::BTreeMap;

use fabrun_protocol::spool::Source;

/// A longer line is broken, so that output with no line ends cannot fill memory.
const MAX_LINE_BYTES: usize = 4 * 1024 * 1024;
const MAX_LIVE_ROWS: usize = 8;
const ERASE_ROW_ABOVE: &[u8] = b"\x1b[A\x1b[2K";
const WRAP_OFF: &[u8] = b"\x1b[?7l";
const WRAP_ON: &[u8] = b"\x1b[?7h";

/// A node's index, and a process on it.
pub type StreamId = (u32, Source);

struct Stream {
    label: Vec<u8>,
    unfinished: Vec<u8>,
    /// Whether the last byte passed on was `\r`.
    after_return: bool,
}

pub struct Merger {
    on_terminal: bool,
    label: Box<dyn Fn(u32) -> String>,
    streams: BTreeMap<StreamId, Stream>,
    /// The stream whose `\r` is the last byte written.
    open_line: Option<StreamId>,
    live_rows: usize,
}

impl Merger {
    pub fn new(on_terminal: bool, label: impl Fn(u32) -> String + 'static) -> Self {
        Self { on_terminal, label: Box::new(label), streams: BTreeMap::new(), open_line: None, live_rows: 0 }
    }

    /// Appends to `output` what can be shown of `bytes` now.
    pub fn push(&mut self, id: StreamId, bytes: &[u8], output: &mut Vec<u8>) {
        self.hide_live_rows(output);
        let new_stream =
            || Stream { label: (self.label)(id.0).into_bytes(), unfinished: Vec::new(), after_return: false };
        let stream = self.streams.entry(id).or_insert_with(new_stream);
        let second_end = if self.on_terminal { b'\n' } else { b'\r' };
        let mut start = 0;
        for end in memchr::memchr2_iter(b'\n', second_end, bytes) {
            stream.write_piece(id, &bytes[start..=end], self.on_terminal, &mut self.open_line, output);
            start = end + 1;
        }
        stream.unfinished.extend_from_slice(&bytes[start..]);
        if self.on_terminal {
            stream.unfinished.drain(..last_drawing(&stream.unfinished));
        }
        if stream.unfinished.len() > MAX_LINE_BYTES {
            stream.write_piece(id, b"\n", self.on_terminal, &mut self.open_line, output);
        }
        self.show_live_rows(output);
    }

    fn show_live_rows(&mut self, output: &mut Vec<u8>) {
        let unfinished =
            self.streams.values().filter(|stream| self.on_terminal && !stream.unfinished.is_empty());
        for stream in unfinished.take(MAX_LIVE_ROWS) {
            let text = &stream.unfinished[..stream.unfinished.len().min(4096)];
            output.extend([WRAP_OFF, &stream.label, &without_cursor_moves(text), WRAP_ON, b"\n"].concat());
            self.live_rows += 1;
        }
    }

    /// Leaves the cursor at the start of an empty line, where something else may be printed.
    pub fn clear_live_output(&mut self, output: &mut Vec<u8>) {
        self.hide_live_rows(output);
        output.extend(self.open_line.take().map(|_| b'\n'));
    }

    fn hide_live_rows(&mut self, output: &mut Vec<u8>) {
        output.extend(ERASE_ROW_ABOVE.repeat(std::mem::take(&mut self.live_rows)));
    }

    /// Ends every unfinished line.
    pub fn finish(&mut self, output: &mut Vec<u8>) {
        self.clear_live_output(output);
        for (id, stream) in self.streams.iter_mut().filter(|(_, stream)| !stream.unfinished.is_empty()) {
            stream.write_piece(*id, b"\n", self.on_terminal, &mut self.open_line, output);
        }
    }
}

impl Stream {
    /// Writes what is unfinished and then `piece`, which ends in `\n` or `\r`.
    fn write_piece(
        &mut self,
        id: StreamId,
        piece: &[u8],
        on_terminal: bool,
        open_line: &mut Option<StreamId>,
        output: &mut Vec<u8>,
    ) {
        let is_bare = self.unfinished.is_empty() && piece.len() == 1;
        let ends_in_return = piece.ends_with(b"\r");
        let ends_a_drawing = is_bare && self.after_return;
        if is_bare && (ends_in_return || ends_a_drawing) && *open_line != Some(id) {
            // This stream has no visible line for `\r` or `\n` to act on.
            self.after_return &= ends_in_return;
            return;
        }
        if open_line.is_some_and(|owner| owner != id) {
            output.push(b'\n');
        }
        if !ends_a_drawing {
            output.extend_from_slice(&self.label);
        }
        let start = output.len();
        output.append(&mut self.unfinished);
        output.extend_from_slice(piece);
        if on_terminal {
            output.drain(start..start + last_drawing(&output[start..]));
        }
        self.after_return = ends_in_return;
        *open_line = ends_in_return.then_some(id);
    }
}

/// Where the part of a line that would still be visible starts.
fn last_drawing(line: &[u8]) -> usize {
    let end = line.iter().rposition(|byte| !matches!(byte, b'\r' | b'\n')).unwrap_or(0);
    memchr::memrchr(b'\r', &line[..end]).map_or(0, |index| index + 1)
}

/// Nested bars move the cursor up after drawing, which would throw off the count of live rows.
fn without_cursor_moves(text: &[u8]) -> Vec<u8> {
    String::from_utf8_lossy(text).replace("\x1b[A", "").into_bytes()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn merge<'a>(on_terminal: bool, pieces: impl IntoIterator<Item = (u32, &'a [u8])>) -> String {
        let (mut merger, mut output) = (Merger::new(on_terminal, |node| format!("[{node}] ")), Vec::new());
        for (node, bytes) in pieces {
            merger.push((node, 0), bytes, &mut output);
        }
        merger.finish(&mut output);
        String::from_utf8(output).unwrap()
    }

    #[test]
    fn in_a_pipe_each_drawing_of_a_bar_has_its_label() {
        let pieces: [(u32, &[u8]); 5] =
            [(0, b"\r10%"), (0, b"\r50%\r"), (1, b"line\r"), (1, b"\n\n"), (0, b"100%\n")];
        assert_eq!(merge(false, pieces), "[0] 10%\r[0] 50%\r\n[1] line\r\n[1] \n[0] 100%\n");
    }

    #[test]
    fn on_a_terminal_bars_keep_their_own_rows() {
        let output = merge(true, [(0, &b"\r10%"[..]), (1, b"\r20%"), (0, b"\r90%"), (1, b"\r100%\n")]);
        // Plays the output as a terminal would.
        let mut rows: Vec<String> = Vec::new();
        for line in output.replace("\x1b[?7l", "").replace("\x1b[?7h", "").lines() {
            rows.truncate(rows.len() - line.matches("\x1b[A\x1b[2K").count());
            rows.push(line.replace("\x1b[A\x1b[2K", ""));
        }
        assert_eq!(rows, ["[1] 100%", "[0] 90%"]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn lines_stay_whole_however_they_arrive(texts in ["([a-cé ]{0,9}\n){0,9}", "([a-cé ]{0,9}\n){0,9}"], size in 1..9usize) {
            let mut pieces: Vec<_> = (0..).zip(&texts).flat_map(|(node, text)| {
                text.as_bytes().chunks(size).enumerate().map(move |(turn, piece)| (turn, node, piece))
            }).collect();
            pieces.sort();
            let output = merge(false, pieces.into_iter().map(|(_, node, piece)| (node, piece)));
            for (node, text) in texts.iter().enumerate() {
                let label = format!("[{node}] ");
                let written: String = output.split_inclusive('\n').filter_map(|line| line.strip_prefix(&label)).collect();
                prop_assert_eq!(&written, text);
            }
        }
    }
}
