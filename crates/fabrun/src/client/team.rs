//! Reaches a team's server over TCP, as `FABRUN_SERVER` and `FABRUN_TOKEN` say.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use fabrun_protocol::api::ServerInfo;
use fabrun_spec::Problem;
use hyper::Uri;
use hyper::header::HeaderValue;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::{Client, Disconnected, Standby};

/// A server that has frozen still takes connections.
const PROBE_PATIENCE: Duration = Duration::from_secs(5);
/// For a standby to take over, or a server to start again.
const TAKEOVER_PATIENCE: Duration = Duration::from_secs(60);
const PAUSE: Duration = Duration::from_millis(250);

pub trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> Stream for T {}

pub struct Address {
    pub url: String,
    pub authority: String,
    host: String,
    port: u16,
    has_tls: bool,
}

pub struct Team {
    /// A server, and any that stand by for it.
    addresses: Vec<Address>,
    current: AtomicUsize,
    has_answered: AtomicBool,
    pub authorization: HeaderValue,
    tls: OnceLock<TlsConnector>,
}

impl Address {
    fn parse(text: &str) -> Option<Self> {
        let uri: Uri = text.parse().ok()?;
        let has_tls = ["http", "https"].iter().position(|scheme| uri.scheme_str() == Some(scheme))? == 1;
        let authority =
            uri.authority().filter(|own| !own.as_str().contains('@') && !own.host().is_empty())?;
        let has_bad_port = authority.port().is_none() && authority.as_str() != authority.host();
        (uri.path() == "/" && uri.query().is_none() && !has_bad_port).then(|| Self {
            url: text.trim_end_matches('/').to_owned(),
            authority: authority.to_string(),
            host: authority.host().trim_matches(['[', ']']).to_owned(),
            port: authority.port_u16().unwrap_or(if has_tls { 443 } else { 80 }),
            has_tls,
        })
    }
}

impl Team {
    /// `None` if no server is named.
    pub fn from_env() -> Result<Option<Self>, Problem> {
        let variable =
            |name| std::env::var(name).ok().map(|own| own.trim().to_owned()).filter(|own| !own.is_empty());
        let Some(servers) = variable("FABRUN_SERVER") else { return Ok(None) };
        let addresses = servers.split(',').map(|text| Address::parse(text.trim())).collect::<Option<_>>();
        let addresses = addresses.ok_or_else(|| {
            let fix =
                "write one such as `https://fabrun.example.com:3000`, with no path, or several with commas";
            Problem::new("FABRUN_SERVER is not a server's URL", fix)
        })?;
        let fix = "set it to your token; an administrator makes one with `fabrun user add NAME`";
        let token = variable("FABRUN_TOKEN")
            .ok_or_else(|| Problem::new("FABRUN_SERVER is set, and FABRUN_TOKEN is not", fix))?;
        let authorization = format!("Bearer {token}")
            .parse()
            .map_err(|_| Problem::new("FABRUN_TOKEN is not a token", fix))?;
        let (current, has_answered, tls) = Default::default();
        Ok(Some(Self { addresses, current, has_answered, authorization, tls }))
    }

    pub fn address(&self) -> &Address {
        &self.addresses[self.current.load(Ordering::Relaxed) % self.addresses.len()]
    }

    pub async fn connect(&self) -> Result<Box<dyn Stream>> {
        let Address { host, port, has_tls, url, .. } = self.address();
        let stream = TcpStream::connect((host.as_str(), *port)).await.context(Disconnected)?;
        stream.set_nodelay(true)?;
        if !has_tls {
            return Ok(Box::new(stream));
        }
        let tls = self.tls.get_or_init(|| {
            let mut roots = rustls::RootCertStore::empty();
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            let config = rustls::ClientConfig::builder_with_provider(
                rustls::crypto::aws_lc_rs::default_provider().into(),
            );
            let config = config.with_safe_default_protocol_versions().expect("the default provider has them");
            Arc::new(config.with_root_certificates(roots).with_no_client_auth()).into()
        });
        match tls.connect(ServerName::try_from(host.clone())?, stream).await {
            Ok(stream) => Ok(Box::new(stream)),
            Err(error) if error.kind() == std::io::ErrorKind::InvalidData => {
                let fix = match error.to_string().contains("CaUsedAsEndEntity") {
                    true => "make the server's certificate again with `-addext basicConstraints=CA:FALSE`",
                    false => "check the URL; for a private authority, set SSL_CERT_FILE to its certificate",
                };
                Err(Problem::new(format!("there is no trusted TLS at {url}: {error}"), fix).into())
            }
            Err(error) => Err(error).context(Disconnected),
        }
    }
}

impl Client {
    /// Waits for a takeover if a server stands by, or if one has answered this command before.
    pub(super) async fn find_active(&self, team: &Team) -> Result<ServerInfo> {
        let (started, mut may_come) = (Instant::now(), team.has_answered.load(Ordering::Relaxed));
        let mut has_told = false;
        loop {
            let mut failures = Vec::new();
            for _ in &team.addresses {
                let why = match tokio::time::timeout(PROBE_PATIENCE, self.ask_server_info()).await {
                    Ok(Ok(info)) => {
                        team.has_answered.store(true, Ordering::Relaxed);
                        return Ok(info);
                    }
                    Ok(Err(error)) if error.is::<Disconnected>() => {
                        may_come |= error.is::<Standby>();
                        error.root_cause().to_string()
                    }
                    Ok(Err(error)) => return Err(error),
                    Err(_) => "it does not answer".into(),
                };
                failures.push(format!("{}: {why}", team.address().url));
                team.current.fetch_add(1, Ordering::Relaxed);
            }
            let failures = failures.join("; ");
            if !may_come || started.elapsed() > TAKEOVER_PATIENCE {
                let fix = match may_come {
                    true => "list the active server in FABRUN_SERVER too, after a comma",
                    false => "check FABRUN_SERVER, and whether it starts with https",
                };
                return Err(anyhow!("no server can be reached ({failures}); {fix}"));
            }
            if !std::mem::replace(&mut has_told, true) {
                crate::terminal::say(format_args!("Waiting for an active server ({failures})."));
            }
            tokio::time::sleep(PAUSE).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Address;

    #[test]
    fn only_a_plain_url_is_an_address() {
        let parts = |text| Address::parse(text).map(|own| (own.host, own.port, own.has_tls));
        assert_eq!(parts("https://a.example/"), Some(("a.example".into(), 443, true)));
        assert_eq!(parts("http://[::1]:3000"), Some(("::1".into(), 3000, false)));
        for text in
            ["a.example:3000", "ftp://a", "http://a/path", "http://u:p@a", "http://a:99999", "http://", ""]
        {
            assert_eq!(parts(text), None, "{text}");
        }
    }
}
