//! From where a fleet's nodes take SSH. By default that is the server's own address, wherever it is now.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use fabrun_spec::ProxyJump;
use ipnet::Ipv4Net;
use reqwest::Url;

use crate::error::chain;
use crate::{CloudError, ErrorKind, Result};

const ADDRESS_URL: &str = "https://checkip.amazonaws.com";
const PRIVATE_RANGES: [&str; 4] = ["10.0.0.0/8", "100.64.0.0/10", "172.16.0.0/12", "192.168.0.0/16"];
const TIMEOUT: Duration = Duration::from_secs(10);
/// How long the server's address is cached: enough for one plan, or one refresh of a fleet.
const FRESH: Duration = Duration::from_secs(5);
const FIX: &str =
    "give `ssh_sources` in config.yml ranges such as 203.0.113.0/24, with the server's address among them";

#[derive(Default)]
pub struct SshSources {
    configured: Option<Vec<String>>,
    jump_host: Option<String>,
    address_url: Option<String>,
    address: Mutex<Option<(Ipv4Addr, Instant)>>,
    /// What each group or rule is known to admit.
    admitted: Mutex<HashMap<String, Vec<String>>>,
}

impl SshSources {
    pub fn new(ranges: &Option<Vec<String>>, jump: &Option<ProxyJump>, address_url: &Option<String>) -> Self {
        let jump_host = jump.as_ref().map(|jump| jump.hostname.clone());
        Self { configured: ranges.clone(), jump_host, address_url: address_url.clone(), ..Self::default() }
    }

    /// `endpoint` is where the cloud is called, if that is not its own.
    pub async fn ranges(&self, is_public: bool, endpoint: Option<String>) -> Result<Vec<String>> {
        let wrong = |message: String| CloudError::new(ErrorKind::Rejected, message, FIX);
        let range =
            |text: &String| match text.parse().or_else(|_| text.parse::<Ipv4Addr>().map(Ipv4Net::from)) {
                Ok(range) => Ok(Ipv4Net::trunc(&range).to_string()),
                Err(_) => Err(wrong(format!("`{text}` is not a range of IPv4 addresses"))),
            };
        let is_on_loopback = |url: Url| {
            url.host_str().is_some_and(|host| {
                host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
            })
        };
        let address = match (&self.configured, &self.jump_host) {
            (Some(ranges), _) if ranges.is_empty() => return Err(wrong("`ssh_sources` is empty".into())),
            (Some(ranges), _) => return ranges.iter().map(range).collect(),
            // Only the VPC knows which of its addresses a VPN or a peering gives the server.
            (None, _) if !is_public => return Ok(PRIVATE_RANGES.map(String::from).into()),
            (None, Some(host)) => {
                let found = tokio::net::lookup_host((host.as_str(), 22)).await.into_iter().flatten();
                let mut found = found.filter_map(|address| {
                    if let IpAddr::V4(address) = address.ip() { Some(address) } else { None }
                });
                found.find(|address| !address.is_private()).ok_or_else(|| {
                    wrong(format!("the jump host {host} has no public address by that name"))
                })?
            }
            // A cloud that is emulated on this machine sees it from there.
            (None, None)
                if self.address_url.is_none()
                    && endpoint.and_then(|url| url.parse().ok()).is_some_and(is_on_loopback) =>
            {
                Ipv4Addr::LOCALHOST
            }
            (None, None) => self.own_address().await?,
        };
        Ok(vec![Ipv4Net::from(address).to_string()])
    }

    async fn own_address(&self) -> Result<Ipv4Addr> {
        let known = *self.address.lock().expect("no holder of this lock panics");
        if let Some((address, _)) = known.filter(|(_, at)| at.elapsed() < FRESH) {
            return Ok(address);
        }
        let url = self.address_url.as_deref().unwrap_or(ADDRESS_URL);
        let ask = async {
            // Connect as SSH does: over IPv4, and without an HTTP proxy.
            let client =
                reqwest::Client::builder().no_proxy().local_address(IpAddr::from(Ipv4Addr::UNSPECIFIED));
            client.timeout(TIMEOUT).build()?.get(url).send().await?.error_for_status()?.text().await
        };
        let answer = ask.await.map_err(|error| chain(&error));
        let address = answer
            .and_then(|text| text.trim().parse().map_err(|_| "its answer is not an IPv4 address".into()));
        let address = address.map_err(|why| {
            let message = format!("{url} does not say what this server's address is: {why}");
            CloudError::new(ErrorKind::Unanswered, message, FIX)
        })?;
        *self.address.lock().expect("no holder of this lock panics") = Some((address, Instant::now()));
        Ok(address)
    }

    /// Calls `admit` to make `name` accept only these ranges, unless it is known to already.
    pub async fn keep(
        &self,
        name: String,
        ranges: &[String],
        admit: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        let admitted = || self.admitted.lock().expect("no holder of this lock panics");
        if admitted().get(&name).is_none_or(|known| known != ranges) {
            admitted().remove(&name);
            admit.await?;
            admitted().insert(name, ranges.to_vec());
        }
        Ok(())
    }
}
