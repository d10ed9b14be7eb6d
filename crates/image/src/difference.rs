//! What changed between two images.

use std::collections::{BTreeMap, BTreeSet};

use fabrun_doctor::Image;
use serde::Serialize;

use crate::packages::Contents;

const VARIABLE_PREFIXES: [&str; 8] = ["NCCL_", "FI_", "OFI_", "LD_", "UCX_", "OMPI_", "EFA_", "GDRCOPY_"];
/// Packages that bear on a collective's speed have one of these in their names.
const STACK_PACKAGES: [&str; 15] = [
    "nccl",
    "libfabric",
    "efa",
    "ibverbs",
    "mlx5",
    "rdma",
    "openmpi",
    "gdr",
    "cuda",
    "cudnn",
    "cublas",
    "torch",
    "triton",
    "ucx",
    "nvshmem",
];

#[derive(Serialize)]
pub struct Change {
    pub name: String,
    /// `None` where that image does not have it.
    pub old: Option<String>,
    pub new: Option<String>,
}

#[derive(Serialize)]
pub struct Difference {
    /// What each program loads.
    pub stack: Vec<Change>,
    pub variables: Vec<Change>,
    pub stack_packages: Vec<Change>,
    pub other_packages: Vec<Change>,
}

/// A name may have several values, as a package may in several environments.
type Facts = BTreeMap<String, BTreeSet<String>>;

fn gather(pairs: impl Iterator<Item = (String, String)>) -> Facts {
    pairs.fold(Facts::new(), |mut facts, (name, value)| {
        facts.entry(name).or_default().insert(value);
        facts
    })
}

/// An image's facts, so that only one image is in memory at a time.
pub struct Summary {
    stack: Facts,
    variables: Facts,
    packages: Facts,
}

impl Summary {
    pub fn of(image: &Image, contents: &Contents) -> Self {
        let stack = image.stack();
        let loaded = stack.programs.iter().flat_map(|program| {
            program
                .libraries()
                .map(|(role, library)| (format!("{}: {role}", program.name), library.describe()))
        });
        let variables = stack
            .variables()
            .filter(|(name, _)| VARIABLE_PREFIXES.iter().any(|prefix| name.starts_with(prefix)));
        let packages = contents.packages.iter().map(|package| {
            // The Python version in an environment's path is left out, so that an upgrade of it pairs up.
            let environment =
                package.environment.split("/lib/python").next().filter(|prefix| !prefix.is_empty());
            let within = environment.map(|prefix| format!(" in {prefix}")).unwrap_or_default();
            (format!("{} ({}{within})", package.name, package.kind), package.version.clone())
        });
        let system =
            contents.system.iter().map(|(id, version)| ("System".to_owned(), format!("{id} {version}")));
        Self {
            stack: gather(loaded.chain(system)),
            variables: gather(variables.map(|(name, value)| (name.to_owned(), value))),
            packages: gather(packages),
        }
    }

    pub fn compare(&self, new: &Self) -> Difference {
        let is_keyword = |word: &str| STACK_PACKAGES.iter().any(|keyword| word.starts_with(keyword));
        let is_of_stack = |change: &Change| {
            let mut words = change.name.split(['-', ' ']);
            words.any(|word| is_keyword(word) || is_keyword(word.trim_start_matches("lib")))
        };
        let packages = changes(&self.packages, &new.packages);
        let (stack_packages, other_packages) = packages.into_iter().partition(is_of_stack);
        let stack = changes(&self.stack, &new.stack);
        let variables = changes(&self.variables, &new.variables);
        Difference { stack, variables, stack_packages, other_packages }
    }
}

fn changes(old: &Facts, new: &Facts) -> Vec<Change> {
    let value = |facts: &Facts, name: &String| {
        Some(Vec::from_iter(facts.get(name)?.iter().map(String::as_str)).join(", "))
    };
    let names: BTreeSet<_> =
        old.keys().chain(new.keys()).filter(|name| old.get(*name) != new.get(*name)).collect();
    let change = |name: &String| Change { name: name.clone(), old: value(old, name), new: value(new, name) };
    names.into_iter().map(change).collect()
}
