use crate::rules::prelude::*;

pub static RULE: Rule = Rule {
    name: "too-few-efas",
    severity: Warning,
    finds: "A pod with all of a node's GPUs asks for only some of its EFAs",
    why: "Bandwidth between the nodes falls in proportion.",
    fix: "ask for all of them",
    silent: "The pod takes only some of the GPUs, or the machine is not known.",
    example: r"
==> job.yaml --machine p5.48xlarge <POD_SPEC>
       hostIPC: true
       containers:
         - name: train
           resources:
             limits:
               nvidia.com/gpu: 8
-              vpc.amazonaws.com/efa: 4
+              vpc.amazonaws.com/efa: 32
               hugepages-2Mi: 5120Mi
",
    check,
};

fn check(job: &Job, report: &mut Report) {
    for pod in job.fabric_pods().filter(|pod| pod.gpus().and_then(Text::number) == job.target.gpus) {
        let Some((asked, all)) = pod.efas().zip(job.target.nics) else { continue };
        if asked.number().is_some_and(|count| count < all) {
            let message = format!("this pod asks for {asked} of the node's {all} EFAs");
            report.add(&asked.place, message).fix(format!("ask for {all}"));
        }
    }
}
