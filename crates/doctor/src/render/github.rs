//! Workflow commands, which GitHub Actions shows on a pull request's lines.

use crate::finding::{Finding, Severity, printable};

pub fn github(finding: &Finding) -> String {
    let data = |text: &str| text.replace('%', "%25").replace('\r', "%0D").replace('\n', "%0A");
    let property = |text: &str| data(text).replace(':', "%3A").replace(',', "%2C");
    let level =
        if finding.severity == Severity::Note { "notice".into() } else { finding.severity.to_string() };
    let file = printable(finding.file());
    let (place, subject) = match finding.place.position() {
        Some((line, column)) => {
            (format!("file={},line={line},col={column},", property(&file)), String::new())
        }
        None => (String::new(), format!("{file}: ")),
    };
    let text = data(&format!("{subject}{}\n{}\nFix: {}", finding.message, finding.rule.why, finding.fix));
    format!("::{level} {place}title={}::{text}", finding.rule.name)
}
