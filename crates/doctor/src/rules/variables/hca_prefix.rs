use crate::rules::prelude::*;

pub static RULE: Rule = Rule {
    name: "hca-prefix",
    severity: Warning,
    finds: "`NCCL_IB_HCA` matches more than it names",
    why: "Each name is a prefix, so `mlx5_1` also takes `mlx5_10` and `mlx5_11`, which may be on another \
        network.",
    fix: "start the list with `=`, or with `^=`, to make the names exact",
    silent: "Neither the host nor the list itself shows a device with a longer name, or the list names \
        those too.",
    example: r"
==> train.sbatch <BATCH_SCRIPT>
-export NCCL_IB_HCA=mlx5_0,mlx5_1,mlx5_11
+export NCCL_IB_HCA==mlx5_0,mlx5_1,mlx5_11
 srun /opt/app/train
",
    check,
};

fn check(job: &Job, report: &mut Report) {
    for (value, _) in job.fabric_settings("NCCL_IB_HCA") {
        let list = value.trim_start_matches('^');
        let named: Vec<_> = list.split(',').filter_map(|item| item.split(':').next()).collect();
        let devices: Vec<_> = match &job.host {
            Some(host) => host.inventory.hardware.rdma_ports.iter().map(|port| port.device.clone()).collect(),
            // Devices are numbered from 0 with no gaps.
            None => {
                let numbers = named.iter().filter_map(|name| name.strip_prefix("mlx5_")?.parse::<u8>().ok());
                (0..=numbers.max().unwrap_or(0)).map(|number| format!("mlx5_{number}")).collect()
            }
        };
        let is_device = |name: &str| devices.iter().any(|device| device == name);
        for name in named.iter().filter(|name| !list.starts_with('=') && is_device(name)) {
            let mut unnamed = devices.iter().filter(|device| !named.contains(&device.as_str()));
            if let Some(other) = unnamed.find(|device| device.starts_with(name)) {
                report.add(&value.place, format!("`{name}` in NCCL_IB_HCA also matches {other}"));
            }
        }
    }
}
