//! `fabrun bench compare` on two runs.

use anyhow::Result;
use fabrun_protocol::report::StepTimes;
use fabrun_spec::Problem;
use serde_json::json;

use crate::client::Client;
use crate::commands::report;
use crate::terminal::{self, style, table};

const FEWEST_STEPS: usize = 3;

async fn step_times(client: &Client, run: &str) -> Result<StepTimes> {
    let times = report::fetch(client, run).await?.step_seconds;
    let fix = "give the task a `progress` pattern that matches its steps, and let it run for longer";
    match times {
        Some(times) if times.count >= FEWEST_STEPS && times.median > 0.0 => Ok(times),
        Some(times) if times.count >= FEWEST_STEPS => Err(Problem::new(
            format!("{run} prints its steps too close together to time"),
            "print each step as it ends, or only every tenth",
        )
        .into()),
        _ => Err(Problem::new(format!("{run} has fewer than {FEWEST_STEPS} timed steps"), fix).into()),
    }
}

pub async fn compare(client: &Client, names: [&str; 2], threshold: f64, is_json: bool) -> Result<i32> {
    let times = [step_times(client, names[0]).await?, step_times(client, names[1]).await?];
    let change = (times[1].median / times[0].median - 1.0) * 100.0;
    let is_slower = change > threshold;
    if is_json {
        let [old, new] = [0, 1].map(|index| json!({"run": names[index], "step_seconds": times[index]}));
        terminal::print_json(
            &json!({"passed": !is_slower, "threshold_percent": threshold, "old": old, "new": new, "change_percent": change}),
        )?;
        return Ok(is_slower.into());
    }
    let row = |(name, times): (&str, StepTimes)| {
        [name.to_owned(), times.count.to_string()]
            .into_iter()
            .chain([times.p10, times.median, times.p90].map(report::duration))
            .collect()
    };
    let outcome = if is_slower {
        style::bad(format!("It is more than {threshold}% slower."))
    } else {
        style::good(format!("That is no slowdown of more than {threshold}%."))
    };
    let table = table::render(
        &["RUN", "STEPS", "P10", "MEDIAN", "P90"],
        names.into_iter().zip(times).map(row).collect(),
    );
    terminal::print(format!("{table}\nThe median step time changed by {change:+.1}%. {outcome}"))?;
    Ok(is_slower.into())
}
