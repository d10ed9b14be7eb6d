//! A task's `slurm` and `kubernetes` keys. Each counts only on its own backend.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::grammar::{Duration, NoLongForm, Shorthand, shorthand};
use crate::problem::Problem;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SlurmOptions {
    pub account: Option<String>,
    /// One partition, or several joined by commas.
    pub partition: Option<String>,
    pub qos: Option<String>,
    /// The job's time limit. By default `max_duration`, or else the partition's.
    pub time: Option<SlurmTime>,
    pub reservation: Option<String>,
    /// Whether the job has its nodes to itself. By default, when it takes all their GPUs.
    pub exclusive: Option<bool>,
    /// By default the cluster's, in config.yml.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu_option: Option<GpuOption>,
    /// Other options of `sbatch`, each as `--name` or `--name=value`.
    pub directives: Vec<String>,
}

/// The option of `sbatch` that asks for GPUs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum GpuOption {
    GpusPerNode,
    Gres,
    /// Slurm does not count GPUs, so a job takes whole nodes.
    None,
}

/// A time as `sbatch --time` takes it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct SlurmTime(pub String);

impl SlurmTime {
    pub fn at_least(seconds: u64) -> Self {
        let minutes = seconds.div_ceil(60).max(1);
        Self(format!("{}-{:02}:{:02}:00", minutes / 1440, minutes / 60 % 24, minutes % 60))
    }
}

impl Shorthand for SlurmTime {
    const EXPECTED: &'static str = "a duration such as `4h`, or Slurm's `[DAYS-]HOURS:MINUTES:SECONDS`";
    type Long = NoLongForm;

    /// A bare number is minutes, as Slurm's users expect, and not seconds as elsewhere in the file.
    fn from_text(text: &str) -> Result<Self, Problem> {
        let clock = text.split_once('-').map_or(text.to_owned(), |(days, clock)| format!("{days}:{clock}"));
        let is_number = |part: &str| part.parse::<u16>().is_ok() && !part.starts_with('+');
        let most_parts = 3 + usize::from(text.contains('-'));
        if clock.split(':').all(is_number) && clock.split(':').count() <= most_parts {
            return Ok(Self(text.to_owned()));
        }
        let duration = Duration::from_text(text).ok().filter(|_| text.ends_with(char::is_alphabetic));
        duration
            .map(|duration| Self::at_least(duration.0))
            .ok_or_else(|| Self::not_understood(text, "a time limit"))
    }

    fn from_long(long: NoLongForm) -> Result<Self, Problem> {
        match long {}
    }
}

shorthand!(SlurmTime => "SlurmTime");

/// Options that would break the gang, its ranks or its logs, and what to use instead.
const OWN_DIRECTIVES: [(&str, &str); 8] = [
    ("nodes", "set `nodes`"),
    ("ntasks ntasks-per-node ntasks-per-gpu ntasks-per-socket ntasks-per-core", "set `launch`"),
    ("gpus gpus-per-node gpus-per-task gpus-per-socket gpu-bind", "set `resources.gpu`"),
    ("job-name", "set `name`"),
    ("output error input open-mode", "`fabrun logs` shows the output"),
    ("export export-file get-user-env chdir", "set `env` and `working_dir`"),
    ("container-image container-mounts container-env container-workdir", "set `image` and `volumes`"),
    ("requeue array wrap wait test-only parsable clusters no-kill help usage version", "remove it"),
];
/// Each is complete, although it starts one of the above. `sbatch` takes any other start as short for it.
const COMPLETE_NAMES: [&str; 1] = ["container"];

impl SlurmOptions {
    pub(crate) fn check(&self) -> Result<(), Problem> {
        let names = [
            ("account", &self.account),
            ("partition", &self.partition),
            ("qos", &self.qos),
            ("reservation", &self.reservation),
        ];
        for (key, name) in names.into_iter().filter_map(|(key, name)| Some((key, name.as_ref()?))) {
            check_slurm_name(name).map_err(|problem| problem.at(format!("slurm.{key}")))?;
        }
        for (index, directive) in self.directives.iter().enumerate() {
            check_directive(directive).map_err(|problem| problem.at(format!("slurm.directives.{index}")))?;
        }
        Ok(())
    }
}

pub fn check_slurm_name(name: &str) -> Result<(), Problem> {
    if name.is_empty() || name.contains(|character: char| character.is_whitespace() || character.is_control())
    {
        let fix = "write it with no spaces or line ends";
        return Err(Problem::new(format!("{name:?} is not a name in Slurm"), fix));
    }
    Ok(())
}

