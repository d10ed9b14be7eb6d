//! Aligned columns.

use fabrun_protocol::span;
use jiff::Timestamp;

use super::style;

const GAP: usize = 2;

/// A column that is empty in every row is left out.
pub fn render(titles: &[&str], rows: Vec<Vec<String>>) -> String {
    let is_used = |index: usize| rows.is_empty() || rows.iter().any(|row| !row[index].is_empty());
    let used: Vec<_> = (0..titles.len()).filter(|index| is_used(*index)).collect();
    let has_titles = titles.iter().any(|title| !title.is_empty());
    let header = has_titles.then(|| Vec::from_iter(titles.iter().map(style::strong)));
    let mut widths = vec![0; titles.len()];
    for row in header.iter().chain(&rows) {
        for (widest, cell) in widths.iter_mut().zip(row) {
            *widest = cell.split('\n').map(width).fold(*widest, usize::max);
        }
    }
    let mut text = String::new();
    for row in header.iter().chain(&rows) {
        let mut cells: Vec<_> =
            used.iter().map(|index| (row[*index].split('\n').peekable(), widths[*index])).collect();
        while cells.iter_mut().any(|(lines, _)| lines.peek().is_some()) {
            for (lines, widest) in &mut cells {
                let line = lines.next().unwrap_or("");
                text.push_str(line);
                text.extend(std::iter::repeat_n(' ', *widest - width(line) + GAP));
            }
            text.truncate(text.trim_end_matches(' ').len());
            text.push('\n');
        }
    }
    text.pop();
    text
}

/// Most cells are plain, and `ps` may have a hundred thousand.
fn width(text: &str) -> usize {
    let is_plain = text.is_ascii() && memchr::memchr(0x1b, text.as_bytes()).is_none();
    if is_plain { text.len() } else { console::measure_text_width(text) }
}

pub fn ago(time: Timestamp) -> String {
    let span = span(Timestamp::now().as_second() - time.as_second());
    format!("{} ago", span.split(' ').next().unwrap_or(&span))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn colours_wide_letters_and_line_breaks_keep_the_columns() {
        let rows = [[&style::good("ok"), "", "a\nb"], ["训练", "", ""]];
        let table =
            render(&["A", "UNUSED", "NOTE"], rows.map(|row| row.map(str::to_owned).to_vec()).to_vec());
        assert_eq!(console::strip_ansi_codes(&table), "A     NOTE\nok    a\n      b\n训练");
    }
}
