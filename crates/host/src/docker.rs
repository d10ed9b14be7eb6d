//! The host's Docker engine.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Result, anyhow};
use bollard::Docker;
use bollard::auth::DockerCredentials;
use bollard::errors::Error;
use bollard::models::ImageInspect;
use bollard::query_parameters::CreateImageOptions;
use fabrun_protocol::inventory::DockerAccess;
use fabrun_protocol::job::RegistryLogin;
use futures_util::StreamExt;

const PROBE_TIMEOUT: Duration = Duration::from_secs(10);
/// Creating a container from a large image can take minutes on some storage drivers.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(1800);

/// Connects to `DOCKER_HOST` if it is a Unix socket, and otherwise to the usual one.
pub async fn connect() -> Result<Docker, Error> {
    Docker::connect_with_unix_defaults()?.with_timeout(REQUEST_TIMEOUT).negotiate_version().await
}

pub async fn access() -> DockerAccess {
    match tokio::time::timeout(PROBE_TIMEOUT, connect()).await {
        Ok(Ok(_)) => DockerAccess::Ready,
        Ok(Err(Error::SocketNotFoundError(_))) => DockerAccess::Absent,
        Ok(Err(error)) => DockerAccess::Unusable(explain(error)),
        Err(_) => DockerAccess::Unusable("the engine does not answer".into()),
    }
}

/// The engine's own words, without the client library's wrapping.
pub fn explain(error: Error) -> String {
    match error {
        Error::DockerResponseServerError { message, .. } | Error::DockerStreamError { error: message } => {
            message.trim().to_owned()
        }
        other => anyhow::Error::from(other).root_cause().to_string(),
    }
}

pub struct Image {
    pub details: ImageInspect,
    pub warning: Option<String>,
}

impl Image {
    /// The name by which any host gets this very image from the repository in `name`.
    pub fn by_digest(&self, name: &str) -> Option<String> {
        let tagged = with_tag(name);
        let repository = tagged.rsplit_once(':')?.0;
        // Docker leaves out its own registry.
        let is_same = |known: &&String| {
            let Some((known, _)) = known.split_once('@') else { return false };
            repository == known || repository.ends_with(&format!("/{known}"))
        };
        self.details.repo_digests.as_ref()?.iter().find(is_same).cloned()
    }
}

/// Makes `name` available. A tag that came from a registry is pulled again, because nodes that hold
/// different images under one tag fail in ways that are hard to trace.
/// With `keeps_copy`, the registry is not asked whether the tag has moved.
pub async fn ensure_image(
    docker: &Docker,
    name: &str,
    login: Option<&RegistryLogin>,
    keeps_copy: bool,
    progress: impl Fn(String),
) -> Result<Image> {
    let inspect = async || docker.inspect_image(name).await;
    let present = match inspect().await {
        Ok(details) => Some(details),
        Err(Error::DockerResponseServerError { status_code: 404, .. }) => None,
        Err(error) => return Err(anyhow!("cannot use the image {name}: {}", explain(error))),
    };
    let cannot_change = |details: &ImageInspect| {
        keeps_copy || name.contains('@') || details.repo_digests.as_ref().is_none_or(Vec::is_empty)
    };
    if let Some(details) = present.clone().filter(cannot_change) {
        return Ok(Image { details, warning: None });
    }
    match (pull(docker, name, login, progress).await.map_err(explain), present) {
        (Ok(()), _) => {
            Ok(Image { details: inspect().await.map_err(|error| anyhow!(explain(error)))?, warning: None })
        }
        (Err(why), Some(details)) => Ok(Image {
            details,
            warning: Some(format!("using the host's copy of {name}, which cannot be pulled: {why}")),
        }),
        (Err(why), None) if why.contains("no space left") => {
            Err(anyhow!("cannot pull the image {name}: {why}; free some space on Docker's disk"))
        }
        (Err(why), None) => {
            Err(anyhow!("cannot pull the image {name}: {why}; check its name and `registry_auth`"))
        }
    }
}

async fn pull(
    docker: &Docker,
    name: &str,
    login: Option<&RegistryLogin>,
    report: impl Fn(String),
) -> Result<(), Error> {
    let options = CreateImageOptions { from_image: Some(with_tag(name)), ..CreateImageOptions::default() };
    let credentials = login.map(|login| DockerCredentials {
        username: Some(login.username.clone()),
        password: Some(login.password.clone()),
        ..DockerCredentials::default()
    });
    report(format!("pulling {name}"));
    let mut progress = PullProgress::default();
    let mut events = docker.create_image(Some(options), None, credentials);
    while let Some(event) = events.next().await {
        let event = event?;
        if let (Some(layer), Some(status)) = (event.id, event.status) {
            let bytes = event.progress_detail.and_then(|detail| detail.current.zip(detail.total));
            if progress.update(layer, &status, bytes) {
                report(format!("pulling {name}: {}", progress.describe()));
            }
        }
    }
    Ok(())
}

/// Given no tag, the engine would pull every tag of the repository.
fn with_tag(name: &str) -> String {
    let last_part = name.rsplit('/').next().unwrap_or(name);
    if last_part.contains([':', '@']) { name.to_owned() } else { format!("{name}:latest") }
}

#[derive(Default)]
struct PullProgress(HashMap<String, Layer>);

#[derive(Default)]
struct Layer {
    downloaded: i64,
    size: i64,
    ready: bool,
}

impl PullProgress {
    /// Whether the event was about a layer.
    fn update(&mut self, id: String, status: &str, bytes: Option<(i64, i64)>) -> bool {
        if status.starts_with("Pulling from") {
            return false;
        }
        let layer = self.0.entry(id).or_default();
        match (status, bytes) {
            ("Downloading", Some((downloaded, size))) => (layer.downloaded, layer.size) = (downloaded, size),
            ("Download complete", _) => layer.downloaded = layer.size,
            ("Pull complete" | "Already exists", _) => layer.ready = true,
            _ => {}
        }
        true
    }

    fn describe(&self) -> String {
        let megabytes = |bytes: fn(&Layer) -> i64| self.0.values().map(bytes).sum::<i64>() / 1_000_000;
        let (downloaded, size) = (megabytes(|layer| layer.downloaded), megabytes(|layer| layer.size));
        let ready = self.0.values().filter(|layer| layer.ready).count();
        format!("{ready} of {} layers, {downloaded} of {size} MB", self.0.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_registry_port_is_not_a_tag() {
        assert_eq!(with_tag("registry:5000/team/image"), "registry:5000/team/image:latest");
        assert_eq!(with_tag("image:1"), "image:1");
        assert_eq!(with_tag("image@sha256:0123"), "image@sha256:0123");
    }

    #[test]
    fn progress_adds_up_the_layers() {
        let mut progress = PullProgress::default();
        assert!(!progress.update("tag".into(), "Pulling from team/image", None));
        progress.update("a".into(), "Already exists", None);
        progress.update("b".into(), "Downloading", Some((5_000_000, 20_000_000)));
        assert_eq!(progress.describe(), "1 of 2 layers, 5 of 20 MB");
    }
}
