//! Images from the Docker engine and from registries, read as they arrive.

use std::io::{self, Read};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use docker_credential::DockerCredential;
use fabrun_host::docker;
use futures_util::{Stream, TryStreamExt};
use oci_client::client::{ClientConfig, ClientProtocol};
use oci_client::manifest::ImageIndexEntry;
use oci_client::secrets::RegistryAuth;
use oci_client::{Client, Reference};
use serde_json::Value;
use tokio::io::AsyncReadExt;
use tokio::runtime::Runtime;
use tokio_util::io::StreamReader;

use super::archive::{Blobs, layer_name, preference};
use super::layer::{self, Budget};
use super::tree::Tree;

const NETWORK_TIMEOUT: Duration = Duration::from_secs(60);

fn runtime() -> io::Result<Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()
}

struct Blocking<'a, R>(&'a Runtime, R);

impl<R: AsyncReadExt + Unpin> Read for Blocking<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.block_on(self.1.read(buffer))
    }
}

fn blocking<B: tokio_util::bytes::Buf>(
    runtime: &Runtime,
    stream: impl Stream<Item = io::Result<B>>,
) -> impl Read {
    Blocking(runtime, StreamReader::new(Box::pin(stream)))
}

pub fn from_engine(name: &str) -> Result<(Value, Tree)> {
    let runtime = runtime()?;
    let explain = |error| anyhow!(docker::explain(error));
    let engine = runtime.block_on(docker::connect()).map_err(explain).context("cannot reach Docker")?;
    // A name with no tag would export every tag.
    let id = runtime.block_on(engine.inspect_image(name)).map_err(explain)?.id.unwrap_or_default();
    let export = engine.export_image(&id).map_err(|error| io::Error::other(docker::explain(error)));
    Blobs::of_archive(blocking(&runtime, export))?.assemble()
}

pub fn from_registry(name: &str) -> Result<(Value, Tree)> {
    let (runtime, reference) = (runtime()?, name.parse::<Reference>()?);
    let login = login(reference.registry());
    let fetch = |protocol| -> Result<_> {
        let client = Client::try_from(ClientConfig {
            protocol,
            platform_resolver: Some(Box::new(choose_platform)),
            connect_timeout: Some(NETWORK_TIMEOUT),
            read_timeout: Some(NETWORK_TIMEOUT),
            ..ClientConfig::default()
        })?;
        let (manifest, _, configuration) =
            runtime.block_on(client.pull_manifest_and_config(&reference, &login))?;
        Ok((client, manifest, configuration))
    };
    // As with Docker, only a registry on this machine may do without TLS.
    let host = reference.registry().split(':').next().unwrap_or_default();
    let is_local =
        host == "localhost" || host.parse::<std::net::Ipv4Addr>().is_ok_and(|address| address.is_loopback());
    let (client, manifest, configuration) = if is_local {
        fetch(ClientProtocol::Http).or_else(|plain| fetch(ClientProtocol::Https).map_err(|_| plain))
    } else {
        fetch(ClientProtocol::Https)
    }?;
    let (mut tree, mut budget) = (Tree::default(), Budget::default());
    for (index, descriptor) in manifest.layers.iter().enumerate() {
        let mut apply = || {
            let stream = runtime.block_on(client.pull_blob_stream(&reference, descriptor))?;
            tree.apply(layer::read(blocking(&runtime, stream), &mut budget)?)
        };
        apply().with_context(|| layer_name(index, &descriptor.digest))?;
    }
    Ok((serde_json::from_str(&configuration)?, tree))
}

fn choose_platform(images: &[ImageIndexEntry]) -> Option<String> {
    let architecture = |image: &ImageIndexEntry| Some(image.platform.as_ref()?.architecture.to_string());
    let best = images.iter().min_by_key(|image| preference(architecture(image).as_deref()))?;
    Some(best.digest.clone())
}

/// What `docker login` stored.
fn login(registry: &str) -> RegistryAuth {
    let server = if registry == "docker.io" { "https://index.docker.io/v1/" } else { registry };
    match docker_credential::get_credential(server) {
        Ok(DockerCredential::UsernamePassword(user, password)) => RegistryAuth::Basic(user, password),
        _ => RegistryAuth::Anonymous,
    }
}
