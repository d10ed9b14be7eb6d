//! What fabrun knows of GPU machines and NCCL, with no I/O: parsers for tools' output, logs and
//! benchmarks, and the verdicts and diagnoses that follow from them. The facts are in `data/`.
//!
//! This crate's Rust API is internal to fabrun and may change in any release.

pub mod bench;
pub mod diagnosis;
pub mod findings;
pub mod lines;
pub mod machines;
pub mod nccl;
pub mod pairing;
pub mod ports;
pub mod stack;
pub mod tools;
pub mod verdict;

/// "1 host", "2 hosts".
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// A message size as benchmarks name it: `8 B`, `64 MiB`, `2 GiB`.
pub fn size(bytes: u64) -> String {
    let unit = (bytes.max(1).ilog2() as usize / 10).min(4);
    let amount = bytes as f64 / 1024_f64.powi(unit as i32);
    format!("{} {}", (amount * 10.0).round() / 10.0, ["B", "KiB", "MiB", "GiB", "TiB"][unit])
}

/// A bandwidth with three significant digits.
pub fn bandwidth(gigabytes_per_second: f64) -> String {
    let decimals = [100.0, 10.0, 1.0, 0.1].iter().take_while(|limit| gigabytes_per_second < **limit).count();
    format!("{gigabytes_per_second:.decimals$} GB/s")
}

/// The first few of `names`, and how many more there are.
pub fn some_of(names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let mut names = names.into_iter();
    let shown: Vec<_> = names.by_ref().take(6).map(|name| name.as_ref().to_owned()).collect();
    match names.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// Logs hold any bytes, so patterns match bytes and their classes are ASCII.
fn pattern(text: &str) -> regex::bytes::Regex {
    regex::bytes::RegexBuilder::new(text).unicode(false).build().expect("a test compiles every pattern")
}

/// Where `word` starts in a line. On text this short, `memmem` takes longer to prepare than to search.
fn position(line: &[u8], word: &[u8]) -> Option<usize> {
    // Spaces are too common to look for.
    let skipped = word.iter().position(|byte| *byte != b' ')?;
    let mut starts = memchr::memchr_iter(word[skipped], line).filter_map(|at| at.checked_sub(skipped));
    starts.find(|start| line[*start..].starts_with(word))
}

/// The number at the very start of `text`.
fn leading_number<T: std::str::FromStr>(text: &[u8]) -> Option<T> {
    let digits = text.iter().take_while(|byte| byte.is_ascii_digit()).count();
    std::str::from_utf8(&text[..digits]).ok()?.parse().ok()
}

/// The digits and dots at the very start of `text`, up to `most` of them.
fn leading_version(text: &[u8], most: usize) -> String {
    let bytes = text.iter().take(most).take_while(|byte| byte.is_ascii_digit() || **byte == b'.');
    bytes.map(|byte| char::from(*byte)).collect()
}

/// An amount of US dollars, with more digits for a small one.
pub fn dollars(amount: f64) -> String {
    if amount > 0.0 && amount < 0.1 { format!("${amount:.4}") } else { format!("${amount:.2}") }
}
