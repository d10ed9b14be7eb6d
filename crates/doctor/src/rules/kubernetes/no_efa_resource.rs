use crate::readers::kubernetes::EFA_RESOURCE;
use crate::rules::prelude::*;

pub static RULE: Rule = Rule {
    name: "no-efa-resource",
    severity: Error,
    finds: "Pods on EFA machines ask for no EFA",
    why: "The device plugin gives a pod only the devices that it asks for. With none, NCCL falls back to \
        TCP.",
    fix: "add `vpc.amazonaws.com/efa` to the limits, with all that a node has",
    silent: "The pod has resource claims, is privileged, or mounts `/dev/infiniband`.",
    example: r"
==> job.yaml --machine p5.48xlarge <POD_SPEC>
       hostIPC: true
       containers:
         - name: train
           resources:
             limits:
               nvidia.com/gpu: 8
+              vpc.amazonaws.com/efa: 32
               hugepages-2Mi: 5120Mi
",
    check,
};

fn check(job: &Job, report: &mut Report) {
    // Ray's workers need not share a collective.
    let names_fabric = |workload: &Workload| {
        workload.environment.exported().any(|(name, _)| name.starts_with("NCCL_") || name.starts_with("FI_"))
    };
    let may_serve = job.manifest.as_ref().is_some_and(|manifest| manifest.is_ray)
        && !job.trace.workloads.iter().any(names_fabric);
    let is_uncertain = job.overall_reach() != Reach::SeveralNodes || may_serve;
    let pods = job.fabric_pods().filter(|_| job.target.is(Fabric::Efa));
    for pod in pods.filter(|pod| pod.efas().is_none() && !pod.has_own_devices()) {
        let finding = report.add(&pod.place, "this pod gets no EFA device").warning_if(is_uncertain);
        if let Some(count) = job.target.nics {
            finding.fix(format!("add `{EFA_RESOURCE}: {count}` to the limits"));
        }
    }
}
