//! What nccl-tests writes with `-J`, and what `check --json` and `bench show --json` print.

use fabrun_protocol::bench::{BenchResult, BenchRow};
use serde_json::Value;

use super::sweep::{Operation, Sweep};

/// `None` if `text` is none of these.
pub fn from_json(text: &[u8]) -> Option<Vec<BenchResult>> {
    let document: Value = serde_json::from_slice(text).ok()?;
    let results = document["results"].as_array()?;
    if results.iter().all(|result| result["collective"].is_string()) {
        return serde_json::from_value(document["results"].clone()).ok();
    }
    let mut sweep = Sweep::default();
    sweep.name(document["args"][0].as_str().unwrap_or_default());
    let words = |value: &Value| value.as_str().unwrap_or_default().trim().to_owned();
    let small = |value: &Value| value.as_u64().unwrap_or(0) as u32;
    for device in document["config"]["devices"].as_array().into_iter().flatten() {
        let (host, gpu) = (words(&device["hostname"]), words(&device["device_info"]));
        sweep.add_device(small(&device["rank"]), small(&device["group"]), &host, &gpu);
    }
    for result in results {
        let (outside, inside) = (&result["out_of_place"], &result["in_place"]);
        let measured = if outside.is_null() { inside } else { outside };
        let row = BenchRow {
            bytes: result["size"].as_u64()?,
            microseconds: measured["time"].as_f64().or(measured["cpu_time"].as_f64())?,
            algbw: measured["alg_bw"].as_f64()?,
            busbw: measured["bus_bw"].as_f64()?,
            in_place_busbw: inside["bus_bw"].as_f64(),
        };
        let operation = Operation {
            count: result["count"].as_u64()?,
            data_type: words(&result["type"]),
            reduction: Some(words(&result["redop"])),
            root: words(&result["root"]).parse().ok(),
            wrong: [outside, inside].map(|half| half["nwrong"].as_f64().map(|wrong| wrong as u64)),
        };
        sweep.add_row(row, operation);
    }
    Some(Vec::from_iter(sweep.finish()))
}
