use crate::readers::kubernetes::Volume;
use crate::rules::prelude::*;

pub static RULE: Rule = Rule {
    name: "gib-incomplete",
    severity: Error,
    finds: "A pod on Google's RoCE machines lacks gIB or its networks",
    why: "The plugin comes from the host, and the RDMA NICs are attached only where an annotation lists \
        them. Without both, NCCL uses TCP.",
    fix: "mount /home/kubernetes/bin/gib at /usr/local/gib, and list the RDMA networks in \
        `networking.gke.io/interfaces`",
    silent: "The image's name or its variables show that it has gIB; the pod has the host's network, or \
        resource claims.",
    example: r"
==> job.yaml --machine a4-highgpu-8g <POD_SPEC>
       hostIPC: true
       hostNetwork: true
       containers:
         - name: train
+          volumeMounts: [{name: gib, mountPath: /usr/local/gib}]
           resources:
             limits:
               nvidia.com/gpu: 8
       volumes: [{name: gib, hostPath: {path: /home/kubernetes/bin/gib}}]
",
    check,
};

fn check(job: &Job, report: &mut Report) {
    let may_be_alone = job.overall_reach() != Reach::SeveralNodes;
    for pod in job.fabric_pods().filter(|_| job.target.has_gib()) {
        let has_networks = pod.has_host_network
            || pod.has_claims
            || pod.annotations.iter().any(|(key, list)| {
                key == "networking.gke.io/interfaces" && list.matches("interfaceName").count() != 1
            });
        let is_mounted = pod.mounts.iter().any(|(path, volume)| {
            path.contains("gib") || matches!(volume, Volume::Host(source) if source.contains("gib"))
        });
        let is_baked_in = pod.image.as_ref().is_some_and(|name| name.contains("gib"))
            || job.stacks.iter().flat_map(|stack| &stack.plugin_files).any(|file| file.path.contains("gib"));
        if !has_networks {
            report.add(&pod.place, "this pod is attached to no RDMA network").warning_if(may_be_alone);
        } else if !is_mounted && !is_baked_in {
            let is_uncertain = may_be_alone || job.stacks.is_empty();
            report.add(&pod.place, "this pod does not mount gIB").warning_if(is_uncertain);
        }
    }
}
