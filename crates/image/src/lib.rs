//! From a `type: image` file to a pinned Dockerfile and a build; and what any image holds.
//!
//! This crate's Rust API is internal to fabrun and may change in any release.

mod context;
pub mod difference;
mod digests;
pub mod docker;
mod dockerfile;
pub mod packages;
mod python;
mod recipe;
mod rpm;
pub mod sbom;
mod versions;

pub use context::Context;
pub use recipe::Recipe;
