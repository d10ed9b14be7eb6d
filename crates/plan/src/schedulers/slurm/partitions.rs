//! Which partitions, and which type of GPU in them, a task goes to.

use std::collections::BTreeSet;

use fabrun_spec::{Gpu, GpuOption, Problem, Shorthand, SlurmCluster, Task};

use crate::schedulers::{gpu_names, gpus, is_named};

/// Nodes of one partition that have the same GPUs.
#[derive(Debug, Clone, PartialEq)]
pub struct NodeKind {
    pub partition: String,
    pub is_default: bool,
    pub gpu_type: Option<String>,
    pub gpus: u32,
}

impl NodeKind {
    pub const SINFO_FORMAT: &str = "--format=%P|%G";

    /// Reads lines such as `gpu*|gpu:h100:8(S:0-1),nvme:1`.
    pub fn parse_all(sinfo: &str) -> Vec<Self> {
        let mut kinds = Vec::new();
        for (partition, resources) in sinfo.lines().filter_map(|line| line.trim().split_once('|')) {
            let kind = |(gpu_type, gpus)| Self {
                partition: partition.trim_end_matches('*').to_owned(),
                is_default: partition.ends_with('*'),
                gpu_type,
                gpus,
            };
            let of_resource = |resource: &str| {
                let rest = resource.split('(').next()?.strip_prefix("gpu:")?;
                let (gpu_type, count) = rest
                    .rsplit_once(':')
                    .map_or((None, rest), |(kind, count)| (Some(kind.to_owned()), count));
                Some((gpu_type, count.parse().ok()?))
            };
            let found: Vec<_> = resources.split(',').filter_map(of_resource).collect();
            kinds.extend(found.is_empty().then_some((None, 0)).into_iter().chain(found).map(kind));
        }
        kinds
    }

    fn describe(&self) -> String {
        format!("{} has {}:{}", self.partition, self.gpu_type.as_deref().unwrap_or("gpu"), self.gpus)
    }
}

pub struct Choice {
    pub partitions: Option<String>,
    pub gpu_option: GpuOption,
    pub gpu_type: Option<String>,
    /// The most that any of the nodes has, if that is known.
    pub gpus_on_node: Option<u32>,
}

/// What config.yml says, as dstack reads it.
fn configured(task: &Task, cluster: &SlurmCluster) -> Result<Option<String>, Problem> {
    let Some(listed) = cluster.gpu_partitions.as_ref().filter(|_| gpus(task) > 0) else {
        let for_cpus =
            cluster.cpu_partitions.as_ref().filter(|partitions| gpus(task) == 0 && !partitions.is_empty());
        return Ok(for_cpus.map(|partitions| partitions.join(",")));
    };
    let names = gpu_names(task);
    let fits = |written: &str| {
        let own = Gpu::from_text(written).ok().and_then(|gpu| gpu.name).unwrap_or_default();
        names.is_empty() || own.iter().any(|own| is_named(own, names))
    };
    let fitting: Vec<_> =
        listed.iter().filter(|entry| fits(&entry.gpu)).flat_map(|entry| entry.partitions.clone()).collect();
    if fitting.is_empty() {
        let has: Vec<_> = listed.iter().map(|entry| entry.gpu.as_str()).collect();
        let (wanted, has) = (names.join(" or "), has.join(", "));
        let message = format!("`gpu_partitions` in config.yml has no {wanted}; it has {has}");
        return Err(Problem::new(message, "change `gpu`, or set `slurm.partition`").at("resources.gpu"));
    }
    Ok(Some(fitting.join(",")))
}

pub fn choose(task: &Task, cluster: &SlurmCluster, kinds: &[NodeKind]) -> Result<Choice, Problem> {
    let own = task.slurm.clone().unwrap_or_default();
    let directed = own.directives.iter().rev().find_map(|directive| directive.strip_prefix("--partition="));
    let zones = || task.profile.availability_zones.as_ref().map(|zones| zones.join(","));
    let mut partitions = match directed.map(str::to_owned).or(own.partition.clone()).or_else(zones) {
        Some(named) => Some(named),
        None => configured(task, cluster)?,
    };
    let is_chosen = |kind: &&NodeKind| {
        partitions.as_ref().is_none_or(|names| names.split(',').any(|name| name == kind.partition))
    };
    let chosen: Vec<_> = kinds.iter().filter(is_chosen).collect();
    let (wanted, names) = (gpus(task), gpu_names(task));
    let counts_none = !chosen.is_empty() && kinds.iter().all(|kind| kind.gpus == 0);
    let usual = if counts_none { GpuOption::None } else { GpuOption::GpusPerNode };
    let gpu_option = own.gpu_option.or(cluster.gpu_option).unwrap_or(usual);
    // A partition that `sinfo` does not show is left for `sbatch` to judge.
    if wanted == 0 || chosen.is_empty() || gpu_option == GpuOption::None {
        return Ok(Choice { partitions, gpu_option, gpu_type: None, gpus_on_node: None });
    }
    let is_model = |kind: &NodeKind| {
        names.is_empty() || kind.gpu_type.as_ref().is_none_or(|model| is_named(model, names))
    };
    // A site may call its GPUs anything, such as `tesla`. Then config.yml knows better.
    let trusts_config = cluster.gpu_partitions.is_some() && !chosen.iter().any(|kind| is_model(kind));
    let mut fitting = chosen.clone();
    fitting.retain(|kind| kind.gpus >= wanted && (trusts_config || is_model(kind)));
    let describe = |kinds: &[&NodeKind]| {
        Vec::from_iter(BTreeSet::from_iter(kinds.iter().map(|kind| kind.describe()))).join(", ")
    };
    if fitting.is_empty() {
        let asked = task.resources.gpu.as_ref().unwrap_or(&Gpu::ANY);
        let message = format!("no node fits `gpu: {asked}`: {}", describe(&chosen));
        let fix = "change `gpu` or `slurm.partition`; for GPUs that Slurm does not count, set `slurm.gpu_option: none`";
        return Err(Problem::new(message, fix).at("resources.gpu"));
    }
    if partitions.is_none() && fitting.iter().any(|kind| kind.is_default) {
        fitting.retain(|kind| kind.is_default);
    } else if partitions.is_none() {
        // Partitions differ in price and in being preempted, so that choice is the user's.
        if fitting.iter().any(|kind| kind.partition != fitting[0].partition) {
            let others = describe(&fitting);
            let message = format!("the default partition has no such GPUs, and several others do: {others}");
            return Err(Problem::new(message, "name one in `slurm.partition`").at("resources.gpu"));
        }
        partitions = Some(fitting[0].partition.clone());
    }
    let is_mixed = chosen.iter().any(|kind| kind.gpus > 0 && !is_model(kind));
    let gpu_type = fitting[0].gpu_type.clone().filter(|_| is_mixed && !trusts_config);
    Ok(Choice { partitions, gpu_option, gpu_type, gpus_on_node: fitting.iter().map(|kind| kind.gpus).max() })
}
