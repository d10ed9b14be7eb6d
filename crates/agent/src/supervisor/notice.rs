//! Waits for a cloud to say that it is about to take this instance back.

use std::time::Duration;

use anyhow::{Result, ensure};
use bytes::Bytes;
use fabrun_spec::Backend;
use http_body_util::{BodyExt, Empty, Limited};
use hyper::{Method, Request, StatusCode};
use hyper_util::rt::TokioIo;

/// Both clouds' metadata service.
const ADDRESS: &str = "169.254.169.254";
/// GCP gives 30 seconds in all.
const PAUSE: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(3);
const MAX_BODY_BYTES: usize = 4096;

/// Waits for a scheduled end. Polls the wall clock, since both it and the deadline may change.
pub async fn wait_until(time: fabrun_protocol::Millis) {
    while fabrun_protocol::now() < crate::rented::warn_at().unwrap_or(time) {
        tokio::time::sleep(PAUSE).await;
    }
}

pub async fn wait(cloud: Backend) {
    let mut token = None;
    loop {
        match tokio::time::timeout(TIMEOUT, has_notice(cloud, &mut token)).await {
            Ok(Ok(true)) => return,
            Ok(Ok(false)) => {}
            // The token may have expired.
            _ => token = None,
        }
        tokio::time::sleep(PAUSE).await;
    }
}

async fn has_notice(cloud: Backend, token: &mut Option<String>) -> Result<bool> {
    if cloud == Backend::Gcp {
        let header = ("Metadata-Flavor", "Google");
        let body = fetch(Method::GET, "/computeMetadata/v1/instance/preempted", header).await?;
        return Ok(body.is_some_and(|body| body.trim() == "TRUE"));
    }
    if token.is_none() {
        let header = ("X-aws-ec2-metadata-token-ttl-seconds", "21600");
        *token = fetch(Method::PUT, "/latest/api/token", header).await?;
    }
    let header = ("X-aws-ec2-metadata-token", token.as_deref().unwrap_or_default());
    Ok(fetch(Method::GET, "/latest/meta-data/spot/instance-action", header).await?.is_some())
}

/// `None` if there is no such item.
async fn fetch(method: Method, path: &str, (name, value): (&str, &str)) -> Result<Option<String>> {
    let stream = tokio::net::TcpStream::connect((ADDRESS, 80)).await?;
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    let request = Request::builder()
        .method(method)
        .uri(path)
        .header("Host", ADDRESS)
        .header("Content-Length", 0)
        .header(name, value);
    let response = sender.send_request(request.body(Empty::<Bytes>::new())?).await?;
    if response.status() == StatusCode::NOT_FOUND {
        return Ok(None);
    }
    ensure!(response.status() == StatusCode::OK, "the metadata service answered {}", response.status());
    let body = Limited::new(response.into_body(), MAX_BODY_BYTES).collect().await;
    let bytes = body.map_err(anyhow::Error::from_boxed)?.to_bytes();
    Ok(Some(String::from_utf8_lossy(&bytes).into_owned()))
}
