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
    let Some(manifest) = job.whole_manifest().filter(|manifest| manifest.is_ray) else { return };
    let Some((head, workers)) = manifest.pods.split_first() else { return };
    let matters = |name: &str| {
        ["NCCL_", "FI_", "OFI_NCCL_", "LD_"].iter().any(|prefix| name.starts_with(prefix))
            && !name.starts_with("NCCL_DEBUG")
    };
    for worker in workers.iter().filter(|worker| worker.gpus().is_some() && head.gpus().is_some()) {
        for (this, other, whose) in [(worker, head, "the head"), (head, worker, "a worker group")] {
            let variables = this.environment.exported();
            for (name, value) in variables.filter(|(name, value)| matters(name) && value.known().is_some()) {
                match other.environment.get(name) {
                    None if !other.has_unread_variables => {
                        report.add(&value.place, format!("{whose} does not set {name}"));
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