fn check_directive(directive: &str) -> Result<(), Problem> {
    if directive.contains(char::is_control) {
        let message = "a directive holds a line end or another control character";
        return Err(Problem::new(message, "write one to an item"));
    }
    let (flag, value) = directive.split_once('=').unwrap_or((directive, ""));
    let is_name = |name: &&str| {
        name.starts_with(|first: char| first.is_ascii_lowercase())
            && name.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '-' || letter == '_')
    };
    let Some(name) = flag.strip_prefix("--").filter(is_name) else {
        let fix = "write its long form with `=`, as in `--constraint=h100`";
        return Err(Problem::new(format!("`{directive}` is not an option of sbatch"), fix));
    };
    let is_meant =
        |reserved: &str| reserved == name || (reserved.starts_with(name) && !COMPLETE_NAMES.contains(&name));
    let asks_for_gpus = name == "gres" && value.split(',').any(|kind| kind.split(':').next() == Some("gpu"));
    let reserved = OWN_DIRECTIVES.into_iter().find(|(names, _)| names.split(' ').any(is_meant));
    match reserved.map(|(_, fix)| fix).or(asks_for_gpus.then_some("set `resources.gpu`")) {
        Some(fix) => Err(Problem::new(format!("fabrun decides `{flag}` itself"), fix)),
        None => Ok(()),
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct KubernetesOptions {
    /// By default the one in config.yml, or else the context's.
    pub namespace: Option<String>,
    /// Kueue's local queue.
    pub queue: Option<String>,
    pub service_account: Option<String>,
    pub priority_class: Option<String>,
    pub node_selector: BTreeMap<String, String>,
    pub tolerations: Vec<Toleration>,
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    /// Limits for each pod, over those that fabrun works out, such as `rdma/ib: 8`. 0 leaves one out.
    pub resources: BTreeMap<String, String>,
    /// GKE's RDMA networks. By default those that the nodes offer, or `rdma-0` and up.
    pub rdma_networks: Option<Vec<String>>,
    /// ResourceClaimTemplates of the namespace, in place of the claims that fabrun makes for DRANET and IMEX.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resource_claims: Option<Vec<String>>,
    pub host_network: bool,
    /// Secrets of the namespace, whose keys become variables.
    pub secrets: Vec<String>,
    pub image_pull_secrets: Vec<String>,
    /// For how long some pods may hold nodes while others have none. The default is 5 minutes.
    pub gang_timeout: Option<Duration>,
    /// `false` starts Ray in a Job, even where KubeRay is installed.
    pub kuberay: Option<bool>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Toleration {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub operator: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub value: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub effect: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub toleration_seconds: Option<u32>,
}

/// It becomes part of a URL.
pub fn check_namespace(name: &str) -> Result<(), Problem> {
    let is_allowed = |letter: char| letter.is_ascii_lowercase() || letter.is_ascii_digit() || letter == '-';
    if !(1..=63).contains(&name.len()) || !name.chars().all(is_allowed) {
        let fix = "use lowercase letters, digits and `-`";
        return Err(Problem::new(format!("{name:?} is not a namespace"), fix));
    }
    Ok(())
}

pub(crate) fn check_namespace_at(key: &str, name: &Option<String>) -> Result<(), Problem> {
    name.as_deref().map_or(Ok(()), check_namespace).map_err(|problem| problem.at(key))
}

impl KubernetesOptions {
    pub(crate) fn check(&self) -> Result<(), Problem> {
        check_namespace_at("kubernetes.namespace", &self.namespace)?;
        if let Some(key) = self.labels.keys().find(|key| key.starts_with("fabrun/")) {
            return Err(Problem::new(format!("the label `{key}` is fabrun's own"), "rename it")
                .at("kubernetes.labels"));
        }
        if self.resources.contains_key("nvidia.com/gpu") {
            let fix = "set `resources.gpu`";
            return Err(Problem::new("GPUs are not asked for here", fix).at("kubernetes.resources"));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn times_are_slurms_or_durations() {
        for (written, meant) in [
            ("90", "90"),
            ("1-12", "1-12"),
            ("04:00:00", "04:00:00"),
            ("25h", "1-01:00:00"),
            ("61s", "0-00:02:00"),
        ] {
            assert_eq!(SlurmTime::from_text(written).unwrap().0, meant);
        }
        for wrong in ["", "1:2:3:4", "-1", "1\n2", "soon", "99999"] {
            assert!(SlurmTime::from_text(wrong).is_err(), "{wrong}");
        }
    }

    #[test]
    fn directives_that_would_break_the_gang_are_refused_even_when_shortened() {
        for allowed in
            ["--constraint=a&b", "--gres=nvme:1", "--comment=a b", "--hold", "--mem=0", "--wait-all-nodes=1"]
        {
            assert_eq!(check_directive(allowed), Ok(()));
        }
        for refused in ["--requeue", "--requ", "--gres=nvme:1,gpu:8", "-N2", "--mem 1G", "--nodes=3", "--"] {
            assert!(check_directive(refused).is_err(), "{refused}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn every_time_that_is_written_is_read_back(seconds in 0..100_000_000u64) {
            let time = SlurmTime::at_least(seconds);
            prop_assert_eq!(SlurmTime::from_text(&time.0), Ok(time));
        }

        #[test]
        fn no_directive_has_a_second_line(before in "--[a-z]{1,8}=[ -~]{0,8}", after in "[\r\n][ -~]{0,8}") {
            prop_assert!(check_directive(&(before + &after)).is_err());
        }
    }
}
