use crate::rules::prelude::*;

pub static RULE: Rule = Rule {
    name: "small-shm",
    severity: Warning,
    finds: "A pod's `/dev/shm` is the runtime's 64 MB",
    why: "NCCL and PyTorch's data loaders share memory there, and fail when it is full.",
    fix: "mount an `emptyDir` with `medium: Memory` at /dev/shm",
    silent: "KubeRay makes the pod, it has `hostIPC`, or the whole job has one GPU.",
    example: r"
==> job.yaml <POD_SPEC>
       containers:
         - name: train
+          volumeMounts: [{name: shm, mountPath: /dev/shm}]
           resources:
             limits:
               nvidia.com/gpu: 8
+      volumes: [{name: shm, emptyDir: {medium: Memory}}]
",
    check,
};

fn check(job: &Job, report: &mut Report) {
    let Some(manifest) = job.whole_manifest().filter(|manifest| !manifest.is_ray) else { return };
    for pod in manifest.pods.iter().filter(|pod| !pod.has_host_ipc) {
        let Some(gpus) = pod.gpus() else { continue };
        let has_peers = gpus.number() > Some(1) || job.overall_reach() == Reach::SeveralNodes;
        if has_peers && !pod.mounts.iter().any(|(path, _)| path == "/dev/shm" || path == "/dev") {
            report.add(&pod.place, "this pod has only 64 MB of /dev/shm");
        }
    }
}
