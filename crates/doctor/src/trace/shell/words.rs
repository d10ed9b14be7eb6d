//! Quotes, escapes and splitting: how what is written becomes a command's words.

use super::super::Tracer;
use super::lexer::{end_of, written_words};
use crate::text::Text;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Splitting {
    /// A command's words, where the value of an unquoted variable is split too.
    Fields,
    /// Words whose values stay whole, as in `export`, `[[` and a Dockerfile's `ENV`.
    Words,
    /// One value, spaces and all.
    None,
}

/// The fields that one written word gives.
#[derive(Default)]
struct Fields {
    done: Vec<Text>,
    current: Option<Text>,
}

impl Fields {
    fn push(&mut self, text: &Text) {
        match &mut self.current {
            Some(current) => current.push(text),
            None => self.current = Some(text.clone()),
        }
    }

    fn finish(&mut self) {
        self.done.extend(self.current.take());
    }

    fn push_split(&mut self, value: &Text) {
        for part in value.split_inclusive([' ', '\t', '\n']) {
            let field = part.trim_end_matches([' ', '\t', '\n']);
            if !field.is_empty() {
                self.push(&value.part(field));
            }
            if field.len() < part.len() {
                self.finish();
            }
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Quoting {
    Bare,
    Double,
    /// A here-document, where quotes are ordinary characters.
    Document,
}

impl Tracer<'_> {
    pub fn split(&mut self, code: &Text, splitting: Splitting) -> Vec<Text> {
        written_words(code).iter().flat_map(|word| self.word(word, splitting, Quoting::Bare)).collect()
    }

    pub fn expand(&mut self, code: &Text) -> Text {
        Text::join(&self.word(code, Splitting::None, Quoting::Bare), " ", &code.place)
    }

    pub fn expand_document(&mut self, code: &Text) -> Text {
        Text::join(&self.word(code, Splitting::None, Quoting::Document), " ", &code.place)
    }

    fn word(&mut self, word: &Text, splitting: Splitting, mut quoting: Quoting) -> Vec<Text> {
        let (bytes, mut at) = (word.as_bytes(), 0);
        let mut fields = Fields::default();
        if quoting == Quoting::Bare {
            self.note_home_path(word);
        }
        while at < bytes.len() {
            let is_bare = quoting == Quoting::Bare;
            at = match bytes[at..] {
                [b'\\', b'\n', ..] => at + 2,
                [b'\\', next, ..]
                    if is_bare || b"$`\\".contains(&next) || (next == b'"' && quoting == Quoting::Double) =>
                {
                    let end = word.ceil_char_boundary(at + 2);
                    fields.push(&word.slice(at + 1..end));
                    end
                }
                [b'\'', ..] | [b'$', b'\'', ..] if is_bare => {
                    let start = at + usize::from(bytes[at] == b'$');
                    let end = end_of(bytes, start);
                    let inner = word.slice(start + 1..end - 1);
                    let has_escapes = start > at && inner.contains('\\');
                    fields.push(&if has_escapes { Text::unknown(&inner.place) } else { inner });
                    end
                }
                [b'"', ..] if quoting != Quoting::Document => {
                    if is_bare && bytes.get(at + 1) == Some(&b'"') {
                        fields.push(&word.slice(at..at));
                    }
                    quoting = if is_bare { Quoting::Double } else { Quoting::Bare };
                    at + 1
                }
                [b'$' | b'`', ..] if let Some((values, end)) = self.substitution(word, at) => {
                    for (index, value) in values.iter().enumerate() {
                        if index > 0 {
                            fields.finish();
                        }
                        if is_bare && splitting == Splitting::Fields {
                            fields.push_split(value)
                        } else {
                            fields.push(value)
                        }
                    }
                    end
                }
                _ => {
                    let length = bytes[at + 1..].iter().take_while(|byte| !b"\\'\"$`".contains(byte)).count();
                    fields.push(&word.slice(at..at + 1 + length));
                    at + 1 + length
                }
            };
        }
        fields.finish();
        if let [only] = &mut fields.done[..] {
            only.place = word.place.clone();
        }
        fields.done
    }
}
