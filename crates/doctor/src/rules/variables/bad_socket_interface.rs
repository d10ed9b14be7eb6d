use crate::rules::prelude::*;

pub static RULE: Rule = Rule {
    name: "bad-socket-interface",
    severity: Error,
    finds: "`NCCL_SOCKET_IFNAME` is loopback, or no interface of the host",
    why: "The ranks find each other over this interface, even when their data goes over RDMA.",
    fix: "name the interface that reaches the other nodes, or remove the variable",
    silent: "The list starts with `^`, or has another name in it.",
    example: r"
==> train.sbatch <BATCH_SCRIPT>
-export NCCL_SOCKET_IFNAME=lo
+export NCCL_SOCKET_IFNAME=^lo,docker
 srun /opt/app/train
",
    check,
};

fn check(job: &Job, report: &mut Report) {
    let settings = job.fabric_settings("NCCL_SOCKET_IFNAME");
    for (value, reach) in settings.filter(|(value, _)| !value.starts_with('^') && !value.is_empty()) {
        let names = || value.trim_start_matches('=').split(',');
        let is_exact = value.starts_with('=');
        let fits = |interface: &str| {
            names().any(|name| if is_exact { interface == name } else { interface.starts_with(name) })
        };
        if names().all(|name| name == "lo")
            && ((reach == Reach::SeveralNodes && !job.is_local) || job.kind == Kind::Host)
        {
            report
                .add(&value.place, "NCCL_SOCKET_IFNAME is loopback, which reaches no other node")
                .warning_if(job.kind != Kind::Batch && job.kind != Kind::Kubernetes);
        } else if let Some(host) = &job.host
            && !host.inventory.addresses.iter().any(|address| fits(&address.interface))
        {
            report.add(&value.place, format!("NCCL_SOCKET_IFNAME={value} matches no interface that is up"));
        }
    }
}
