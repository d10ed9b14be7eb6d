//! `fabrun bench compare` on two runs.

use anyhow::{Result, bail};
use fabrun_protocol::report::StepTimes;
use fabrun_spec::Problem;
use serde_json::json;

use crate::arguments::Format;
use crate::client::Client;
use crate::commands::report;
use crate::terminal::{style, table};

const FEWEST_STEPS: usize = 3;

async fn step_times(client: &Client, run: &str) -> Result<StepTimes> {
    let times = report::fetch(client, run).await?.step_seconds;
    let Some(times) = times.filter(|times| times.count >= FEWEST_STEPS) else {
        let fix = "give the task a `progress` pattern that matches its steps, and let it run for longer";
        bail!(Problem::new(format!("{run} has fewer than {FEWEST_STEPS} timed steps"), fix));
    };
    if times.median > 0.0 {
        return Ok(times);
    }
    let fix = "print each step as it ends, or only every tenth";
    bail!(Problem::new(format!("{run} prints its steps too close together to time"), fix))
}

pub async fn compare(client: &Client, names: [&str; 2], threshold: f64, format: Format) -> Result<i32> {
    let times = [step_times(client, names[0]).await?, step_times(client, names[1]).await?];
    let change = (times[1].median / times[0].median - 1.0) * 100.0;
    let is_slower = change > threshold;
    let [old, new] = [0, 1].map(|index| json!({"run": names[index], "step_seconds": times[index]}));
    let json = json!({"passed": !is_slower, "threshold_percent": threshold, "old": old, "new": new, "change_percent": change});
    let row = |(name, times): (&str, StepTimes)| {
        let [p10, median, p90] = [times.p10, times.median, times.p90].map(report::duration);
        vec![name.to_owned(), times.count.to_string(), p10, median, p90]
    };
    let outcome = if is_slower {
        style::bad(format!("It is more than {threshold}% slower."))
    } else {
        style::good(format!("That is no slowdown of more than {threshold}%."))
    };
    let rows = names.into_iter().zip(times).map(row).collect();
    let table = table::render(&["RUN", "STEPS", "P10", "MEDIAN", "P90"], rows);
    format.print(&json, || format!("{table}\nThe median step time changed by {change:+.1}%. {outcome}"))?;
    Ok(is_slower.into())
}
