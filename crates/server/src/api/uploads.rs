use anyhow::Context;
use axum::Json;
use axum::extract::{FromRequest, Request, State};
use fabrun_protocol::api::{MAX_UPLOAD_BYTES, Upload};
use tokio::io::AsyncWriteExt;
use uuid::Uuid;

use super::error::Reply;
use super::extract::Bounded;
use super::{ApiError, Shared};
use crate::uploads;

/// An uploaded archive. The server only stores and forwards it; the nodes unpack it.
pub struct Archive(Bounded);

impl<S: Sync> FromRequest<S> for Archive {
    type Rejection = ApiError;

    async fn from_request(request: Request, _: &S) -> Result<Self, ApiError> {
        Ok(Self(Bounded::new(request, MAX_UPLOAD_BYTES, "put data on the hosts, under `volumes`")?))
    }
}

impl aide::OperationInput for Archive {
    fn operation_input(_: &mut aide::generate::GenContext, operation: &mut aide::openapi::Operation) {
        let body = serde_json::json!({
            "description": "Up to 1 GiB, with one file or folder named `content`",
            "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}},
        });
        operation.request_body = Some(serde_json::from_value(body).expect("it is a request body"));
    }
}

pub async fn create(State(server): Shared, Archive(mut archive): Archive) -> Reply<Upload> {
    let folder = server.home.uploads();
    let cannot_write = || format!("the server cannot write in {}", folder.display());
    let (file, partial) = tempfile::NamedTempFile::new_in(&folder).with_context(cannot_write)?.into_parts();
    let (mut file, mut written) = (tokio::fs::File::from_std(file), Ok(()));
    // All of it is read even after an error, since a caller that is still sending would not hear why.
    while let Some(piece) = archive.next().await? {
        if written.is_ok() {
            written = file.write_all(&piece).await;
        }
    }
    written.and(file.flush().await).and(file.sync_all().await).with_context(cannot_write)?;
    let id = Uuid::new_v4();
    partial.persist(uploads::path(&folder, id)).map_err(|error| error.error).with_context(cannot_write)?;
    // Some file systems cannot sync a folder.
    let _ = tokio::fs::File::open(&folder).await?.sync_all().await;
    Ok(Json(Upload { id }))
}
