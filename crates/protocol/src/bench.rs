//! The results of a collective benchmark. Bandwidths are in GB/s, and out-of-place where both were measured.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct BenchResult {
    /// nccl-tests' name for it, such as `all_reduce`; `tcp` for a plain stream; or `unknown`.
    pub collective: String,
    pub ranks: Option<u32>,
    pub nodes: Option<u32>,
    pub peak_busbw: f64,
    pub hosts: Vec<String>,
    pub gpu: Option<String>,
    /// Its name in the machine table.
    pub machine: Option<String>,
    /// How many values came out wrong; `None` if they were not checked.
    pub wrong: Option<u64>,
    pub published: Option<Share>,
    pub rows: Vec<BenchRow>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct BenchRow {
    pub bytes: u64,
    pub microseconds: f64,
    pub algbw: f64,
    pub busbw: f64,
    pub in_place_busbw: Option<f64>,
}

/// A measurement beside the published one for the same machine, node count and size.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Share {
    pub bytes: u64,
    pub busbw: f64,
    pub published_busbw: f64,
    /// 1 is the published figure.
    pub share: f64,
    pub source: String,
}
