use crate::rules::prelude::*;

pub static RULE: Rule = Rule {
    name: "ttl-without-shutdown",
    severity: Error,
    finds: "A RayJob has a `ttlSecondsAfterFinished` and never shuts down",
    why: "KubeRay refuses the pair. Without `shutdownAfterJobFinishes`, the cluster and its GPUs stay \
        after the job.",
    fix: "set `shutdownAfterJobFinishes: true`",
    silent: "The time is 0.",
    example: r"
==> job.yaml
 apiVersion: ray.io/v1
 kind: RayJob
 spec:
   ttlSecondsAfterFinished: 600
+  shutdownAfterJobFinishes: true
",
    check,
};

fn check(job: &Job, report: &mut Report) {
    let ttl = job.whole_manifest().and_then(|manifest| manifest.ttl_without_shutdown.as_ref());
    if let Some(ttl) = ttl.filter(|ttl| ttl.number() > Some(0)) {
        report.add(&ttl.place, "this time counts only with shutdownAfterJobFinishes");
    }
}
