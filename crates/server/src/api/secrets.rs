//! Secrets go in and never come back out, except to a job.

use axum::Json;
use axum::extract::State;
use fabrun_protocol::api::{SecretList, SecretValue};
use fabrun_spec::{Problem, interpolate};

use super::Shared;
use super::error::Reply;
use super::extract::{Call, Path, Payload};

/// Linux takes at most 128 kB in one environment variable.
const MAX_VALUE_BYTES: usize = 100_000;

pub async fn list(State(server): Shared) -> Reply<SecretList> {
    Ok(Json(SecretList { secrets: server.control.snapshot().secret_views() }))
}

pub async fn set(call: Call, Path(name): Path<String>, Payload(secret): Payload<SecretValue>) -> Reply<()> {
    if !interpolate::is_secret_name(&name) {
        let fix = "use up to 200 letters, digits, `_` and `-`";
        return Err(Problem::new("that cannot be a secret's name", fix).into());
    }
    if secret.value.as_ref().is_some_and(|value| value.len() > MAX_VALUE_BYTES || value.contains('\0')) {
        let fix = "keep it under 100 kB with no NUL character, or send it with `files`";
        return Err(Problem::new("an environment variable cannot hold this value", fix).into());
    }
    Ok(Json(call.server.control.request(move |step| step.set_secret(&name, secret, &call.caller)).await?))
}

pub async fn delete(call: Call, Path(name): Path<String>) -> Reply<()> {
    Ok(Json(call.server.control.request(move |step| step.delete_secret(&name, &call.caller)).await?))
}
