//! Aligned columns.

use comfy_table::{Table, presets};
use fabrun_protocol::span;
use jiff::Timestamp;

use super::style;

/// A column that is empty in every row is left out.
pub fn render(titles: &[&str], rows: Vec<Vec<String>>) -> String {
    let is_used = |index: usize| rows.is_empty() || rows.iter().any(|row| !row[index].is_empty());
    let used: Vec<_> = (0..titles.len()).filter(|index| is_used(*index)).collect();
    let mut table = Table::new();
    table.load_style(presets::NOTHING);
    if titles.iter().any(|title| !title.is_empty()) {
        table.set_header(used.iter().map(|index| style::strong(titles[*index])));
    }
    table.add_rows(rows.iter().map(|row| used.iter().map(|index| &row[*index])));
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.trim_fmt()
}

pub fn ago(time: Timestamp) -> String {
    let span = span(Timestamp::now().as_second() - time.as_second());
    format!("{} ago", span.split(' ').next().unwrap_or(&span))
}
