//! What a plan asks of a cluster before anything is made there.

use fabrun_plan::schedulers::kubernetes::{Facts, KnownNode, NVIDIA_DRA, Objects, explain_rejection};
use fabrun_protocol::AllocationId;
use fabrun_providers::ConnectError;
use fabrun_spec::Problem;
use futures_util::future::try_join_all;
use k8s_openapi::api::authorization::v1::{
    ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec,
};
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use kube::api::{Api, DynamicObject, ListParams, PostParams};
use serde_json::json;

use super::api::{Namespace, ask, companions, judged};
use super::{Grant, Request};

/// Group, resource and verb. A shell over WebSocket is a GET, and newer servers want `create` for it too.
const RIGHTS: [(&str, &str, &str); 9] = [
    ("batch", "jobs", "get"),
    ("batch", "jobs", "list"),
    ("batch", "jobs", "watch"),
    ("batch", "jobs", "delete"),
    ("", "pods", "list"),
    ("", "pods", "watch"),
    ("", "pods/exec", "get"),
    ("", "pods/exec", "create"),
    ("", "pods/log", "get"),
];

pub struct Survey {
    pub facts: Facts,
    pub has_kuberay: bool,
}

async fn is_allowed(
    client: &kube::Client,
    (group, resource, verb): (&str, &str, &str),
) -> Result<bool, ConnectError> {
    let (resource, subresource) =
        resource.split_once('/').map_or((resource, None), |(whole, part)| (whole, Some(part.into())));
    let attributes = ResourceAttributes {
        namespace: Some(client.default_namespace().into()),
        group: Some(group.into()),
        resource: Some(resource.into()),
        subresource,
        verb: Some(verb.into()),
        ..ResourceAttributes::default()
    };
    let spec = SelfSubjectAccessReviewSpec { resource_attributes: Some(attributes), ..Default::default() };
    let review = SelfSubjectAccessReview { spec, ..Default::default() };
    let answer = ask(Api::all(client.clone()).create(&PostParams::default(), &review)).await?;
    // A proxy in front of the API server may not support this query.
    Ok(answer.ok().and_then(|answer| answer.status).is_none_or(|status| status.allowed))
}

pub async fn survey(
    client: &kube::Client,
    id: AllocationId,
    wants_ray: bool,
) -> Result<Survey, ConnectError> {
    let nodes = async {
        let listed = ask(Api::<Node>::all(client.clone()).list(&ListParams::default().match_any())).await?;
        let known = |node: Node| {
            let allocatable = node.status.and_then(|status| status.allocatable).unwrap_or_default();
            KnownNode {
                labels: node.metadata.labels.unwrap_or_default(),
                allocatable: allocatable.into_iter().map(|(name, amount)| (name, amount.0)).collect(),
            }
        };
        Ok(listed.ok().map(|list| list.items.into_iter().map(known).collect()))
    };
    let claim_templates = async {
        let kind = json!({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaimTemplate"});
        let api = Namespace::new(client.clone(), id).api(&kind);
        let classes = |template: DynamicObject| {
            let requests =
                template.data["spec"]["spec"]["devices"]["requests"].as_array().into_iter().flatten();
            let classes = requests.filter_map(|request| request["exactly"]["deviceClassName"].as_str());
            (template.name_any(), classes.map(str::to_owned).collect())
        };
        let listed = ask(api.list(&ListParams::default())).await?;
        Ok(listed.ok().map(|list| list.into_iter().map(classes).collect()))
    };
    let api_groups = async {
        let groups = ask(client.list_api_groups()).await?.into_iter().flat_map(|list| list.groups);
        Ok::<_, ConnectError>(groups.map(|group| group.name).collect())
    };
    let (nodes, claim_templates, api_groups) = tokio::try_join!(nodes, claim_templates, api_groups)?;
    let facts = Facts { nodes, claim_templates, api_groups, lacks_compute_domains: false };
    let (needs_kuberay, has_dra) = (wants_ray && facts.has("ray.io"), facts.has(NVIDIA_DRA));
    let (has_kuberay, has_compute_domains) = tokio::try_join!(
        may_use(client, needs_kuberay, "ray.io", "rayjobs", ["create", "list", "watch", "delete"]),
        may_use(client, has_dra, NVIDIA_DRA, "computedomains", ["create", "get", "patch", "delete"]),
    )?;
    Ok(Survey { facts: Facts { lacks_compute_domains: !has_compute_domains, ..facts }, has_kuberay })
}

async fn may_use(
    client: &kube::Client,
    is_installed: bool,
    group: &str,
    resource: &str,
    verbs: [&str; 4],
) -> Result<bool, ConnectError> {
    let rights = verbs.map(|verb| is_allowed(client, (group, resource, verb)));
    Ok(is_installed && !try_join_all(rights).await?.contains(&false))
}

/// Whether the namespace's policies let this Job's pods in. They judge a pod only when it is made.
pub async fn takes_pod(client: &kube::Client, id: AllocationId, job: &Objects) -> Result<bool, ConnectError> {
    let mut pod = job.workload["spec"]["template"].clone();
    (pod["apiVersion"], pod["kind"], pod["metadata"]["name"]) = (json!("v1"), json!("Pod"), json!(job.name));
    let verdict = judged(Namespace::new(client.clone(), id).create(&pod, true).await)?;
    // Quota is checked last and frees up later, so a quota error counts as accepted.
    Ok(verdict.err().is_none_or(|said| said.contains("exceeded quota")))
}

/// Before 1.5.1, KubeRay drops the request for a token, and opens Ray's job server to every pod.
pub async fn keeps_ray_token(
    client: &kube::Client,
    id: AllocationId,
    ray_job: &Objects,
) -> Result<bool, ConnectError> {
    let taken = judged(Namespace::new(client.clone(), id).create(&ray_job.workload, true).await)?;
    // A refusal is explained when the whole request is tried.
    Ok(taken.ok().is_none_or(|taken| taken.data["spec"]["rayClusterSpec"]["authOptions"].is_object()))
}

/// Has the API server judge the objects, and the user's rights. The inner error is its refusal.
pub async fn try_out(
    client: kube::Client,
    id: AllocationId,
    request: &Request,
) -> Result<Result<(), Problem>, ConnectError> {
    let (namespace, objects) = (Namespace::new(client, id), request.objects_for(&Grant::default()));
    let all = [&objects.workload].into_iter().chain(companions(objects));
    let (verdicts, rights) = tokio::try_join!(
        try_join_all(all.map(async |object| judged(namespace.create(object, true).await))),
        try_join_all(RIGHTS.map(|right| is_allowed(&namespace.client, right))),
    )?;
    if let Some(said) = verdicts.into_iter().find_map(Result::err) {
        return Ok(Err(explain_rejection(&said)));
    }
    let lacking = RIGHTS.iter().zip(rights).filter(|(_, is_allowed)| !is_allowed);
    let lacking: Vec<_> = lacking.map(|((_, resource, verb), _)| format!("{verb} {resource}")).collect();
    if lacking.is_empty() {
        return Ok(Ok(()));
    }
    let message =
        format!("in the namespace {}, you may not {}", request.cluster.namespace, lacking.join(", "));
    Ok(Err(Problem::new(message, "ask for the `edit` role there, or change `kubernetes.namespace`")
        .at("kubernetes.namespace")))
}
