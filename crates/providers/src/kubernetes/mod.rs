//! A cluster as a kubeconfig describes it, and a shell in one of its pods.

mod pinned;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use fabrun_host::openssh::ConnectError;
use fabrun_protocol::frame::CHUNK_BYTES;
pub use fabrun_protocol::route::Cluster;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{Api, AttachParams, AttachedProcess};
use kube::config::{Config, KubeConfigOptions, Kubeconfig};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const CALL_TIMEOUT: Duration = Duration::from_secs(40);

fn kubeconfig(cluster: &Cluster) -> Result<Option<Kubeconfig>, String> {
    // The parser's own words would quote the file, with its credentials.
    let unreadable = |name: String| format!("{name} is not a kubeconfig; `kubectl config view` says why");
    if let Some(data) = &cluster.data {
        return Kubeconfig::from_yaml(data).map(Some).map_err(|_| unreadable("`kubeconfig.data`".into()));
    }
    let mut merged = None::<Kubeconfig>;
    for path in &cluster.files {
        std::fs::File::open(path).map_err(|error| format!("cannot read {}: {error}", path.display()))?;
        let next = Kubeconfig::read_from(path).map_err(|_| unreadable(path.display().to_string()))?;
        merged = Some(match merged {
            Some(earlier) => earlier.merge(next).map_err(|error| error.to_string())?,
            None => next,
        });
    }
    Ok(merged)
}

/// Fills in an empty `context` or `namespace` as `kubectl` would.
pub fn completed(mut cluster: Cluster) -> Result<Cluster, String> {
    let namespace = match kubeconfig(&cluster)? {
        None => {
            cluster.context = "in-cluster".into();
            Some(Config::incluster().map_err(|_| "there is no kubeconfig")?.default_namespace)
        }
        Some(kubeconfig) => {
            if cluster.context.is_empty() {
                cluster.context = kubeconfig.current_context.clone().unwrap_or_default();
            }
            let names: Vec<_> = kubeconfig.contexts.iter().map(|named| named.name.as_str()).collect();
            let unknown = || {
                format!("the kubeconfig has no context `{}`; it has: {}", cluster.context, names.join(", "))
            };
            let context =
                kubeconfig.contexts.iter().find(|named| named.name == cluster.context).ok_or_else(unknown)?;
            context.context.as_ref().and_then(|context| context.namespace.clone())
        }
    };
    if cluster.namespace.is_empty() {
        cluster.namespace = namespace.unwrap_or("default".into());
    }
    Ok(cluster)
}

async fn connect(cluster: &Cluster) -> Result<kube::Client, String> {
    let options =
        KubeConfigOptions { context: Some(cluster.context.clone()), ..KubeConfigOptions::default() };
    let mut config = match kubeconfig(cluster)? {
        Some(kubeconfig) => {
            Config::from_custom_kubeconfig(kubeconfig, &options).await.map_err(|error| error.to_string())?
        }
        None => Config::incluster().map_err(|error| error.to_string())?,
    };
    (config.default_namespace, config.connect_timeout) = (cluster.namespace.clone(), Some(CONNECT_TIMEOUT));
    // Building one runs the kubeconfig's credential plugin.
    let build = async |how: fn(Config) -> kube::Result<kube::Client>| {
        let config = config.clone();
        let built =
            tokio::task::spawn_blocking(move || how(config)).await.map_err(|error| error.to_string())?;
        built.map_err(|error| describe(&error))
    };
    let client = build(kube::Client::try_from).await?;
    match answered(client.apiserver_version()).await {
        Ok(_) | Err(kube::Error::Api(_)) => Ok(client),
        Err(error) if describe(&error).contains(pinned::ERROR_TEXT) && config.proxy_url.is_none() => {
            build(pinned::client).await
        }
        Err(error) => Err(describe(&error)),
    }
}

/// The API server's own words, or else the cause at the bottom of the error.
pub fn describe(error: &kube::Error) -> String {
    if let kube::Error::Api(status) = error {
        return status.message.clone();
    }
    let causes = std::iter::successors(Some(error as &dyn std::error::Error), |cause| cause.source());
    causes.last().unwrap_or(error).to_string()
}

/// The client has no limit of its own on the wait for an answer.
pub async fn answered<T>(call: impl Future<Output = kube::Result<T>>) -> kube::Result<T> {
    tokio::time::timeout(CALL_TIMEOUT, call)
        .await
        .unwrap_or_else(|_| Err(kube::Error::Service("the API server does not answer".into())))
}

/// With the times at which its files were written, since logging in again rewrites them.
type Slot = tokio::sync::Mutex<Option<(Vec<SystemTime>, kube::Client)>>;

#[derive(Default)]
pub(crate) struct Clients(std::sync::Mutex<HashMap<Cluster, Arc<Slot>>>);

/// A credential plugin may have given it a certificate.
fn has_expired(client: &kube::Client) -> bool {
    client.valid_until().is_some_and(|end| end.as_millisecond() < fabrun_protocol::now())
}

impl Clients {
    pub async fn of(&self, cluster: &Cluster) -> Result<kube::Client, ConnectError> {
        let written: Vec<_> =
            cluster.files.iter().filter_map(|path| path.metadata().ok()?.modified().ok()).collect();
        let slot =
            self.0.lock().expect("no holder of this lock panics").entry(cluster.clone()).or_default().clone();
        let mut slot = slot.lock().await;
        if let Some((_, client)) =
            slot.as_ref().filter(|(known, client)| *known == written && !has_expired(client))
        {
            return Ok(client.clone());
        }
        let connected = tokio::time::timeout(CALL_TIMEOUT + CONNECT_TIMEOUT, connect(cluster)).await;
        let client = connected
            .unwrap_or_else(|_| Err("the kubeconfig's credential plugin does not answer".into()))
            .map_err(ConnectError::transient)?;
        *slot = Some((written, client.clone()));
        Ok(client)
    }
}

pub(crate) async fn open_shell(
    client: kube::Client,
    pod: &str,
    container: &str,
) -> Result<AttachedProcess, ConnectError> {
    let streams = AttachParams::default()
        .container(container)
        .stdin(true)
        .max_stdin_buf_size(CHUNK_BYTES)
        .max_stdout_buf_size(CHUNK_BYTES);
    let shell = answered(Api::<Pod>::default_namespaced(client).exec(pod, ["/bin/sh"], &streams)).await;
    shell.map_err(|error| {
        ConnectError::transient(format!("cannot start a shell in the pod: {}", describe(&error)))
    })
}
