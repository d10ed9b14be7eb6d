//! Results and job output go to standard output; plans, progress and questions to standard error.

pub mod progress;
pub mod style;
pub mod table;

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};

use anstream::AutoStream;
use anyhow::Result;
use fabrun_spec::Problem;

/// The reader of standard output, such as `head`, has closed it.
#[derive(Debug, thiserror::Error)]
#[error("standard output was closed")]
pub struct OutputClosed;

pub fn written(result: io::Result<()>) -> Result<()> {
    result.map_err(|error| match error.kind() {
        io::ErrorKind::BrokenPipe => OutputClosed.into(),
        _ => anyhow::Error::from(error).context("cannot write the output"),
    })
}

/// Prints a result. Colour is dropped unless it goes to a terminal and NO_COLOR is unset.
pub fn print(text: impl Display) -> Result<()> {
    // Gathered first, or each line with a colour in it would be a write of its own.
    let mut lines = AutoStream::new(Vec::new(), AutoStream::choice(&io::stdout()));
    writeln!(lines, "{text}")?;
    written(io::stdout().write_all(&lines.into_inner()))
}

pub fn print_json(value: &impl serde::Serialize) -> Result<()> {
    written(writeln!(io::stdout(), "{}", serde_json::to_string_pretty(value)?))
}

/// Prints to standard error, and ignores a closed pipe.
pub fn say(text: impl Display) {
    let _ = anstream::stderr().write_all(format!("{text}\n").as_bytes());
}

pub fn warn(text: impl Display) {
    say(format_args!("{} {text}", style::notable("warning:")));
}

pub fn capitalised(mut text: String) -> String {
    if let Some(first) = text.get_mut(..1) {
        first.make_ascii_uppercase();
    }
    text
}

pub fn columns() -> Option<u16> {
    rustix::termios::tcgetwinsize(io::stdout()).ok().map(|size| size.ws_col).filter(|columns| *columns > 0)
}

/// The answer in lower case; `None` if standard input has ended, so that nobody can answer.
pub async fn prompt(question: &str, answers: &str) -> Result<Option<String>> {
    let _ = write!(anstream::stderr(), "{} [{answers}] ", style::strong(question));
    let answer = tokio::task::spawn_blocking(|| io::stdin().lines().next()).await?.transpose()?;
    if answer.is_none() || !io::stdin().is_terminal() {
        say("");
    }
    Ok(answer.map(|answer| answer.trim().to_lowercase()))
}

pub async fn ask(question: &str) -> Result<Option<bool>> {
    Ok(prompt(question, "y/N").await?.map(|answer| matches!(answer.as_str(), "y" | "yes")))
}

/// Whether to go on with a change.
pub async fn confirm(question: &str, yes: bool) -> Result<bool> {
    let agreed =
        yes || ask(question).await?.ok_or_else(|| Problem::new("nobody is there to answer", "pass -y"))?;
    if !agreed {
        say("Nothing was changed.");
    }
    Ok(agreed)
}
