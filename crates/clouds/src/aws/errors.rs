//! EC2's error codes, sorted by what can be done about them.

use fabrun_protocol::cloud::Market;
use serde::Deserialize;

use crate::{CloudError, ErrorKind, Request, http};

pub const CREDENTIALS_FIX: &str = "run `aws sso login` or `aws configure`, or set `creds` in config.yml; \
                                   after changing AWS_* variables, run `fabrun server stop`";
pub const ADDRESS_QUOTA_FIX: &str = "ask for more of the quota L-0263D0A3 (EC2-VPC Elastic IPs) in Service Quotas, \
                                     or use a private subnet with `public_ips: false`";
/// Errors that mean a new resource is not visible everywhere yet (eventual consistency).
pub const NOT_YET: [&str; 7] = [
    "InvalidInstanceID.NotFound",
    "InvalidGroup.NotFound",
    "InvalidSecurityGroupID.NotFound",
    "InvalidAllocationID.NotFound",
    "InvalidNetworkInterfaceID.NotFound",
    "InvalidPlacementGroup.Unknown",
    "IncorrectInstanceState",
];

/// EC2 puts the code in `Errors/Error`, STS in `Error`, and the Price List API at the top of its JSON.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ErrorBody {
    #[serde(default, alias = "Errors")]
    error: Vec<ErrorBody>,
    #[serde(alias = "__type")]
    code: Option<String>,
    #[serde(default, alias = "message")]
    message: String,
}

/// `action` is the call as IAM names it.
pub fn of_response(action: &str, status: u16, body: &str) -> CloudError {
    let root = serde_json::from_str(body).ok().or_else(|| quick_xml::de::from_str::<ErrorBody>(body).ok());
    match std::iter::successors(root.as_ref(), |outer| outer.error.first()).last() {
        // In JSON, a namespace may come before the code.
        Some(ErrorBody { code: Some(code), message, .. }) => {
            classify(action, code.rsplit('#').next().unwrap_or(code), message, status)
        }
        _ => http::unanswered("AWS", action, format!("HTTP status {status}")),
    }
}

pub fn no_credentials(causes: &str) -> CloudError {
    let innermost = causes.rsplit(": ").next().unwrap_or_default();
    let message = format!("there are no usable AWS credentials ({innermost})");
    CloudError::new(ErrorKind::Credentials, message, CREDENTIALS_FIX)
}

fn classify(action: &str, code: &str, message: &str, status: u16) -> CloudError {
    // A denial carries a kilobyte of Base64 that only an administrator can decode.
    let message = message.split(" Encoded authorization").next().unwrap_or(message);
    let said = format!("{code}: {}", message.trim_end_matches('.'));
    let error = |kind, what: &str, fix: &str| CloudError::new(kind, format!("{what} ({said})"), fix);
    let error = match code {
        "InsufficientInstanceCapacity"
        | "InsufficientHostCapacity"
        | "InsufficientReservedInstanceCapacity"
        | "InsufficientCapacity"
        | "UnfulfillableCapacity"
        | "SpotMaxPriceTooLow"
        | "ReservationCapacityExceeded" => CloudError::no_capacity(code),
        "Unsupported" | "InsufficientFreeAddressesInSubnet" => {
            error(ErrorKind::Setup, "it cannot be launched there", "allow other zones")
        }
        "AddressLimitExceeded" => {
            error(ErrorKind::Quota, "the quota of public addresses is used up", ADDRESS_QUOTA_FIX)
        }
        _ if code.contains("Throttl")
            || matches!(code, "RequestLimitExceeded" | "RequestResourceCountExceeded") =>
        {
            let fix = "try again later, or ask for a higher request rate in Service Quotas";
            CloudError::new(ErrorKind::Throttled, format!("AWS is throttling {action} ({code})"), fix)
        }
        _ if code.ends_with("LimitExceeded") || code == "MaxSpotInstanceCountExceeded" => {
            error(ErrorKind::Quota, "a quota is used up", "ask for more in Service Quotas")
        }
        "UnauthorizedOperation" | "AccessDenied" | "AccessDeniedException" | "OptInRequired" => {
            let missing = if message.contains("iam:PassRole") { "iam:PassRole" } else { action };
            let fix = format!("allow {missing} for these credentials");
            error(ErrorKind::Permission, &format!("permission for {missing} was denied"), &fix)
        }
        "AuthFailure"
        | "ExpiredToken"
        | "ExpiredTokenException"
        | "RequestExpired"
        | "InvalidClientTokenId"
        | "SignatureDoesNotMatch"
        | "UnrecognizedClientException" => {
            error(ErrorKind::Credentials, "the AWS credentials are expired or wrong", CREDENTIALS_FIX)
        }
        _ if NOT_YET.contains(&code) => not_yet(&said),
        _ if status >= 500 || code.starts_with("RequestTimeout") => {
            error(ErrorKind::Unanswered, &format!("AWS failed at {action}"), "try again")
        }
        _ => error(ErrorKind::Rejected, &format!("AWS refused {action}"), "correct what it names"),
    };
    CloudError { code: code.to_owned(), ..error }
}

pub fn not_yet(what: &str) -> CloudError {
    let message = format!("AWS does not show what was just made ({what})");
    CloudError::new(ErrorKind::Unanswered, message, "try again")
}

/// Names the quota that a launch ran into.
pub fn with_vcpu_quota(error: CloudError, Request { offer, count, .. }: &Request) -> CloudError {
    let codes = ["VcpuLimitExceeded", "InstanceLimitExceeded", "MaxSpotInstanceCountExceeded"];
    if !codes.contains(&error.code.as_str()) {
        return error;
    }
    let quota = match (offer.machine.instance_type.chars().next(), offer.market == Market::Spot) {
        (Some('p'), false) => "L-417A185B (On-Demand P instances)",
        (Some('p'), true) => "L-7212CCBC (P Spot Instance Requests)",
        (Some('g'), false) => "L-DB2E81BA (On-Demand G and VT instances)",
        (Some('g'), true) => "L-3819A6DF (G and VT Spot Instance Requests)",
        (_, false) => "L-1216C47A (On-Demand Standard instances)",
        (_, true) => "for Standard Spot Instance Requests",
    };
    let (region, vcpus) = (&offer.region, offer.machine.cpus * count);
    let fix = format!("in Service Quotas for {region}, ask for {vcpus} more vCPUs of the quota {quota}");
    CloudError { fix, ..error }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_service_has_its_own_form_of_error() {
        let error = "<Error><Type>Sender</Type><Code>Throttling</Code><Message>Slow down</Message></Error>";
        for (body, kind) in [
            (
                &*format!("<Response><Errors>{error}{error}</Errors><RequestID/></Response>"),
                ErrorKind::Throttled,
            ),
            (&format!("<ErrorResponse xmlns=\"x\">{error}</ErrorResponse>"), ErrorKind::Throttled),
            (r#"{"__type": "com.amazon#AccessDeniedException", "Message": "No"}"#, ErrorKind::Permission),
            ("<html><body>Forbidden by the proxy</body></html>", ErrorKind::Unanswered),
            ("", ErrorKind::Unanswered),
        ] {
            assert_eq!(of_response("ec2:RunInstances", 400, body).kind, kind, "{body}");
        }
    }
}
