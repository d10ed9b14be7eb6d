//! A team's server, with real PostgreSQL, Chromium, nginx and schemathesis.

pub mod browser;
pub mod network;
pub mod outages;
