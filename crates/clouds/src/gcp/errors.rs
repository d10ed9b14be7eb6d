//! Compute Engine's errors, sorted by what can be done about them.

use serde_json::Value;

use super::model::Operation;
use crate::{CloudError, ErrorKind, http};

/// A refused call and a failed operation spell each cause differently; these stand for both.
pub const NOT_FOUND: &str = "not-found";
pub const EXISTS: &str = "exists";
pub const IN_USE: &str = "in-use";
pub const NOT_READY: &str = "not-ready";

/// Parts of the reasons that mean a lack of capacity, without case or underscores.
const NO_CAPACITY: [&str; 5] =
    ["poolexhausted", "insufficientcapacity", "vmmincountnotreached", "stockout", "resourceavailability"];
const CREDENTIALS_FIX: &str = "run `gcloud auth application-default login`, or set `creds` in config.yml; \
                               after changing GOOGLE_APPLICATION_CREDENTIALS, run `fabrun server stop`";

pub fn no_credentials(why: impl std::fmt::Display) -> CloudError {
    let message = format!("there are no usable GCP credentials ({why})");
    CloudError::new(ErrorKind::Credentials, message, CREDENTIALS_FIX)
}

pub fn of_response(permission: &str, status: u16, body: &str) -> CloudError {
    let error = &serde_json::from_str::<Value>(body).unwrap_or_default()["error"];
    let Some(message) = error["message"].as_str() else {
        return http::unanswered("GCP", permission, format!("HTTP status {status}"));
    };
    let mut causes = ["details", "errors"].into_iter().filter_map(|list| error[list].as_array()).flatten();
    let reason = reason_in(message).or_else(|| causes.find_map(|cause| cause["reason"].as_str()));
    classify(permission, reason.unwrap_or_default(), message, status)
}

/// The message comes first, since `details` may give a broader reason, such as `RESOURCE_AVAILABILITY`.
fn reason_in(message: &str) -> Option<&'static str> {
    let message = message.to_lowercase();
    let phrases = [
        ("rate limit exceeded", "rateLimitExceeded"),
        ("quota exceeded for quota metric", "rateLimitExceeded"),
        ("' exceeded.", "quotaExceeded"),
        ("sufficient capacity", "insufficientCapacity"),
        ("does not have enough resources", "insufficientCapacity"),
        ("is not ready", "resourceNotReady"),
        ("is already being used by", "resourceInUseByAnotherResource"),
    ];
    phrases.into_iter().find(|(phrase, _)| message.contains(phrase)).map(|(_, reason)| reason)
}

pub fn of_operation(permission: &str, operation: &Operation) -> Option<CloudError> {
    let http = operation.http_error_status_code;
    let errors = operation.error.errors.iter().map(|error| (error.code.as_str(), error.message.as_str()));
    // A bulk insert reports its shortfall first, and the cause of it after that.
    let (reason, message) = errors
        .min_by_key(|(code, _)| *code == "VM_MIN_COUNT_NOT_REACHED")
        .or(http.map(|_| ("", operation.http_error_message.as_str())))?;
    let error = classify(permission, reason, message, http.unwrap_or(400));
    // The operation is over, and sending its token again would only fetch this result again.
    let is_final = error.is_transient() && permission == "compute.instances.create";
    Some(if is_final { CloudError::setup(error.message, "try again, or allow other zones") } else { error })
}

fn classify(permission: &str, reason: &str, message: &str, http: u16) -> CloudError {
    let said = message.trim_end_matches('.').replace('\n', " ");
    let error = |kind, what: &str, fix: &str| CloudError::new(kind, format!("{what} ({said})"), fix);
    let refused = |code: &str| CloudError {
        code: code.to_owned(),
        ..error(ErrorKind::Rejected, &format!("GCP refused {permission}"), "correct what it names")
    };
    let word = reason.replace('_', "").to_lowercase();
    let has = |part: &str| word.contains(part);
    match http {
        _ if NO_CAPACITY.into_iter().any(has) => CloudError::no_capacity(reason),
        _ if has("ratelimitexceeded") || has("rateexceeded") || (http == 429 && !has("quota")) => {
            let fix = "try again later, or ask for a higher rate quota of the Compute Engine API";
            error(ErrorKind::Throttled, &format!("GCP is throttling {permission}"), fix)
        }
        _ if has("quotaexceeded") => {
            let fix = "ask for more of that quota in the console, under IAM & Admin, Quotas";
            error(ErrorKind::Quota, "a quota is used up", fix)
        }
        _ if has("inuse") => refused(IN_USE),
        _ if has("notready") => {
            CloudError { kind: ErrorKind::Unanswered, fix: "try again".into(), ..refused(NOT_READY) }
        }
        401 => error(ErrorKind::Credentials, "the GCP credentials are expired or wrong", CREDENTIALS_FIX),
        403 if has("servicedisabled") || has("accessnotconfigured") => {
            CloudError::new(ErrorKind::Permission, &said, "turn the API on with `gcloud services enable`")
        }
        403 => {
            let is_permission = |name: &&str| name.starts_with("compute.") || name.starts_with("iam.");
            let missing = message.split('\'').nth(1).filter(is_permission).unwrap_or(permission);
            let fix = format!("grant {missing} to these credentials");
            error(ErrorKind::Permission, &format!("permission for {missing} was denied"), &fix)
        }
        404 => refused(NOT_FOUND),
        409 => refused(EXISTS),
        500.. => error(ErrorKind::Unanswered, &format!("GCP failed at {permission}"), "try again"),
        _ => refused(reason),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_immediate_refusal_is_understood_with_and_without_details() {
        for (http, reason, message, kind) in [
            (
                503,
                "insufficientCapacity",
                "Region does not currently have sufficient capacity.",
                ErrorKind::Capacity,
            ),
            (403, "quotaExceeded", "Quota 'CPUS' exceeded.  Limit: 24.0 in region r.", ErrorKind::Quota),
            (403, "rateLimitExceeded", "Rate Limit Exceeded", ErrorKind::Throttled),
            (
                400,
                "resourceNotReady",
                "The resource 'projects/p/global/networks/n' is not ready",
                ErrorKind::Unanswered,
            ),
            (403, "forbidden", "Required 'compute.disks.create' permission", ErrorKind::Permission),
        ] {
            for details in [json!([]), json!([{"@type": "type.googleapis.com/google.rpc.Help"}])] {
                let error = json!({"code": http, "message": message, "errors": [{"reason": reason}], "details": details});
                let error =
                    of_response("compute.instances.create", http, &json!({"error": error}).to_string());
                assert_eq!(error.kind, kind, "{reason} {details}");
            }
        }
    }
}
