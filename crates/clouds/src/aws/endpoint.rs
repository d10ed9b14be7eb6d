//! Where each AWS service is called, by the same settings as in AWS's SDKs.

use aws_config::SdkConfig;
use aws_types::service_config::ServiceConfigKey;

/// The start of a region's name, with its partition's domain and dual-stack domain.
const PARTITIONS: [(&str, &str, &str); 6] = [
    ("cn-", "amazonaws.com.cn", "api.amazonwebservices.com.cn"),
    ("eusc-", "amazonaws.eu", "api.amazonwebservices.eu"),
    ("us-iso-", "c2s.ic.gov", "api.aws.ic.gov"),
    ("us-isob-", "sc2s.sgov.gov", "api.aws.scloud"),
    ("eu-isoe-", "cloud.adc-e.uk", "api.cloud-aws.adc-e.uk"),
    ("us-isof-", "csp.hci.ic.gov", "api.aws.hci.ic.gov"),
];

/// From `AWS_ENDPOINT_URL_<SERVICE>`, `AWS_ENDPOINT_URL` or the profile.
pub fn configured(config: &SdkConfig, service: &str) -> Option<String> {
    let key = ServiceConfigKey::builder().service_id(service).env("AWS_ENDPOINT_URL").profile("endpoint_url");
    let for_service = config.service_config().and_then(|settings| settings.load_config(key.build().ok()?));
    for_service.or(config.endpoint_url().map(str::to_owned))
}

pub fn url(config: &SdkConfig, service: &str, region: &str) -> String {
    let partition = PARTITIONS.into_iter().find(|(start, ..)| region.starts_with(start));
    let (_, domain, dual_stack_domain) = partition.unwrap_or(("", "amazonaws.com", "api.aws"));
    let is_dual_stack = config.use_dual_stack() == Some(true);
    // GovCloud's ordinary endpoints are its FIPS ones.
    let has_fips_name = config.use_fips() == Some(true) && (is_dual_stack || !region.starts_with("us-gov-"));
    let prefix = if service == "pricing" { "api." } else { "" };
    let suffix = if has_fips_name { "-fips" } else { "" };
    let domain = if is_dual_stack { dual_stack_domain } else { domain };
    configured(config, service).unwrap_or(format!("https://{prefix}{service}{suffix}.{region}.{domain}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_partition_has_its_own_hosts() {
        for (service, region, fips, dual_stack, host) in [
            ("pricing", "us-east-1", false, false, "api.pricing.us-east-1.amazonaws.com"),
            ("ec2", "us-east-2", true, false, "ec2-fips.us-east-2.amazonaws.com"),
            ("ec2", "eu-west-1", false, true, "ec2.eu-west-1.api.aws"),
            ("sts", "cn-north-1", false, false, "sts.cn-north-1.amazonaws.com.cn"),
            ("sts", "us-gov-west-1", true, false, "sts.us-gov-west-1.amazonaws.com"),
            ("ec2", "us-gov-west-1", true, true, "ec2-fips.us-gov-west-1.api.aws"),
        ] {
            let config = SdkConfig::builder().use_fips(fips).use_dual_stack(dual_stack).build();
            assert_eq!(url(&config, service, region), format!("https://{host}"));
        }
    }
}
