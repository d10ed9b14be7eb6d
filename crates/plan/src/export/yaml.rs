//! Writes text so that `kubectl`, which reads YAML 1.1, gets back every byte of it.

use serde::{Serialize, Serializer};
use serde_json::Value;
use serde_saphyr::DoubleQuoted;

pub struct Exact<'a>(pub &'a Value);

/// What may be read as a number, a date or a boolean, or lose characters outside double quotes.
fn needs_quotes(text: &str) -> bool {
    const WORDS: [&str; 9] = ["y", "n", "yes", "no", "on", "off", "true", "false", "null"];
    let is_odd = |letter: char| {
        letter != '\n'
            && letter != ' '
            && (letter.is_control() || letter.is_whitespace() || letter >= '\u{feff}')
    };
    text.contains(is_odd)
        || text.starts_with([' ', '\n'])
        || text.ends_with("\n\n")
        || text.lines().any(|line| line.ends_with(' '))
        || (!text.contains('\n') && !text.starts_with(|letter: char| letter.is_alphabetic() || letter == '/'))
        || WORDS.contains(&text.to_lowercase().as_str())
}

impl Serialize for Exact<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Value::String(text) if needs_quotes(text) => DoubleQuoted(text).serialize(serializer),
            Value::Array(items) => serializer.collect_seq(items.iter().map(Exact)),
            Value::Object(map) => serializer.collect_map(map.iter().map(|(key, value)| (key, Exact(value)))),
            other => other.serialize(serializer),
        }
    }
}
