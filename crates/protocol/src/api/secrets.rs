//! Secrets, whose values are never sent back.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct SecretValue {
    /// It may be left out to change only `shared`.
    #[serde(default)]
    pub value: Option<String>,
    /// Whether others may use it. By default a new secret is not shared, and one that exists stays as it is.
    #[serde(default)]
    pub shared: Option<bool>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct SecretView {
    pub name: String,
    /// Who first set it.
    pub user: String,
    /// Whether others may use it.
    #[serde(default)]
    pub shared: bool,
    #[schemars(with = "crate::TimeSchema")]
    pub updated_at: Timestamp,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct SecretList {
    pub secrets: Vec<SecretView>,
}
