//! `data/causes.toml`, whose own header says what each key means.

use std::collections::BTreeMap;
use std::sync::{LazyLock, OnceLock};

use regex::bytes::{Regex, RegexSet, RegexSetBuilder};
use serde::Deserialize;

use super::keywords::KeywordSearch;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    keywords: Vec<String>,
    marks: BTreeMap<String, Mark>,
    causes: Vec<Cause>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Mark {
    pattern: String,
    except: Option<String>,
    clears_after: Option<u32>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Cause {
    pub name: String,
    pub blames: Option<fabrun_protocol::evidence::Culprit>,
    pub summary: String,
    pub fix: String,
    #[serde(default)]
    pub tell: String,
    signs: Vec<Sign>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Weight {
    Certain,
    #[default]
    Fault,
    Exception,
    Setting,
    Symptom,
    Slowdown,
    Hint,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Sign {
    pattern: Option<String>,
    except: Option<String>,
    pub mark: Option<String>,
    pub weight: Weight,
    pub needs: Vec<String>,
    pub unless: Vec<String>,
    pub cleared_by: Vec<String>,
    pub or: Vec<String>,
    pub is_late: bool,
    is_raised: bool,
    example: Option<String>,
}

/// A pattern, of a sign or of a mark.
pub struct Rule {
    pattern: &'static str,
    pub role: Role,
    regex: OnceLock<Regex>,
    except: OnceLock<Regex>,
}

#[derive(Clone, Copy)]
pub enum Role {
    Sign(&'static Sign),
    /// With how many times it must come to clear a sign.
    Mark(&'static str, u32),
}

static FILE: LazyLock<File> = LazyLock::new(|| {
    toml::from_str(include_str!("../../data/causes.toml")).expect("a test reads the causes")
});

/// The signs' rules come first, in the file's order, and then the marks'.
pub static RULES: LazyLock<Vec<Rule>> = LazyLock::new(|| {
    let of_signs = signs().filter_map(|(_, sign)| Some((sign.pattern.as_deref()?, Role::Sign(sign))));
    let role = |name, mark: &Mark| Role::Mark(name, mark.clears_after.unwrap_or(1));
    let of_marks = FILE.marks.iter().map(|(name, mark)| (mark.pattern.as_str(), role(name, mark)));
    let rule = |(pattern, role)| Rule { pattern, role, regex: OnceLock::new(), except: OnceLock::new() };
    of_signs.chain(of_marks).map(rule).collect()
});

/// All the rules at once.
pub static PATTERNS: LazyLock<RegexSet> = LazyLock::new(|| {
    let mut set = RegexSetBuilder::new(RULES.iter().map(|rule| rule.pattern));
    set.unicode(false).dfa_size_limit(16 << 20).build().expect("a test compiles every pattern")
});

/// The rule that the end of any traceback matches.
pub static RAISED: LazyLock<Option<usize>> =
    LazyLock::new(|| RULES.iter().position(|rule| matches!(rule.role, Role::Sign(sign) if sign.is_raised)));

/// Finds the next line that is worth a look.
pub static KEYWORDS: LazyLock<KeywordSearch> = LazyLock::new(|| KeywordSearch::new(&FILE.keywords));

pub fn causes() -> &'static [Cause] {
    &FILE.causes
}

pub fn cause(name: &str) -> &'static Cause {
    causes().iter().find(|cause| cause.name == name).expect("a test checks the names in the file")
}

pub fn signs() -> impl Iterator<Item = (&'static Cause, &'static Sign)> {
    causes().iter().flat_map(|cause| cause.signs.iter().map(move |sign| (cause, sign)))
}

/// Each example log, with the cause that it must be given.
pub fn examples() -> impl Iterator<Item = (&'static str, &'static str)> {
    signs().filter_map(|(cause, sign)| Some((cause.name.as_str(), sign.example.as_deref()?)))
}

impl Rule {
    /// Where its match starts, in a line that [`PATTERNS`] says it matches.
    pub fn locate(&self, line: &[u8]) -> usize {
        self.regex.get_or_init(|| crate::pattern(self.pattern)).find(line).map_or(0, |found| found.start())
    }

    pub fn is_excepted(&self, line: &[u8]) -> bool {
        let except = match self.role {
            Role::Sign(sign) => sign.except.as_deref(),
            Role::Mark(name, _) => FILE.marks[name].except.as_deref(),
        };
        except.is_some_and(|except| self.except.get_or_init(|| crate::pattern(except)).is_match(line))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::diagnosis::marks::WORKED_OUT;

    #[test]
    fn every_name_in_the_file_stands_for_something() {
        for (Cause { name, .. }, sign) in signs() {
            assert!(sign.pattern.is_some() != sign.mark.is_some(), "{name}");
            assert!(sign.example.is_some() || sign.mark.is_some(), "{name} has a sign with no example");
            for mark in sign.needs.iter().chain(&sign.unless).chain(&sign.cleared_by).chain(&sign.mark) {
                assert!(FILE.marks.contains_key(mark) || WORKED_OUT.contains(&mark.as_str()), "{mark}");
            }
            assert!(sign.or.iter().all(|other| !cause(other).tell.is_empty()), "{:?}", sign.or);
        }
        assert!(RULES.iter().all(|rule| !rule.is_excepted(b"") && rule.locate(b"") == 0));
    }
}
