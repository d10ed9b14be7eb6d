//! Says what is being waited for: a spinner on a terminal, and plain lines elsewhere.

use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

const SPIN: Duration = Duration::from_millis(120);
/// Between plain lines that differ only in their numbers.
const COUNTER_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Progress {
    spinner: Option<ProgressBar>,
    last_line: Option<(String, Instant)>,
}

impl Progress {
    pub fn showing(message: impl Into<String>) -> Self {
        let mut progress = Self::default();
        progress.show(message);
        progress
    }

    pub fn show(&mut self, message: impl Into<String>) {
        let message = message.into();
        if !ProgressDrawTarget::stderr().is_hidden() {
            let spinner = self.spinner.get_or_insert_with(|| {
                let style = ProgressStyle::with_template("{spinner} {msg} ({elapsed})")
                    .expect("the template is valid");
                let spinner = ProgressBar::new_spinner().with_style(style).with_message(message.clone());
                spinner.enable_steady_tick(SPIN);
                spinner
            });
            return spinner.set_message(message);
        }
        let words = |text: &str| text.replace(|character: char| character.is_ascii_digit(), "");
        let has_changed = self.last_line.as_ref().is_none_or(|(last, at)| {
            *last != message && (words(last) != words(&message) || at.elapsed() > COUNTER_INTERVAL)
        });
        if has_changed {
            super::say(&message);
            self.last_line = Some((message, Instant::now()));
        }
    }

    pub fn hide(&mut self) {
        if let Some(spinner) = self.spinner.take() {
            spinner.finish_and_clear();
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.hide();
    }
}
