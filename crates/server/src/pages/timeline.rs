//! A run's attempts, each as a bar on one axis of time.

use fabrun_fabric::some_of;
use fabrun_protocol::api::{RunStatus, RunView};
use fabrun_protocol::report::AttemptView;
use jiff::Timestamp;
use maud::{Markup, html};

use super::words::{exact, message, span_between};

const MOST_ATTEMPTS: usize = 50;
const PHASES: [(&str, &str); 4] =
    [("plain", "Waiting"), ("warn", "Starting"), ("busy", "Running"), ("bad", "Failing")];

pub fn of(run: &RunView) -> Markup {
    let end = run.finished_at.unwrap_or_else(Timestamp::now);
    let whole = end.duration_since(run.submitted_at).as_secs_f64().max(0.001);
    let percent = |time: Timestamp| {
        (time.duration_since(run.submitted_at).as_secs_f64() / whole * 100.0).clamp(0.0, 100.0)
    };
    let bar = |waiting_since: Timestamp, attempt: &AttemptView| {
        let ended_at = attempt.ended_at.unwrap_or(end);
        let failed_at = attempt.failed_at.unwrap_or(ended_at);
        let started_at = attempt.started_at.unwrap_or(failed_at);
        let times = [waiting_since, attempt.placed_at, started_at, failed_at.max(started_at), ended_at];
        html! {
            svg.bar role="img" aria-label={ "From " (exact(attempt.placed_at)) } {
                @for ((tone, name), span) in PHASES.iter().zip(times.windows(2)) {
                    // A failure that took no time is still to be seen.
                    @let least = if *tone == "bad" && attempt.failed_at.is_some() { 0.6 } else { 0.0 };
                    @let width = (percent(span[1]) - percent(span[0])).max(least);
                    rect.(tone) x=(format!("{:.2}%", percent(span[0]).min(100.0 - width))) width=(format!("{width:.2}%")) height="100%" {
                        title { (name) " for " (span_between(span[0], Some(span[1]))) ", from " (exact(span[0])) }
                    }
                }
            }
        }
    };
    let starts = [run.submitted_at]
        .into_iter()
        .chain(run.history.iter().map(|attempt| attempt.ended_at.unwrap_or(end)));
    let hidden = run.history.len().saturating_sub(MOST_ATTEMPTS);
    html! {
        ol.timeline {
            @for (since, attempt) in starts.zip(&run.history).skip(hidden) {
                li {
                    a href={ "?attempt=" (attempt.number) "#log" } { "Attempt " (attempt.number) }
                    (bar(since, attempt))
                    span.muted { (span_between(attempt.placed_at, attempt.ended_at)) }
                    p {
                        @if let Some(cause) = &attempt.cause { span.badge.bad { (cause) } " " }
                        span.muted {
                            @match &attempt.reason {
                                Some(reason) => (message(reason)),
                                None => { @if run.status == RunStatus::Done { "done " } "on " (some_of(&attempt.nodes)) },
                            }
                        }
                    }
                }
            }
        }
        ul.legend { @for (tone, name) in PHASES { li { span.key.(tone) {} (name) } } }
        @if hidden > 0 { p.more.muted { code { "fabrun report " (run.name) } " has the " (hidden) " before these." } }
    }
}
