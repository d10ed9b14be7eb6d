//! Replaces the values of secrets in a job's output, before any of it is stored or sent.

use std::collections::{BTreeMap, BTreeSet};

use aho_corasick::AhoCorasick;
use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use fabrun_plan::backslashed;
use fabrun_protocol::spool::Source;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

const MASK: &[u8] = b"***";
/// A shorter value, such as `true` or `8080`, is all over ordinary output.
const MIN_BYTES: usize = 6;
const URL_RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

/// As bash's `set -x` shows a word in `$'…'`. In the C locale it escapes all but ASCII.
fn traced(word: &str, is_utf8: bool) -> Vec<u8> {
    let is_shown = |byte: u8| !byte.is_ascii_control() && (is_utf8 || byte.is_ascii());
    let escape = |byte: u8| match b"\\'\n\r\t\x1b".iter().position(|special| *special == byte) {
        Some(index) => vec![b'\\', b"\\'nrtE"[index]],
        None if is_shown(byte) => vec![byte],
        None => format!("\\{byte:03o}").into_bytes(),
    };
    word.bytes().flat_map(escape).collect()
}

/// The ways in which shells, JSON, Python, URLs and HTTP write a value.
fn spellings(value: &str) -> Vec<Vec<u8>> {
    let json = serde_json::Value::from(value).to_string();
    // `set -x` quotes each word of a variable that was expanded without quotes.
    let quoted = |word: &str| {
        if word.contains(|letter| "'\"\\|&;()<>!{}*[]?^$`".contains(letter)) {
            format!("'{}'", word.replace('\'', r"'\''"))
        } else {
            word.to_owned()
        }
    };
    let encoded = utf8_percent_encode(value, URL_RESERVED).to_string();
    // Only whole groups of three bytes are written the same whatever is around them.
    let base64_from = |start: usize| {
        BASE64_STANDARD_NO_PAD.encode(&value.as_bytes()[start..][..(value.len() - start) / 3 * 3]).into()
    };
    vec![
        value.into(),
        traced(value, true),
        traced(value, false),
        // Bash's and Busybox's ways to trace a quote.
        value.replace('\'', r"'\''").into(),
        value.replace('\'', r#"'"'"'"#).into(),
        value.split_whitespace().map(quoted).collect::<Vec<_>>().join(" ").into(),
        backslashed(value, "\\\"$`").into(),
        backslashed(value, "\\'").into(),
        backslashed(value, "\\").into(),
        json[1..json.len() - 1].into(),
        ascii_only(&json[1..json.len() - 1]).into(),
        // `printf %q`.
        backslashed(value, " !\"$&'()*,;<>?[\\]^`{|}").into(),
        encoded.replace("%2F", "/").into(),
        encoded.replace("%20", "+").into(),
        encoded.into(),
        base64_from(0),
        base64_from(1),
        base64_from(2),
    ]
}

/// As Python writes JSON.
fn ascii_only(json: &str) -> String {
    let escape = |unit: u16| match u8::try_from(unit) {
        Ok(byte @ ..0x80) => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    json.encode_utf16().map(escape).collect()
}

/// The credentials in a JSON object, such as the private key in a service account's file.
fn fields(secret: &str) -> Vec<String> {
    let object: BTreeMap<String, serde_json::Value> = serde_json::from_str(secret).unwrap_or_default();
    let is_secret =
        |name: &str| ["key", "secret", "token", "pass"].iter().any(|sign| name.to_lowercase().contains(sign));
    let credentials = object.iter().filter(|(name, _)| is_secret(name));
    credentials.filter_map(|(_, value)| Some(value.as_str()?.to_owned())).collect()
}

/// What one source has written and has not been passed on, because a secret may begin with it.
#[derive(Default)]
struct Held {
    bytes: Vec<u8>,
    /// How many of these bytes are already covered by a mask that was written.
    masked: usize,
}

struct Patterns {
    sorted: Vec<Vec<u8>>,
    longest: usize,
    searcher: AhoCorasick,
}

#[derive(Default)]
pub struct Masker {
    patterns: Option<Patterns>,
    held: BTreeMap<Source, Held>,
}

impl Patterns {
    /// The start of the longest suffix of `bytes` that is a prefix of a pattern.
    fn open_from(&self, bytes: &[u8]) -> usize {
        let is_open = |start: &usize| {
            let end = &bytes[*start..];
            let next = self.sorted.get(self.sorted.partition_point(|pattern| &pattern[..] <= end));
            next.is_some_and(|pattern| pattern.starts_with(end))
        };
        (bytes.len().saturating_sub(self.longest)..bytes.len()).find(is_open).unwrap_or(bytes.len())
    }

    /// Gives the first `end` of the held bytes, with masks.
    fn release(&self, held: &mut Held, end: usize) -> Vec<u8> {
        let found = self.searcher.find_overlapping_iter(&held.bytes).filter(|found| found.start() < end);
        let spans: BTreeSet<_> = found.map(|found| (found.start(), found.end())).collect();
        let (mut output, mut done) = (Vec::with_capacity(end), held.masked);
        for (from, to) in spans {
            if from >= done {
                output.extend_from_slice(&held.bytes[done..from]);
                output.extend(MASK);
            }
            done = done.max(to);
        }
        output.extend_from_slice(&held.bytes[done.min(end)..end]);
        held.bytes.drain(..end);
        held.masked = done.saturating_sub(end);
        output
    }
}

impl Masker {
    pub fn new(secrets: &[String]) -> Self {
        let secrets =
            Vec::from_iter(secrets.iter().flat_map(|secret| fields(secret)).chain(secrets.iter().cloned()));
        // Launchers put labels between a value's lines.
        let values = secrets.iter().flat_map(|secret| secret.lines().chain([secret.as_str()])).map(str::trim);
        let all = values.filter(|value| value.len() >= MIN_BYTES).flat_map(spellings);
        let sorted = Vec::from_iter(BTreeSet::from_iter(all.filter(|pattern| pattern.len() >= MIN_BYTES)));
        let patterns = sorted.iter().map(Vec::len).max().map(|longest| {
            let searcher = AhoCorasick::new(&sorted).expect("an environment is far below its limits");
            Patterns { sorted, longest, searcher }
        });
        Self { patterns, held: BTreeMap::new() }
    }

    /// What can be passed on now. An end that may begin a secret waits for the source's next output.
    pub fn push<'a>(&mut self, source: Source, output: &'a [u8]) -> std::borrow::Cow<'a, [u8]> {
        let Some(patterns) = &self.patterns else { return output.into() };
        let held = self.held.entry(source).or_default();
        held.bytes.extend_from_slice(output);
        patterns.release(held, patterns.open_from(&held.bytes)).into()
    }

    /// What each source still has waiting.
    pub fn finish(&mut self) -> Vec<(Source, Vec<u8>)> {
        let Some(patterns) = &self.patterns else { return Vec::new() };
        let rest = |(source, mut held): (Source, Held)| match (held.bytes.len(), held.masked) {
            // The job was cut off in the middle of a secret.
            (MIN_BYTES.., 0) => (source, MASK.to_vec()),
            (length, _) => (source, patterns.release(&mut held, length)),
        };
        std::mem::take(&mut self.held).into_iter().map(rest).collect()
    }

    pub fn text(&self, text: String) -> String {
        let Some(patterns) = &self.patterns else { return text };
        let (length, mut whole) = (text.len(), Held { bytes: text.into_bytes(), masked: 0 });
        String::from_utf8_lossy(&patterns.release(&mut whole, length)).into_owned()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn masked(secrets: &[&str], output: &[u8], size: usize) -> String {
        let mut masker = Masker::new(&Vec::from_iter(secrets.iter().map(|secret| (*secret).to_owned())));
        let mut all = Vec::new();
        for piece in output.chunks(size) {
            all.extend_from_slice(&masker.push(0, piece));
            masker.push(1, b"x");
        }
        all.extend(masker.finish().into_iter().filter(|(source, _)| *source == 0).flat_map(|(_, rest)| rest));
        String::from_utf8_lossy(&all).into_owned()
    }

    #[test]
    fn short_values_and_false_starts_are_left_alone() {
        let output = b"true hunt hunter2hunter2 hunter hun";
        assert_eq!(masked(&["true", "", "hunter2\n"], output, 1), "true hunt ****** hunter hun");
        assert_eq!(masked(&["line one\nline two"], b"[0] line one\n[0] line two\n", 3), "[0] ***\n[0] ***\n");
        assert_eq!(masked(&["0123456789"], b"cut 012345678", 4), "cut ***");
    }

    #[test]
    fn a_secret_is_found_as_programs_write_it() {
        let secrets = ["my pass/wört+$12", r#"{"type": "service_account", "private_key": "MIIEvQ\nIBADAN"}"#];
        for written in [
            "my%20pass/w%C3%B6rt%2B%2412",
            "my+pass%2Fw%C3%B6rt%2B%2412",
            r"my pass/w\u00f6rt+$12",
            r"my\ pass/wört+\$12",
            r"MIIEvQ\nIBADAN",
        ] {
            assert_eq!(masked(&secrets, written.as_bytes(), 2), "***", "{written}");
        }
        for user in ["a", "ab", "abc"] {
            let header = BASE64_STANDARD_NO_PAD.encode(format!("{user}:{}", secrets[0])) + "\n";
            assert!(masked(&secrets, header.as_bytes(), 2).len() < 16, "{header}");
        }
        assert_eq!(masked(&secrets, b"service_account", 2), "service_account");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 64, ..Default::default() })]

        #[test]
        fn the_result_does_not_depend_on_how_the_output_is_cut(
            secrets in ["[ab]{6,9}", "[ab]{6,7}"], output in "[ab]{0,200}", size in 1..20usize,
        ) {
            let (secrets, output) = ([&*secrets[0], &*secrets[1]], output + "\n");
            let result = masked(&secrets, output.as_bytes(), size);
            prop_assert!(!secrets.iter().any(|secret| result.contains(secret)));
            prop_assert_eq!(result, masked(&secrets, output.as_bytes(), usize::MAX));
        }

        #[test]
        fn a_shells_trace_shows_no_part_of_a_secret(middle in "[ -~\té]{1,8}", locale in "C|C\\.UTF-8") {
            let secret = format!("QQQ{middle}ZZZ");
            for shell in ["bash", "sh"] {
                let mut command = std::process::Command::new(shell);
                command.args(["-xfc", r#"exec 2>&1; COPY=$KEY; : "Bearer $KEY""#]).env_clear();
                let traced = command.env("KEY", &secret).env("LC_ALL", &locale).output().unwrap().stdout;
                let result = masked(&[&secret], &traced, 5);
                prop_assert!(result.contains("***") && !result.contains("QQQ") && !result.contains("ZZZ"), "{result}");
            }
        }
    }
}
