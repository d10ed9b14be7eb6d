use crate::rules::prelude::*;

pub static RULE: Rule = Rule {
    name: "no-ipc-lock",
    severity: Warning,
    finds: "A pod on InfiniBand or RoCE may not lock memory",
    why: "RDMA pins its buffers. Under the runtime's usual limit, registering them fails.",
    fix: "add `IPC_LOCK` to `securityContext.capabilities`",
    silent: "The pod is privileged, or is on Google's machines.",
    example: r"
==> job.yaml <POD_SPEC>
       hostIPC: true
       containers:
         - name: train
+          securityContext: {capabilities: {add: [IPC_LOCK]}}
           resources:
             limits:
               nvidia.com/gpu: 8
               rdma/ib: 1
",
    check,
};

fn check(job: &Job, report: &mut Report) {
    for pod in
        job.fabric_pods().filter(|pod| !pod.locks_memory && !pod.is_privileged && !job.target.has_gib())
    {
        if let Some(devices) = pod.rdma() {
            report.add(&devices.place, "this pod has RDMA devices and no IPC_LOCK");
        }
    }
}
