//! The host names by which a TCP listener may be reached. Any other may be DNS rebinding.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use axum::http::uri::Authority;
use fabrun_spec::Problem;
use reqwest::Url;

pub struct Site {
    /// With no `/` at its end, as a browser sends it for `Origin`.
    url: String,
    names: Vec<String>,
}

impl Site {
    pub fn new(
        host: &str,
        mut address: SocketAddr,
        has_tls: bool,
        public_url: Option<&str>,
    ) -> Result<Self, Problem> {
        let mut names = vec!["localhost".to_owned(), host.to_lowercase()];
        let Some(public_url) = public_url else {
            if address.ip().is_unspecified() {
                address.set_ip(Ipv4Addr::LOCALHOST.into());
            }
            let is_ip = host.parse::<IpAddr>().is_ok();
            let place = if is_ip { address.to_string() } else { format!("{host}:{}", address.port()) };
            return Ok(Self { url: format!("http{}://{place}", if has_tls { "s" } else { "" }), names });
        };
        let is_plain = |url: &Url| {
            ["http", "https"].contains(&url.scheme())
                && url.as_str() == url.origin().ascii_serialization() + "/"
        };
        let url = Url::parse(public_url).ok().filter(is_plain).ok_or_else(|| {
            let fix = "write one such as `https://fabrun.example.com`, with no path";
            Problem::new(format!("`{public_url}` cannot be the --public-url"), fix)
        })?;
        names.extend(url.host_str().map(str::to_owned));
        Ok(Self { url: url.origin().ascii_serialization(), names })
    }

    pub fn url(&self) -> &str {
        &self.url
    }

    pub fn is_https(&self) -> bool {
        self.url.starts_with("https:")
    }

    /// DNS rebinding needs a name, so any IP address is accepted. So is any port, to allow tunnels.
    pub fn answers_to(&self, host: &str) -> bool {
        let Some(authority) = host.parse::<Authority>().ok().filter(|_| !host.contains('@')) else {
            return false;
        };
        let name = authority.host().to_lowercase();
        self.names.contains(&name) || name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
    }

    /// Whether a page at `origin` is this server's own, given the `host` that it sent its request to.
    pub fn is_own_origin(&self, origin: &str, host: &str) -> bool {
        let scheme = if self.is_https() { "https://" } else { "http://" };
        origin == self.url || origin.strip_prefix(scheme).is_some_and(|rest| rest.eq_ignore_ascii_case(host))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_servers_own_names_and_pages_pass() {
        let site = |url| Site::new("0.0.0.0", "0.0.0.0:3000".parse().unwrap(), false, url);
        let proxied = site(Some("https://GPU.example.com:443/")).unwrap();
        for host in ["gpu.example.com", "localhost:9", "10.0.0.1:3000", "[::1]:3000"] {
            assert!(proxied.answers_to(host), "{host}");
        }
        for host in
            ["", "example.com", "localhost.example.com", "127.0.0.1.example.com", "a.example@localhost"]
        {
            assert!(!proxied.answers_to(host), "{host}");
        }
        assert!(proxied.is_own_origin("https://gpu.example.com", "127.0.0.1:3000"));
        for origin in ["http://gpu.example.com", "https://gpu.example.com:8888", "null"] {
            assert!(!proxied.is_own_origin(origin, "gpu.example.com"), "{origin}");
        }
        assert_eq!(site(None).unwrap().url(), "http://127.0.0.1:3000");
        assert!(site(Some("https://example.com/fabrun")).is_err() && site(Some("example.com")).is_err());
    }
}
