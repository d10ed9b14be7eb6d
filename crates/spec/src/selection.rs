//! What to rent: the keys that fleets and tasks share for that, and how two sets of them combine.

use serde::{Deserialize, Serialize};

use crate::fleet::Fleet;
use crate::problem::Problem;
use crate::profile::{Backend, SpotPolicy};
use crate::resources::Resources;
use crate::task::Task;

/// Whatever is unset allows anything.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(default)]
pub struct Selection {
    pub backends: Option<Vec<Backend>>,
    pub regions: Option<Vec<String>>,
    pub availability_zones: Option<Vec<String>>,
    pub instance_types: Option<Vec<String>>,
    pub reservation: Option<String>,
    pub spot_policy: Option<SpotPolicy>,
    pub max_price: Option<f64>,
    /// A machine must satisfy each of these.
    pub resources: Vec<Resources>,
}

/// Whether `name` is in a list of regions, zones or machines, where no list allows all.
pub fn is_allowed(list: &Option<Vec<String>>, name: &str) -> bool {
    list.as_ref().is_none_or(|list| list.iter().any(|item| item.eq_ignore_ascii_case(name)))
}

/// Fleets and profiles spell these keys alike.
macro_rules! selection_of {
    ($keys:expr, $resources:expr) => {
        Selection {
            backends: $keys.backends.clone(),
            regions: $keys.regions.clone(),
            availability_zones: $keys.availability_zones.clone(),
            instance_types: $keys.instance_types.clone(),
            reservation: $keys.reservation.clone(),
            spot_policy: $keys.spot_policy,
            max_price: $keys.max_price,
            resources: $resources,
        }
    };
}

impl Fleet {
    pub fn selection(&self) -> Selection {
        selection_of!(self, self.resources.iter().cloned().collect())
    }
}

impl Task {
    pub fn selection(&self) -> Selection {
        selection_of!(self.profile, vec![self.resources.clone()])
    }
}

impl Selection {
    pub fn allows_backend(&self, backend: Backend) -> bool {
        self.backends.as_ref().is_none_or(|backends| backends.contains(&backend))
    }

    /// Whether only a machine with GPUs will do.
    pub fn needs_gpus(&self) -> bool {
        let counts = self.resources.iter().filter_map(|resources| resources.gpu.as_ref()?.count.min);
        counts.max().is_some_and(|count| count > 0)
    }

    /// The first key that only a rented machine can satisfy.
    pub fn cloud_key(&self) -> Option<&'static str> {
        let is_special = |policy| matches!(policy, SpotPolicy::Spot | SpotPolicy::FlexStart);
        [
            ("backends", !self.allows_backend(Backend::Remote)),
            ("regions", self.regions.is_some()),
            ("availability_zones", self.availability_zones.is_some()),
            ("instance_types", self.instance_types.is_some()),
            ("reservation", self.reservation.is_some()),
            ("spot_policy", self.spot_policy.is_some_and(is_special)),
        ]
        .into_iter()
        .find_map(|(key, is_set)| is_set.then_some(key))
    }

    /// What satisfies both, or the key on which they cannot agree.
    pub fn and(&self, other: &Self) -> Result<Self, Problem> {
        let names = |key, ours, others| common(key, ours, others, |a: &String, b| a.eq_ignore_ascii_case(b));
        let reservation = match (&self.reservation, &other.reservation) {
            (Some(ours), Some(others)) if ours != others => return Err(disagreement("reservation")),
            (ours, others) => ours.clone().or(others.clone()),
        };
        let spot_policy = match (self.spot_policy, other.spot_policy) {
            (policy, None) | (None, policy) => policy,
            (policy, Some(SpotPolicy::Auto)) | (Some(SpotPolicy::Auto), policy) => policy,
            (ours, others) if ours == others => ours,
            _ => return Err(disagreement("spot_policy")),
        };
        Ok(Self {
            backends: common("backends", &self.backends, &other.backends, PartialEq::eq)?,
            regions: names("regions", &self.regions, &other.regions)?,
            availability_zones: names(
                "availability_zones",
                &self.availability_zones,
                &other.availability_zones,
            )?,
            instance_types: names("instance_types", &self.instance_types, &other.instance_types)?,
            reservation,
            spot_policy,
            max_price: self.max_price.into_iter().chain(other.max_price).reduce(f64::min),
            resources: [&self.resources[..], &other.resources].concat(),
        })
    }
}

fn common<T: Clone>(
    key: &str,
    ours: &Option<Vec<T>>,
    others: &Option<Vec<T>>,
    is_same: impl Fn(&T, &T) -> bool,
) -> Result<Option<Vec<T>>, Problem> {
    let (Some(ours), Some(others)) = (ours, others) else { return Ok(ours.clone().or(others.clone())) };
    let both: Vec<_> =
        ours.iter().filter(|item| others.iter().any(|other| is_same(item, other))).cloned().collect();
    if both.is_empty() { Err(disagreement(key)) } else { Ok(Some(both)) }
}

fn disagreement(key: &str) -> Problem {
    Problem::new(format!("the fleet allows nothing that `{key}` asks for"), "change one of them").at(key)
}
