//! Secrets go in and never come back out, except to a job.

use axum::Extension;
use axum::Json;
use axum::extract::State;
use fabrun_protocol::api::{SecretList, SecretValue};
use fabrun_spec::{Problem, interpolate};

use super::Shared;
use super::error::Reply;
use super::extract::{Path, Payload};
use crate::access::Caller;

/// Linux takes at most 128 kB in one environment variable.
const MAX_VALUE_BYTES: usize = 100_000;

pub async fn list(State(server): Shared) -> Reply<SecretList> {
    Ok(Json(SecretList { secrets: server.control.snapshot().secret_views() }))
}

pub async fn set(
    State(server): Shared,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
    Payload(secret): Payload<SecretValue>,
) -> Reply<()> {
    if !interpolate::is_secret_name(&name) {
        return Err(Problem::new(
            "that cannot be a secret's name",
            "use up to 200 letters, digits, `_` and `-`",
        )
        .into());
    }
    if secret.value.as_ref().is_some_and(|value| value.len() > MAX_VALUE_BYTES || value.contains('\0')) {
        let message = "an environment variable cannot hold this value";
        return Err(Problem::new(
            message,
            "keep it under 100 kB with no NUL character, or send it with `files`",
        )
        .into());
    }
    Ok(Json(server.control.request(move |step| step.set_secret(&name, secret, &caller)).await?))
}

pub async fn delete(
    State(server): Shared,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
) -> Reply<()> {
    Ok(Json(server.control.request(move |step| step.delete_secret(&name, &caller)).await?))
}
