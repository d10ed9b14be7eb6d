//! What an image's Python packages say of the NCCL and CUDA that they need.

use std::path::Path;

use fabrun_fabric::stack::{self, Version};
use fabrun_spec::{Image, Problem};
use serde::Deserialize;

/// The NCCL wheel that PyTorch asks for.
#[derive(Debug, Clone)]
pub struct Demand {
    /// Such as `torch 2.9.1`.
    pub by: String,
    /// The major version.
    pub cuda: u32,
    pub nccl: Version,
    /// False for a PyTorch that is newer than the table, which may need more.
    pub is_exact: bool,
}

pub fn wheel_name(cuda: u32) -> String {
    format!("nvidia-nccl-cu{cuda}")
}

/// The name and the version in `Name[extra]==1.2; marker`.
fn pin(requirement: &str) -> Option<(String, &str)> {
    let (name, version) = requirement.split(';').next()?.split_once("==")?;
    Some((normalised(name), version.trim()))
}

/// The name that a requirement starts with, as a lock spells it.
fn normalised(requirement: &str) -> String {
    let mut parts =
        requirement.trim().split(|next: char| !next.is_ascii_alphanumeric() && !"._-".contains(next));
    parts.next().unwrap_or_default().to_lowercase().replace(['_', '.'], "-")
}

#[derive(Default)]
pub struct Needs {
    pub nccl: Option<Demand>,
    pub torch: Option<Version>,
    /// Whether the project has packages that are installed from its own source.
    pub has_local_packages: bool,
}

/// `folder` is the image file's.
pub fn needs(image: &Image, folder: &Path, notes: &mut Vec<String>) -> Result<Needs, Problem> {
    if let Some(project) = &image.project {
        return of_lock(&folder.join(project), notes).map_err(|problem| problem.at("project"));
    }
    let pins: Vec<_> = image.packages.iter().map(|package| pin(package)).collect();
    let is_nccl = |(name, _): &(String, &str)| name.starts_with("nvidia-nccl");
    if let Some(index) = pins.iter().position(|pin| pin.as_ref().is_some_and(is_nccl)) {
        let message = "the image has one NCCL, which is not a package of its own";
        return Err(Problem::new(message, "set `versions.nccl`").at(format!("packages.{index}")));
    }
    let torch_pin = pins.iter().flatten().find(|(name, _)| name == "torch");
    let torch = torch_pin.and_then(|(_, version)| Version::parse(version));
    let table = stack::pytorch();
    let nearest = torch.map(|torch| table.iter().rfind(|known| known.version <= torch).unwrap_or(&table[0]));
    let demand = torch.zip(nearest).map(|(torch, known)| Demand {
        by: format!("torch {torch}"),
        cuda: known.cuda,
        nccl: known.nccl,
        is_exact: torch <= table[table.len() - 1].version,
    });
    if let Some(Demand { by, .. }) =
        demand.as_ref().filter(|demand| !demand.is_exact && image.versions.nccl.is_none())
    {
        notes.push(format!("{by} is newer than fabrun's table; if the build finds that it needs another NCCL, set `versions.nccl` to that"));
    }
    Ok(Needs { nccl: demand, torch, has_local_packages: false })
}

#[derive(Deserialize)]
struct Lock {
    #[serde(default)]
    package: Vec<Locked>,
}

#[derive(Deserialize)]
struct Locked {
    name: String,
    version: Option<String>,
    #[serde(default)]
    source: toml::Table,
}

fn of_lock(project: &Path, notes: &mut Vec<String>) -> Result<Needs, Problem> {
    let read = |name: &str, fix: &str| {
        let path = project.join(name);
        std::fs::read_to_string(&path)
            .map_err(|error| Problem::new(format!("cannot read {}: {error}", path.display()), fix))
    };
    let relock = "run `uv lock` there";
    let manifest: toml::Table =
        toml::from_str(&read("pyproject.toml", "name the folder that has it")?).unwrap_or_default();
    let lock: Lock = toml::from_str(&read("uv.lock", relock)?)
        .map_err(|error| Problem::new(format!("its uv.lock is damaged: {}", error.message()), relock))?;
    let locked = |name: &str| lock.package.iter().find(|package| package.name == name);
    let listed = manifest.get("project").and_then(|project| project.get("dependencies")?.as_array());
    let requirements = listed.into_iter().flatten().filter_map(toml::Value::as_str);
    // One with a marker may be for another platform.
    for requirement in requirements.filter(|text| !text.contains(';')) {
        let name = normalised(requirement);
        let found = locked(&name).map(|package| package.version.as_deref().and_then(Version::parse));
        let pinned = pin(requirement)
            .and_then(|(_, version)| Version::parse(version).filter(|_| !version.contains('*')));
        let is_pinned_once =
            pinned.is_some() && lock.package.iter().filter(|package| package.name == name).count() == 1;
        if found.is_none_or(|version| is_pinned_once && version != pinned) {
            let message = format!("its uv.lock is out of date for `{}`", requirement.escape_debug());
            return Err(Problem::new(message, relock));
        }
    }
    let demand = |package: &Locked| {
        let cuda = package.name.strip_prefix("nvidia-nccl-cu")?.parse().ok()?;
        let nccl = Version::parse(package.version.as_ref()?)?;
        Some(Demand { by: "uv.lock".into(), cuda, nccl, is_exact: true })
    };
    let mut demands: Vec<_> = lock.package.iter().filter_map(demand).collect();
    demands.sort_by_key(|demand| (demand.cuda, demand.nccl));
    if let [_, .., Demand { nccl, cuda, .. }] = &demands[..] {
        notes.push(format!("uv.lock has several NCCLs, so the newest counts: {nccl} for CUDA {cuda}"));
    }
    let is_local = |package: &Locked| {
        ["editable", "directory", "path"].iter().any(|kind| package.source.contains_key(*kind))
    };
    Ok(Needs {
        nccl: demands.pop(),
        torch: locked("torch").and_then(|torch| Version::parse(torch.version.as_ref()?)),
        has_local_packages: lock.package.iter().any(is_local),
    })
}
