//! Where and how to listen over TCP.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, bail};
use fabrun_spec::Problem;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

use super::{Service, Site};

/// The same as dstack's.
const DEFAULT_PORT: u16 = 3000;

#[derive(Default)]
pub struct Listen {
    /// By default, the loopback address.
    pub host: Option<String>,
    /// By default the usual one, or any if that is taken.
    pub port: Option<u16>,
    /// The files with the certificate's chain and its key.
    pub tls: Option<(PathBuf, PathBuf)>,
    /// Where users reach it, by its own name or through a proxy.
    pub public_url: Option<String>,
}

impl Listen {
    /// Gives the address that it listens at.
    pub(crate) async fn start(&self, service: Service) -> Result<String> {
        let tls = self.tls.as_ref().map(|(chain, key)| acceptor(chain, key)).transpose()?;
        let host = self.host.as_deref().unwrap_or("127.0.0.1");
        let port = self.port.unwrap_or(DEFAULT_PORT);
        let listener = match TcpListener::bind((host, port)).await {
            Err(error) if error.kind() == ErrorKind::AddrInUse && self.port.is_none() => {
                tracing::warn!("port {DEFAULT_PORT} is taken, so another is used; --port chooses one");
                TcpListener::bind((host, 0)).await
            }
            bound => bound,
        };
        let listener = listener.map_err(|error| {
            let message = format!("cannot listen on port {port} of {host}: {error}");
            Problem::new(message, "choose another --host or --port")
        })?;
        let address = listener.local_addr()?;
        let site = Site::new(host, address, tls.is_some(), self.public_url.as_deref())?;
        if !address.ip().is_loopback() && tls.is_none() && self.public_url.is_none() {
            let fix = "pass --tls-cert and --tls-key; or, behind a proxy that has TLS, its --public-url";
            bail!(Problem::new(format!("on {host}, tokens would cross the network in the clear"), fix));
        }
        if !address.ip().is_loopback() && !site.is_https() {
            tracing::warn!("{} has no TLS, so anybody on the way to it can read tokens", site.url());
        }
        let own_url = format!("http{}://{address}", if tls.is_some() { "s" } else { "" });
        tracing::info!("listening at {own_url}");
        service.url.get_or_init(|| site.url().to_owned());
        tokio::spawn(service.accept_on_tcp(listener, tls, Arc::new(site)));
        Ok(own_url)
    }
}

fn acceptor(chain: &Path, key: &Path) -> Result<TlsAcceptor, Problem> {
    let unreadable = |path: &Path, what: &str, error| {
        let message = format!("cannot read {what} from {}: {error}", path.display());
        Problem::new(message, "give a PEM file that holds one")
    };
    let certificates = CertificateDer::pem_file_iter(chain).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let certificates = certificates.map_err(|error| unreadable(chain, "a certificate", error))?;
    let private =
        PrivateKeyDer::from_pem_file(key).map_err(|error| unreadable(key, "a private key", error))?;
    let config =
        rustls::ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()
            .and_then(|config| config.with_no_client_auth().with_single_cert(certificates, private));
    let config = config.map_err(|error| {
        let message = format!("{} cannot be used with {}: {error}", chain.display(), key.display());
        Problem::new(message, "give the certificate's chain, with the server's own first, and its key")
    })?;
    Ok(Arc::new(config).into())
}
