use crate::rules::prelude::*;

pub static RULE: Rule = Rule {
    name: "ray-env-differs",
    severity: Warning,
    finds: "Ray's head and workers have different fabric variables",
    why: "Ranks run on both. Where they disagree about the network, NCCL hangs or falls back.",
    fix: "write the list once, and share it with a YAML anchor",
    silent: "The head has no GPU, or a value is not known.",
    example: r"
==> cluster.yaml
 apiVersion: ray.io/v1
 kind: RayCluster
 spec:
   headGroupSpec:
     template:
       spec:
         containers:
           - resources: {limits: {nvidia.com/gpu: 8}}
             env: &env [{name: NCCL_SOCKET_IFNAME, value: eth0}]
   workerGroupSpecs:
     - template:
         spec:
           containers:
             - resources: {limits: {nvidia.com/gpu: 8}}
+              env: *env
",
    check,
};

fn check(job: &Job, report: &mut Report) {
    let Some((head, workers)) = job
        .manifest
        .as_ref()
        .filter(|manifest| manifest.is_ray && !manifest.is_partial)
        .and_then(|manifest| manifest.pods.split_first())
    else {
        return;
    };
    let matters = |name: &str| {
        ["NCCL_", "FI_", "OFI_NCCL_", "LD_"].iter().any(|prefix| name.starts_with(prefix))
            && !name.starts_with("NCCL_DEBUG")
    };
    for worker in workers.iter().filter(|worker| worker.gpus().is_some() && head.gpus().is_some()) {
        for (this, other, whose) in [(worker, head, "the head"), (head, worker, "a worker group")] {
            for (name, value) in
                this.environment.exported().filter(|(name, value)| matters(name) && value.known().is_some())
            {
                match other.environment.get(name) {
                    None if !other.has_unread_variables => {
                        _ = report.add(&value.place, format!("{whose} does not set {name}"))
                    }
                    Some(theirs)
                        if std::ptr::eq(other, head)
                            && theirs.known().is_some_and(|theirs| value != theirs) =>
                    {
                        report.add(&value.place, format!("{whose} sets {name} to `{theirs}`"));
                    }
                    _ => {}
                }
            }
        }
    }
}
