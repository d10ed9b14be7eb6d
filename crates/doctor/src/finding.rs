//! What a rule has found.

use std::fmt;

use serde::Serialize;
use serde::ser::SerializeStruct;

use crate::fix::Edit;
use crate::rules::Rule;
use crate::source::Place;

const MAX_MESSAGE_CHARACTERS: usize = 600;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Error,
    Warning,
    Note,
}

impl fmt::Display for Severity {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&format!("{self:?}").to_lowercase())
    }
}

#[derive(Debug, Clone)]
pub struct Finding {
    pub rule: &'static Rule,
    pub severity: Severity,
    pub message: String,
    pub fix: String,
    pub(crate) place: Place,
    /// Other places at which a waiver applies to this finding.
    pub(crate) also_at: Option<Place>,
    pub(crate) edit: Option<Edit>,
}

/// Messages quote files and images, whose text must not reach a terminal as control codes.
pub fn printable(text: &str) -> String {
    let characters = text.chars().take(MAX_MESSAGE_CHARACTERS);
    characters.map(|next| if next.is_control() { char::REPLACEMENT_CHARACTER } else { next }).collect()
}

impl Finding {
    pub(crate) fn new(rule: &'static Rule, place: &Place, message: &str) -> Self {
        let (message, fix) = (printable(message), rule.fix.to_owned());
        Self { rule, severity: rule.severity, message, fix, place: place.clone(), also_at: None, edit: None }
    }

    pub fn file(&self) -> &str {
        &self.place.file.name
    }

    pub fn line(&self) -> Option<usize> {
        self.place.position().map(|(line, _)| line)
    }

    pub fn is_fixable(&self) -> bool {
        self.edit.is_some() && self.place.file.path.is_some()
    }

    pub(crate) fn fix(&mut self, fix: impl Into<String>) -> &mut Self {
        self.fix = printable(&fix.into());
        self
    }

    /// Makes an error a warning, when part of the evidence is uncertain.
    pub(crate) fn warning_if(&mut self, is_uncertain: bool) -> &mut Self {
        self.severity = self.severity.max(if is_uncertain { Severity::Warning } else { Severity::Error });
        self
    }

    pub(crate) fn also_at(&mut self, place: &Place) -> &mut Self {
        self.also_at = Some(place.clone());
        self
    }

    pub(crate) fn concerns_whole_file(&mut self) -> &mut Self {
        self.also_at(&Place::new(&self.place.file, 0..self.place.file.text.len()))
    }

    pub(crate) fn edit(&mut self, edit: Edit) {
        self.edit = Some(edit);
    }
}

impl Serialize for Finding {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut fields = serializer.serialize_struct("Finding", 9)?;
        fields.serialize_field("rule", self.rule.name)?;
        fields.serialize_field("severity", &self.severity)?;
        fields.serialize_field("file", self.file())?;
        fields.serialize_field("line", &self.line())?;
        fields.serialize_field("column", &self.place.position().map(|(_, column)| column))?;
        fields.serialize_field("message", &self.message)?;
        fields.serialize_field("why", self.rule.why)?;
        fields.serialize_field("fix", &self.fix)?;
        fields.serialize_field("fixable", &self.is_fixable())?;
        fields.end()
    }
}
