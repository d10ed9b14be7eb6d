//! Aligned columns.

use fabrun_protocol::span;
use jiff::Timestamp;

use super::style;

const GAP: usize = 2;

/// A column that is empty in every row is left out.
pub fn render(titles: &[&str], rows: Vec<Vec<String>>) -> String {
    let is_used = |index: usize| rows.is_empty() || rows.iter().any(|row| !row[index].is_empty());
    let used: Vec<_> = (0..titles.len()).filter(|index| is_used(*index)).collect();
    let header = titles
        .iter()
        .any(|title| !title.is_empty())
        .then(|| Vec::from_iter(titles.iter().map(style::strong)));
    let mut lines: Vec<Vec<(&str, usize)>> = Vec::new();
    for row in header.iter().chain(&rows) {
        let mut cells: Vec<_> = used.iter().map(|index| row[*index].split('\n')).collect();
        for _ in 0..cells.iter().map(|cell| cell.clone().count()).max().unwrap_or(0) {
            let pieces = cells.iter_mut().map(|cell| cell.next().unwrap_or(""));
            lines.push(pieces.map(|piece| (piece, width(piece))).collect());
        }
    }
    let widest = |column: usize| lines.iter().map(|line| line[column].1).max().unwrap_or(0);
    let widths: Vec<_> = (0..used.len()).map(widest).collect();
    let align = |line: &Vec<(&str, usize)>| {
        let mut text = String::new();
        for ((piece, cell_width), widest) in line.iter().zip(&widths) {
            text.push_str(piece);
            text.extend(std::iter::repeat_n(' ', widest - cell_width + GAP));
        }
        text.truncate(text.trim_end().len());
        text
    };
    lines.iter().map(align).collect::<Vec<_>>().join("\n")
}

/// Most cells are plain, and `ps` may have ten thousand.
fn width(text: &str) -> usize {
    if text.bytes().all(|byte| (b' '..=b'~').contains(&byte)) {
        text.len()
    } else {
        console::measure_text_width(text)
    }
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
