//! What the clients of both clouds share.

use std::time::Duration;

use backon::ExponentialBuilder;

use crate::error::chain;
use crate::{CloudError, ErrorKind, Result};

/// Three attempts in all. The server repeats a call that still fails, at longer intervals.
pub const BACKOFF: ExponentialBuilder =
    ExponentialBuilder::new().with_min_delay(Duration::from_millis(250)).with_max_times(2).with_jitter();

/// It takes proxies from the environment. The timeouts are for one attempt.
pub fn client(cloud: &str, connect_timeout: Duration, timeout: Duration) -> Result<reqwest::Client> {
    let builder = reqwest::Client::builder()
        .user_agent(concat!("fabrun/", env!("CARGO_PKG_VERSION")))
        .redirect(reqwest::redirect::Policy::none());
    builder.connect_timeout(connect_timeout).timeout(timeout).build().map_err(|error| {
        let message = format!("{cloud} cannot be called ({})", chain(&error));
        CloudError::setup(message, "install the system's CA certificates")
    })
}

/// For a response that is missing or cannot be read. Either way the call may have taken effect.
pub fn unanswered(cloud: &str, action: &str, why: impl std::fmt::Display) -> CloudError {
    let message = format!("{cloud} did not answer {action} ({why})");
    CloudError::new(ErrorKind::Unanswered, message, "check the network, and try again")
}
