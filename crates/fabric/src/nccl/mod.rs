//! NCCL's own log.

mod line;
pub mod settings;
mod transports;

pub use line::{Level, Line, messages};
pub use transports::{Carrier, Link, Process, TransportLog};
