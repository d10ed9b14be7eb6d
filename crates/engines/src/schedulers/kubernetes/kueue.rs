//! Why Kueue has not admitted a Job. It says so only in the Workload that it makes for it.

use fabrun_providers::ConnectError;
use kube::api::ListParams;
use serde_json::json;

use super::api::{Namespace, ask};

const VERSIONS: [&str; 2] = ["v1beta2", "v1beta1"];
/// Kueue's words for a claim that it cannot count.
const CLAIM_REFUSALS: [&str; 2] = ["is not mapped in DRA configuration", "Workload uses DRA resources but"];

/// `None` if Kueue has not said, or the user may not ask.
pub async fn why_pending(namespace: &Namespace, uid: &str) -> Result<Option<String>, ConnectError> {
    let own = ListParams::default().labels(&format!("kueue.x-k8s.io/job-uid={uid}"));
    for version in VERSIONS {
        let kind = json!({"apiVersion": format!("kueue.x-k8s.io/{version}"), "kind": "Workload"});
        if let Ok(workloads) = ask(namespace.api(&kind).list(&own)).await? {
            let unreserved = workloads
                .iter()
                .filter_map(|workload| workload.data["status"]["conditions"].as_array())
                .flatten()
                .find(|condition| condition["type"] == "QuotaReserved" && condition["status"] == "False");
            return Ok(unreserved.and_then(|condition| condition["message"].as_str()).map(str::to_owned));
        }
    }
    Ok(None)
}

pub fn refuses_a_claim(said: &str) -> bool {
    CLAIM_REFUSALS.iter().any(|sign| said.contains(sign))
}

/// What to change, if no amount of waiting will have the job admitted.
pub fn fix_for(said: &str) -> Option<&'static str> {
    if said.contains("unavailable in ClusterQueue") {
        Some(
            "ask the queue's administrator to cover that resource, or leave it out: a device with 0 under \
             `kubernetes.resources` (RDMA also with `fabric: warn`), and anything else from `resources`",
        )
    } else if refuses_a_claim(said) {
        Some("ask the queue's administrator to map that device class, or change `kubernetes.resource_claims`")
    } else {
        said.ends_with(" doesn't exist")
            .then_some("correct `kubernetes.queue`; `kubectl get localqueues` lists them")
    }
}
