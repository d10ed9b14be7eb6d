//! Who is calling, and what they may do.

pub mod confinement;
mod directory;

pub use directory::{Credential, Directory, SESSION_LIFETIME};
pub use fabrun_control::Caller;
