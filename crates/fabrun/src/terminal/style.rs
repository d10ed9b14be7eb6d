//! Colours by meaning. The printing functions remove them where they are not wanted.

use std::fmt::Display;

use anstyle::{AnsiColor, Style};

const NODE_COLOURS: [AnsiColor; 5] =
    [AnsiColor::Cyan, AnsiColor::Magenta, AnsiColor::Green, AnsiColor::Yellow, AnsiColor::Blue];

fn paint(style: Style, text: impl Display) -> String {
    format!("{style}{text}{style:#}")
}

pub fn strong(text: impl Display) -> String {
    paint(Style::new().bold(), text)
}

pub fn faint(text: impl Display) -> String {
    paint(Style::new().dimmed(), text)
}

pub fn good(text: impl Display) -> String {
    paint(AnsiColor::Green.on_default(), text)
}

pub fn notable(text: impl Display) -> String {
    paint(AnsiColor::Yellow.on_default(), text)
}

pub fn bad(text: impl Display) -> String {
    paint(AnsiColor::Red.on_default().bold(), text)
}

pub fn node(index: u32, text: impl Display) -> String {
    paint(NODE_COLOURS[index as usize % NODE_COLOURS.len()].on_default(), text)
}

/// A run's, a job's, a fleet's or a host's status, or a verdict.
pub fn status(status: impl Display) -> String {
    match status.to_string().as_str() {
        word @ ("running" | "done" | "active" | "idle" | "busy" | "ok" | "proven") => good(word),
        word @ ("failed" | "unreachable") => bad(word),
        word @ ("terminated" | "aborted" | "none") => faint(word),
        word => notable(word),
    }
}

pub fn stdout_has_colour() -> bool {
    anstream::AutoStream::choice(&std::io::stdout()) != anstream::ColorChoice::Never
}
