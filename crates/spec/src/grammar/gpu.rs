//! `gpu: H100:8`, `gpu: 8:b200`, `gpu: 40GB..:2..` and the long form.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Gigabytes, OneOrMany, Range, Shorthand, shorthand, without_spaces};
use crate::problem::Problem;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Vendor {
    Nvidia,
    Amd,
    Google,
    Intel,
    Tenstorrent,
}

impl Vendor {
    fn parse(word: &str) -> Option<Self> {
        Some(match word.to_ascii_lowercase().as_str() {
            "nvidia" => Self::Nvidia,
            "amd" => Self::Amd,
            "google" | "tpu" => Self::Google,
            "intel" => Self::Intel,
            "tenstorrent" | "tt" => Self::Tenstorrent,
            _ => return None,
        })
    }
}

/// Major and minor version.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct ComputeCapability(pub u32, pub u32);

impl Shorthand for ComputeCapability {
    const EXPECTED: &'static str = "a major and a minor version, such as `8.0`";
    type Long = [u32; 2];

    fn from_text(text: &str) -> Result<Self, Problem> {
        text.split_once('.')
            .and_then(|(major, minor)| Some(Self(major.parse().ok()?, minor.parse().ok()?)))
            .ok_or_else(|| Self::not_understood(text, "a compute capability"))
    }

    fn from_long([major, minor]: [u32; 2]) -> Result<Self, Problem> {
        Ok(Self(major, minor))
    }
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Gpu {
    pub vendor: Option<Vendor>,
    pub name: Option<Vec<String>>,
    pub count: Range<u32>,
    /// For each GPU.
    pub memory: Option<Range<Gigabytes>>,
    pub total_memory: Option<Range<Gigabytes>>,
    /// The lowest that will do.
    pub compute_capability: Option<ComputeCapability>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct GpuFields {
    vendor: Option<String>,
    name: Option<OneOrMany>,
    count: Option<Range<u32>>,
    memory: Option<Range<Gigabytes>>,
    total_memory: Option<Range<Gigabytes>>,
    compute_capability: Option<ComputeCapability>,
}

impl Gpu {
    /// What a file that says nothing about GPUs asks for: any number of any kind.
    pub const ANY: Self = Self {
        vendor: None,
        name: None,
        count: Range::at_least(0),
        memory: None,
        total_memory: None,
        compute_capability: None,
    };
}

impl fmt::Display for Gpu {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tokens = [
            self.vendor.map(|vendor| format!("{vendor:?}").to_lowercase()),
            self.name.as_ref().map(|names| names.join(",")),
            self.memory.map(|memory| memory.to_string()),
            Some(self.count.to_string()),
        ];
        formatter.write_str(&tokens.into_iter().flatten().collect::<Vec<_>>().join(":"))?;
        if let Some(total) = self.total_memory {
            write!(formatter, " total_memory={total}")?;
        }
        if let Some(ComputeCapability(major, minor)) = self.compute_capability {
            write!(formatter, " compute_capability={major}.{minor}")?;
        }
        Ok(())
    }
}

impl Shorthand for Gpu {
    const EXPECTED: &'static str = "any of vendor, names, memory and count joined by `:`, such as `H100:8`";
    type Long = GpuFields;

    fn from_text(text: &str) -> Result<Self, Problem> {
        let mut fields = GpuFields::default();
        let keep_one = "keep one of them";
        let add_unit = format!("if one of them is memory, give it a unit: `{}GB`", text.trim());
        for token in without_spaces(text).split(':') {
            if token.split(',').any(str::is_empty) {
                return Err(Self::not_understood(text, "a GPU requirement"));
            }
            let (kind, fix, repeated) = if Vendor::parse(token).is_some() {
                ("vendors", keep_one, fields.vendor.replace(token.to_owned()).is_some())
            } else if token.starts_with(char::is_alphabetic) {
                let use_commas = "join names with commas, as in `A100,H100`";
                let names = OneOrMany(token.split(',').map(str::to_owned).collect());
                ("lists of names", use_commas, fields.name.replace(names).is_some())
            } else if token.contains(char::is_alphabetic) {
                ("memory sizes", keep_one, fields.memory.replace(Range::from_text(token)?).is_some())
            } else {
                let fix = if token.bytes().all(|byte| byte.is_ascii_digit()) { &add_unit } else { keep_one };
                ("counts", fix, fields.count.replace(Range::from_text(token)?).is_some())
            };
            if repeated {
                return Err(Problem::new(format!("`{text}` has two {kind}"), fix));
            }
        }
        Self::from_long(fields)
    }

    fn from_long(fields: GpuFields) -> Result<Self, Problem> {
        let vendor = fields.vendor.map(|word| {
            Vendor::parse(&word).ok_or_else(|| {
                let known = ["nvidia", "amd", "google", "intel", "tenstorrent"];
                Problem::new(format!("`{word}` is not a GPU vendor"), crate::suggest::fix_for(&word, &known))
            })
        });
        let without_prefix = |name: String| name.strip_prefix("tpu-").map(str::to_owned).unwrap_or(name);
        Ok(Self {
            vendor: vendor.transpose()?,
            name: fields.name.map(|names| names.0.into_iter().map(without_prefix).collect()),
            count: fields.count.unwrap_or(Range::at_least(1)),
            memory: fields.memory,
            total_memory: fields.total_memory,
            compute_capability: fields.compute_capability,
        })
    }
}

shorthand!(Gpu => "Gpu", ComputeCapability => "ComputeCapability");
