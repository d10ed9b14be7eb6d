//! Devices that pods get through resource claims: GKE's RDMA NICs under DRANET, and the IMEX channel
//! that NVLink between GB200 or GB300 nodes needs.

use serde_json::{Value, json};

use super::pod::Pod;

pub const RDMA_CLASS: &str = "mrdma.google.com";

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Claims {
    pub rdma_nics: Option<u32>,
    pub has_compute_domain: bool,
    /// The namespace's own ResourceClaimTemplates.
    pub templates: Vec<String>,
}

impl Claims {
    /// Each claim's name in the pod, and its template. `workload` is the name of the Job or RayJob.
    pub(super) fn of_pod(&self, workload: &str) -> Vec<(String, String)> {
        let made = [self.rdma_nics.map(|_| "rdma"), self.has_compute_domain.then_some("imex")];
        let made = made.into_iter().flatten().map(|kind| (kind.to_owned(), format!("{workload}-{kind}")));
        let named =
            self.templates.iter().enumerate().map(|(index, name)| (format!("claim-{index}"), name.clone()));
        made.chain(named).collect()
    }

    /// For the plan.
    pub fn describe(&self) -> impl Iterator<Item = String> {
        let nics = self.rdma_nics.map(|count| format!("{RDMA_CLASS}={count}"));
        let named = (!self.templates.is_empty()).then(|| format!("claims={}", self.templates.join(",")));
        nics.into_iter().chain(self.has_compute_domain.then(|| "ComputeDomain".into())).chain(named)
    }
}

impl Pod<'_> {
    /// The objects that the pods' claims are made from.
    pub fn claim_sources(&self, workload: &str) -> Vec<Value> {
        let claims = &self.needs.claims;
        let nics = claims.rdma_nics.map(|count| {
            // Kueue admits no request for `All`.
            let exactly =
                json!({"deviceClassName": RDMA_CLASS, "allocationMode": "ExactCount", "count": count});
            json!({
                "apiVersion": "resource.k8s.io/v1",
                "kind": "ResourceClaimTemplate",
                "metadata": self.metadata(&format!("{workload}-rdma")),
                "spec": {"spec": {"devices": {"requests": [{"name": "nics", "exactly": exactly}]}}},
            })
        });
        let domain = claims.has_compute_domain.then(|| {
            let name = format!("{workload}-imex");
            json!({
                "apiVersion": "resource.nvidia.com/v1beta1",
                "kind": "ComputeDomain",
                "metadata": self.metadata(&name),
                "spec": {"numNodes": self.task.node_count(), "channel": {"resourceClaimTemplate": {"name": name}}},
            })
        });
        nics.into_iter().chain(domain).collect()
    }
}
