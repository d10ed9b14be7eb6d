//! `test`, `[`, `[[` and patterns.

use super::super::{Certainty, Tracer, Truth};
use super::Splitting;
use crate::text::{BATCH_RANK, LOCAL_RANK, NODE_RANK, Text, is_unknown};

/// Whether `text` fits a pattern of `*` and `?`.
pub fn matches(pattern: &str, text: &str) -> Truth {
    if pattern == "*" {
        return Truth::True;
    }
    if pattern.contains(['[', '(']) || pattern.contains(is_unknown) || text.contains(is_unknown) {
        return undecided(text);
    }
    let (pattern, text): (Vec<_>, Vec<_>) = (pattern.chars().collect(), text.chars().collect());
    let (mut in_pattern, mut in_text, mut last_star) = (0, 0, None);
    while in_text < text.len() {
        match (pattern.get(in_pattern), last_star) {
            (Some('*'), _) => (in_pattern, last_star) = (in_pattern + 1, Some((in_pattern + 1, in_text))),
            (Some(&next), _) if next == '?' || next == text[in_text] => {
                (in_pattern, in_text) = (in_pattern + 1, in_text + 1);
            }
            (_, Some((after, matched))) => {
                (in_pattern, in_text, last_star) = (after, matched + 1, Some((after, matched + 1)));
            }
            (_, None) => return Truth::False,
        }
    }
    Truth::of(pattern[in_pattern..].iter().all(|rest| *rest == '*'))
}

/// Some node has the rank that is asked for.
pub fn undecided(subject: &str) -> Truth {
    let is_rank = [NODE_RANK, BATCH_RANK, LOCAL_RANK].contains(&subject);
    Truth::Open(if is_rank { Certainty::Likely } else { Certainty::Doubtful })
}

impl Tracer<'_> {
    pub(super) fn test_command(&mut self, whole: &Text) -> Truth {
        if whole.starts_with("((") {
            self.forget_counters(whole);
            return Truth::UNKNOWN;
        }
        let inner = whole.part(whole.trim_start_matches('[').trim_end_matches(']'));
        test(&self.split(&inner, Splitting::Words))
    }

    /// Arithmetic that stands alone may assign to any name in it.
    pub(super) fn forget_counters(&mut self, expression: &Text) {
        let plain = ["==", "!=", "<=", ">="]
            .iter()
            .fold(String::from(&**expression), |text, test| text.replace(test, " "));
        if !(plain.contains('=') || plain.contains("++") || plain.contains("--")) {
            return;
        }
        for name in plain.split(|next: char| !next.is_ascii_alphanumeric() && next != '_') {
            if self.state.environment.values(name).is_some() {
                self.state.environment.assign(name, vec![Text::unknown(&expression.place)]);
            }
        }
    }
}

pub fn test(words: &[Text]) -> Truth {
    if words.iter().any(|word| word == "(") {
        return Truth::UNKNOWN;
    }
    let all = |words: &[Text]| {
        words.split(|word| word == "&&" || word == "-a").map(single).fold(Truth::True, Truth::and)
    };
    words.split(|word| word == "||" || word == "-o").map(all).fold(Truth::False, Truth::or)
}

fn single(words: &[Text]) -> Truth {
    let is_filled = |word: &Text| {
        let is_wholly_unknown = !word.is_empty() && word.chars().all(is_unknown);
        if is_wholly_unknown { Truth::UNKNOWN } else { Truth::of(!word.is_empty()) }
    };
    match words {
        [not, rest @ ..] if not == "!" && rest.len() < 4 => single(rest).not(),
        [word] => is_filled(word),
        [operator, word] if operator == "-n" => is_filled(word),
        [operator, word] if operator == "-z" => is_filled(word).not(),
        [operator, _] if operator == "-d" => Truth::Open(Certainty::Likely),
        [left, operator, right] => match (&**operator, left.number().zip(right.number())) {
            ("=" | "==", _) => matches(right, left),
            ("!=", _) => matches(right, left).not(),
            ("-eq", Some((left, right))) => Truth::of(left == right),
            ("-ne", Some((left, right))) => Truth::of(left != right),
            ("-gt", Some((left, right))) => Truth::of(left > right),
            ("-ge", Some((left, right))) => Truth::of(left >= right),
            ("-lt", Some((left, right))) => Truth::of(left < right),
            ("-le", Some((left, right))) => Truth::of(left <= right),
            _ => undecided(left),
        },
        _ => Truth::UNKNOWN,
    }
}
