//! The rules' pages, in Markdown.

use crate::rules::{self, Rule};

const INTRODUCTION: &str = "# The doctor's rules

`cargo xtask generate` writes this page from the rules, and `fabrun doctor --explain RULE` prints one. [The doctor](reference/doctor.md) says how to run and waive them. Later releases may add rules.

Rules about the fabric say nothing of a job that has one node. An error is reported as a warning where part of its case is not known, such as the number of nodes.";

pub fn explain(rule: &Rule) -> String {
    let Rule { name, severity, finds, why, fix, silent, example, .. } = rule;
    let (severity, stop) = (format!("{severity:?}"), if fix.ends_with('?') { "" } else { "." });
    let mut page =
        format!("### {name}\n\n{severity}: {finds}. {why}\n\n- Fix: {fix}{stop}\n- Silent: {silent}");
    if !example.is_empty() {
        page += &format!("\n\n```diff{}```", rule.diff());
    }
    page
}

pub fn manual() -> String {
    let mut parts = vec![INTRODUCTION.to_owned()];
    for (heading, rules) in rules::groups() {
        parts.push(format!("## {heading}"));
        parts.extend(rules.into_iter().map(explain));
    }
    parts.join("\n\n")
}
