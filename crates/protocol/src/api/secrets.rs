//! Secrets, whose values are never sent back.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct SecretValue {
    pub value: String,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct SecretView {
    pub name: String,
    /// Who first set it.
    #[serde(default = "crate::team::first_user")]
    pub user: String,
    #[schemars(with = "crate::TimeSchema")]
    pub updated_at: Timestamp,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct SecretList {
    pub secrets: Vec<SecretView>,
}
