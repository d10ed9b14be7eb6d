//! Where hosts come from, and how an agent is started on one.
//!
//! This crate's Rust API is internal to fabrun and may change in any release.

mod agent_binary;
mod bootstrap;
mod dialer;
mod exit;
pub mod kubernetes;
pub mod ssh;

pub use bootstrap::{AgentProcess, Input, quote};
pub use dialer::{Dialer, agent_path};
pub use exit::Exit;
pub use fabrun_host::openssh::ConnectError;
pub use fabrun_protocol::route::{LoginNode, Route};
