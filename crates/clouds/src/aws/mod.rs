//! AWS: EC2 instances, with EFA for clusters.

mod errors;
mod garbage;
mod image;
mod interfaces;
mod launch;
mod network;
mod offers;
mod prices;
mod reach;
mod security_group;

use std::time::Duration;

use aws_config::retry::RetryConfig;
use aws_config::timeout::TimeoutConfig;
use aws_config::{Region, SdkConfig};
use aws_sdk_ec2::Client;
use aws_sdk_ec2::config::Credentials;
use aws_sdk_ec2::types::{Filter, ResourceType, Tag, TagSpecification};
use fabrun_protocol::cloud::Offer;
use fabrun_spec::{AwsConfig, AwsCredentialKind, Backend, Tags};
use tokio::sync::OnceCell;

use self::errors::During;
use crate::memo::Memo;
use crate::ssh_sources::SshSources;
use crate::{
    Cloud, CloudError, Collected, DesiredResources, ErrorKind, Listing, OfferQuery, Order, PriceList,
    PriceQuery, Reached, Request, Result, Scope, Site, Tagged, catalogue,
};

const CALL_TIMEOUT: Duration = Duration::from_secs(120);

pub struct Aws {
    config: AwsConfig,
    ssh_sources: SshSources,
    sdk: OnceCell<SdkConfig>,
    account: OnceCell<String>,
    regions: OnceCell<Vec<String>>,
    machines: Memo<offers::RegionMachines>,
    networks: Memo<network::Network>,
    images: Memo<image::Image>,
}

impl Aws {
    pub fn new(config: AwsConfig) -> Self {
        Self {
            ssh_sources: SshSources::new(
                &config.ssh_sources,
                config.proxy_jump.as_ref(),
                &config.address_url,
            ),
            config,
            sdk: OnceCell::new(),
            account: OnceCell::new(),
            regions: OnceCell::new(),
            machines: Memo::default(),
            networks: Memo::default(),
            images: Memo::default(),
        }
    }

    /// For calls that are about no region. An organisation may deny all but the configured ones.
    fn home_region(&self) -> String {
        let known = catalogue::regions(Backend::Aws);
        let mut configured = self.config.regions.iter().flatten();
        configured.find(|region| known.contains(region)).cloned().unwrap_or_else(|| "us-east-1".into())
    }

    async fn sdk(&self) -> &SdkConfig {
        let load = || {
            // A region is always given, so that the SDK never asks the metadata service for one.
            let loader = aws_config::from_env()
                .region(Region::new(self.home_region()))
                .retry_config(RetryConfig::standard().with_initial_backoff(Duration::from_millis(250)))
                .timeout_config(TimeoutConfig::builder().operation_attempt_timeout(CALL_TIMEOUT).build());
            let creds = &self.config.creds;
            match (creds.kind, &creds.access_key, &creds.secret_key) {
                (AwsCredentialKind::AccessKey, Some(id), Some(secret)) => {
                    loader.credentials_provider(Credentials::new(&id.0, &secret.0, None, None, "config.yml"))
                }
                _ => loader,
            }
            .load()
        };
        self.sdk.get_or_init(load).await
    }

    async fn ec2(&self, region: &str) -> Client {
        let config = aws_sdk_ec2::config::Builder::from(self.sdk().await);
        Client::from_conf(config.region(Region::new(region.to_owned())).build())
    }

    /// For calls that the SDK must not repeat: it takes a lack of capacity for a passing fault, and
    /// would allocate a second address after a lost answer.
    fn without_retries(ec2: &Client) -> Client {
        Client::from_conf(ec2.config().to_builder().retry_config(RetryConfig::disabled()).build())
    }

    async fn account(&self) -> Result<&str> {
        let ask = || async {
            let sts = aws_sdk_sts::Client::new(self.sdk().await);
            let identity = sts.get_caller_identity().send().await.during("sts:GetCallerIdentity")?;
            Ok(identity.account.unwrap_or_default())
        };
        self.account.get_or_try_init(ask).await.map(String::as_str)
    }

    /// A client for the scope's region, provided that the credentials are for its account.
    async fn ec2_for(&self, scope: &Scope) -> Result<Client> {
        let account = self.account().await?;
        if account != scope.account {
            let message = format!(
                "the fleet is in AWS account {}, and the credentials are for {account}",
                scope.account
            );
            return Err(CloudError::new(ErrorKind::Credentials, message, errors::CREDENTIALS_FIX));
        }
        Ok(self.ec2(&scope.region).await)
    }

    async fn ssh_ranges(&self, is_public: bool) -> Result<Vec<String>> {
        let of_all = self.sdk().await.endpoint_url().map(str::to_owned);
        self.ssh_sources.ranges(is_public, std::env::var("AWS_ENDPOINT_URL_EC2").ok().or(of_all)).await
    }

    async fn regions(&self) -> Result<&[String]> {
        let ask = || async {
            self.account().await?;
            let ec2 = self.ec2(&self.home_region()).await;
            let answer = ec2.describe_regions().send().await.during("ec2:DescribeRegions")?;
            let regions: Vec<_> =
                answer.regions().iter().filter_map(|region| region.region_name.clone()).collect();
            crate::listing::check_configured(Backend::Aws, &self.config.regions, &regions)?;
            Ok(regions)
        };
        self.regions.get_or_try_init(ask).await.map(Vec::as_slice)
    }
}

#[async_trait::async_trait]
impl Cloud for Aws {
    fn backend(&self) -> Backend {
        Backend::Aws
    }

    fn bundled(&self, want: &OfferQuery) -> Listing {
        offers::bundled(self, want)
    }

    async fn list(&self, want: &OfferQuery) -> Result<Listing> {
        offers::list(self, want).await
    }

    fn price_query(&self, offer: &Offer) -> Option<PriceQuery> {
        prices::query(offer)
    }

    async fn price_list(&self, name: &str) -> Result<PriceList> {
        prices::fetch(self, name).await
    }

    async fn prepare(&self, request: &Request) -> Result<Site> {
        launch::prepare(self, request).await
    }

    async fn launch(&self, order: &Order) -> Result<Vec<String>> {
        launch::launch(self, &self.ec2_for(&order.scope()).await?, order).await
    }

    async fn admit_server(&self, order: &Order) -> Result<()> {
        launch::admit_server(self, order).await
    }

    async fn ends_at(&self, order: &Order) -> Result<Option<fabrun_protocol::Millis>> {
        launch::ends_at(self, order).await
    }

    async fn reach(&self, order: &Order, instances: &[String]) -> Result<Option<Vec<Reached>>> {
        reach::reach(&self.ec2_for(&order.scope()).await?, order, instances).await
    }

    async fn garbage_collect(&self, scope: &Scope, keep: &DesiredResources) -> Result<Collected> {
        garbage::garbage_collect(&self.ec2_for(scope).await?, &scope.owner, keep).await
    }

    async fn tagged(&self) -> Result<Tagged> {
        garbage::tagged(self).await
    }
}

fn filter<T: Into<String>>(name: &str, values: impl IntoIterator<Item = T>) -> Filter {
    Filter::builder().name(name).set_values(Some(values.into_iter().map(Into::into).collect())).build()
}

fn tag_specification(kind: ResourceType, tags: &Tags) -> TagSpecification {
    let tags = tags.iter().map(|(key, value)| Tag::builder().key(key).value(value).build());
    TagSpecification::builder().resource_type(kind).set_tags(Some(tags.collect())).build()
}

fn tag<'a>(tags: &'a [Tag], key: &str) -> Option<&'a str> {
    tags.iter().find(|tag| tag.key() == Some(key))?.value()
}
