//! The hardware that a job is meant for: what the user says, or else what the job itself shows.

use fabrun_fabric::machines;
use fabrun_protocol::cloud::Fabric;
use fabrun_spec::Problem;

use crate::environment::Environment;

#[derive(Debug, Clone, Default)]
pub struct Target {
    /// The machine's type, if that is known.
    pub name: Option<String>,
    pub fabric: Option<Fabric>,
    /// Set where the fabric is only guessed from the job's variables or files.
    pub is_guessed: bool,
    /// Set where there is known to be no RDMA, as with Google's TCPX.
    pub lacks_rdma: bool,
    pub gpus: Option<u32>,
    pub nics: Option<u32>,
    pub has_nvls: Option<bool>,
}

const FABRICS: [(&str, Fabric); 3] =
    [("efa", Fabric::Efa), ("infiniband", Fabric::Infiniband), ("roce", Fabric::Roce)];

impl Target {
    pub fn parse(name: &str) -> Result<Self, Problem> {
        Self::named(name).ok_or_else(|| {
            let machines = machines::all().iter().map(|machine| machine.name.as_str());
            let names: Vec<_> = machines.chain(FABRICS.map(|(name, _)| name)).collect();
            let fix = fabrun_spec::did_you_mean(name, names.iter().copied())
                .unwrap_or_else(|| format!("use a size of g5, g6 or g6e, or one of: {}", names.join(", ")));
            Problem::new(format!("the machine `{name}` is not known"), fix)
        })
    }

    pub fn named(name: &str) -> Option<Self> {
        let name = name.to_lowercase();
        // SageMaker's name for an instance type.
        let name = name.trim_start_matches("ml.");
        if let Some((_, fabric)) = FABRICS.iter().find(|(known, _)| *known == name) {
            return Some(Self { fabric: Some(*fabric), ..Self::default() });
        }
        let (fabric, gpus, nics, has_nvls) = match machines::named(name) {
            Some(machine) => (machine.fabric, machine.gpus, machine.nics, machine.nvls),
            None => {
                let (family, size) = name.strip_suffix("xlarge")?.split_once('.')?;
                let (gpus, wide_nics) = match size {
                    _ if !matches!(family, "g5" | "g6" | "g6e") => return None,
                    "" | "2" | "4" => (1, 0),
                    "8" | "16" => (1, 1),
                    "12" => (4, 1),
                    "24" => (4, 2),
                    "48" => (8, 4),
                    _ => return None,
                };
                let nics = if family == "g6e" { wide_nics } else { wide_nics.min(1) };
                ((nics > 0).then_some(Fabric::Efa), gpus, nics, false)
            }
        };
        Some(Self {
            name: Some(name.to_owned()),
            fabric,
            is_guessed: false,
            lacks_rdma: fabric.is_none(),
            gpus: Some(gpus),
            nics: Some(nics),
            has_nvls: Some(has_nvls),
        })
    }

    pub fn is(&self, fabric: Fabric) -> bool {
        self.fabric == Some(fabric)
    }

    pub fn is_family(&self, prefixes: &[&str]) -> bool {
        self.name.as_ref().is_some_and(|name| prefixes.iter().any(|prefix| name.starts_with(prefix)))
    }

    /// Google's RoCE machines, whose plugin and verbs libraries come from the host.
    pub fn has_gib(&self) -> bool {
        self.is_family(&["a3-ultra", "a4"])
    }

    pub fn guess(&mut self, fabric: Fabric) {
        if self.fabric.is_none() && !self.lacks_rdma {
            (self.fabric, self.is_guessed) = (Some(fabric), true);
        }
    }

    pub fn guess_from(&mut self, environment: &Environment) {
        for (name, value) in environment.exported() {
            let is_tcpx = name.starts_with("NCCL_GPUDIRECTTCPX") || name.starts_with("NCCL_FASTRAK");
            if is_tcpx || (name == "LD_LIBRARY_PATH" && value.contains("/tcpx")) {
                self.lacks_rdma |= self.fabric.is_none();
            } else if name.starts_with("FI_EFA_")
                || (name == "FI_PROVIDER" && value == "efa")
                || (name == "NCCL_NET" && value.ends_with("Libfabric"))
                || (name == "LD_LIBRARY_PATH" && value.contains("/opt/amazon/"))
            {
                self.guess(Fabric::Efa);
            }
        }
    }
}
