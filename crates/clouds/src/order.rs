//! Helpers for the orders that both clouds carry out.

use fabrun_protocol::cloud::{Resource, ResourceKind};
pub use fabrun_protocol::purchase::*;
use uuid::Uuid;

pub(crate) const ANYWHERE: &str = "0.0.0.0/0";

/// Enough of an id to keep names apart.
pub(crate) fn short(id: impl Into<Uuid>) -> String {
    id.into().simple().to_string()[..8].to_owned()
}

pub(crate) fn resource(kind: ResourceKind, id: &str) -> Resource {
    Resource { kind, id: id.to_owned() }
}
