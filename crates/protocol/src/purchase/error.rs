//! Why a cloud did not do something, sorted by what can be done about it.

use std::fmt;

use fabrun_spec::Problem;
use serde::{Deserialize, Serialize};

pub type Result<T> = std::result::Result<T, CloudError>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ErrorKind {
    /// The zone does not have the machines now.
    Capacity,
    /// The quota is exhausted for the whole region.
    Quota,
    /// The network, the image or the machine cannot be used in this place.
    Setup,
    Permission,
    Credentials,
    Throttled,
    /// There was no clear answer, so the call may have taken effect.
    Unanswered,
    /// The request itself is wrong, wherever it is sent.
    Rejected,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct CloudError {
    pub kind: ErrorKind,
    /// The cloud's own code, if it gave one.
    pub code: String,
    pub message: String,
    pub fix: String,
    /// The key in the user's file that is at fault.
    pub key: Option<String>,
}

impl CloudError {
    pub fn new(kind: ErrorKind, message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { kind, code: String::new(), message: message.into(), fix: fix.into(), key: None }
    }

    pub fn setup(message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self::new(ErrorKind::Setup, message, fix)
    }

    pub fn rejected(message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self::new(ErrorKind::Rejected, message, fix)
    }

    pub fn no_capacity(message: impl fmt::Display) -> Self {
        let fix = "allow more zones or machines, use a reservation, or set `retry` to wait";
        Self::new(ErrorKind::Capacity, format!("no capacity: {message}"), fix)
    }

    pub fn at(self, key: &str) -> Self {
        Self { key: Some(key.to_owned()), ..self }
    }

    /// Whether the same call is worth making again soon.
    pub fn is_transient(&self) -> bool {
        matches!(self.kind, ErrorKind::Throttled | ErrorKind::Unanswered)
    }

    /// Whether another zone, region or machine may do.
    pub fn is_local(&self) -> bool {
        matches!(self.kind, ErrorKind::Capacity | ErrorKind::Quota | ErrorKind::Setup)
    }
}

impl fmt::Display for CloudError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}; {}", self.message, self.fix)
    }
}

impl From<CloudError> for Problem {
    fn from(CloudError { message, fix, key, .. }: CloudError) -> Self {
        Self { message, fix, key }
    }
}

impl From<Problem> for CloudError {
    fn from(Problem { message, fix, key }: Problem) -> Self {
        Self { key, ..Self::rejected(message, fix) }
    }
}
