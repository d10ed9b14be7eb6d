//! A process's variables, each with the place that set it. Copies are cheap.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::source::Place;
use crate::text::{MINOR_OPTION, Text, UNKNOWN};

#[derive(Debug, Clone)]
struct Variable {
    /// One, unless it is an array.
    values: Vec<Text>,
    is_exported: bool,
}

impl Variable {
    /// Whether it is nothing, or one option that has no bearing on ranks, GPUs or files.
    fn is_minor_option(&self) -> bool {
        let keywords = "gpu gres task node proc contain rdzv master alone export dir machine host config";
        let matters = |value: &str| keywords.split(' ').any(|keyword| value.contains(keyword));
        self.values.iter().all(|value| {
            value.is_empty()
                || value == MINOR_OPTION
                || (value.starts_with("--") && !value.contains(' ') && !matters(value))
        })
    }

    fn is_same(&self, other: &Self) -> bool {
        self.is_exported == other.is_exported
            && self.values.iter().map(|value| &**value).eq(other.values.iter().map(|value| &**value))
    }
}

#[derive(Debug, Clone, Default)]
pub struct Environment {
    variables: Arc<BTreeMap<Arc<str>, Arc<Variable>>>,
    /// Set once something that could not be read may have added variables.
    pub may_have_more: bool,
}

pub fn is_name(name: &str) -> bool {
    name.starts_with(|first: char| !first.is_ascii_digit())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}

impl Environment {
    /// What a program would get.
    pub fn get(&self, name: &str) -> Option<&Text> {
        self.variables.get(name).filter(|variable| variable.is_exported)?.values.first()
    }

    pub fn string(&self, name: &str) -> Option<&str> {
        self.get(name).map(|value| &**value)
    }

    pub fn exported(&self) -> impl Iterator<Item = (&str, &Text)> {
        let exported = self.variables.iter().filter(|(_, variable)| variable.is_exported);
        exported.filter_map(|(name, variable)| Some((&**name, variable.values.first()?)))
    }

    /// Roughly what a changed copy takes in memory.
    pub fn weight(&self) -> usize {
        self.variables.len() * 32
    }

    /// What the shell itself sees.
    pub fn values(&self, name: &str) -> Option<&[Text]> {
        Some(&self.variables.get(name)?.values)
    }

    pub fn assign(&mut self, name: &str, values: Vec<Text>) {
        let is_exported = self.variables.get(name).is_some_and(|variable| variable.is_exported);
        self.insert(name, Variable { values, is_exported });
    }

    pub fn export(&mut self, name: &str, value: Text) {
        self.insert(name, Variable { values: vec![value], is_exported: true });
    }

    /// A variable with no value yet is exported once it gets one.
    pub fn mark_exported(&mut self, name: &str, is_exported: bool) {
        let values = self.values(name).unwrap_or_default().to_vec();
        self.insert(name, Variable { values, is_exported });
    }

    pub fn export_unknown<'a>(&mut self, names: impl IntoIterator<Item = &'a str>, place: &Place) {
        names.into_iter().for_each(|name| self.export(name, Text::unknown(place)));
    }

    /// Exports each word that is `NAME=VALUE`.
    pub fn export_assignments(&mut self, words: impl IntoIterator<Item = Text>) {
        for word in words {
            if let Some((name, value)) = word.assignment() {
                self.export(name, value);
            }
        }
    }

    pub fn export_all(&mut self, other: &Self) {
        other.exported().for_each(|(name, value)| self.export(name, value.clone()));
    }

    /// As NCCL reads its own files: each line is literal, and a variable that is set already stays.
    pub fn add_nccl_conf(&mut self, file: &Text) {
        for line in file.lines().map(|line| file.part(line)) {
            if let Some((name, value)) = line.assignment().filter(|(name, _)| self.get(name).is_none()) {
                self.export(name, value);
            }
        }
    }

    pub fn unset(&mut self, name: &str) {
        Arc::make_mut(&mut self.variables).remove(name);
    }

    /// Puts `name` back as `earlier` has it.
    pub fn restore(&mut self, name: &str, earlier: &Self) {
        match earlier.variables.get(name) {
            Some(variable) => self.insert(name, Variable::clone(variable)),
            None => self.unset(name),
        }
    }

    /// What a new process starts with.
    pub fn inherited(&self) -> Self {
        let mut child = self.clone();
        Arc::make_mut(&mut child.variables).retain(|_, variable| variable.is_exported);
        child
    }

    /// What is known when either this or `other` holds.
    pub fn merge(&mut self, other: &Self) {
        self.may_have_more |= other.may_have_more;
        if Arc::ptr_eq(&self.variables, &other.variables) {
            return;
        }
        let ours = self.variables.clone();
        for (name, variable) in ours.iter().chain(other.variables.iter()) {
            let both = ours.get(name).zip(other.variables.get(name));
            let is_same =
                both.is_some_and(|(first, second)| Arc::ptr_eq(first, second) || first.is_same(second));
            if let Some(value) = variable.values.first().filter(|_| !is_same) {
                let is_exported = variable.is_exported || both.is_some_and(|(first, _)| first.is_exported);
                let is_optional =
                    both.is_some_and(|(first, second)| first.is_minor_option() && second.is_minor_option());
                let value = Text::new(if is_optional { MINOR_OPTION } else { UNKNOWN }, &value.place);
                self.insert(name, Variable { values: vec![value], is_exported });
            }
        }
    }

    fn insert(&mut self, name: &str, variable: Variable) {
        Arc::make_mut(&mut self.variables).insert(name.into(), Arc::new(variable));
    }
}
