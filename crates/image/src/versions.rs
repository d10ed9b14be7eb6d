//! Chooses each version, and refuses those that cannot work with the nearest that can.

use fabrun_fabric::stack::{self, BAD_WITH_DEBUG, FIRST_WITH_PLUGIN, Installer, Version, known_good};
use fabrun_spec::{Problem, Versions};

use crate::python::Demand;

/// The first CUDA that compiles for each GPU.
const FIRST_CUDA: [(&str, Version); 3] =
    [("B200", Version(12, 8, 0)), ("GB200", Version(12, 8, 0)), ("B300", Version(12, 9, 0))];

/// `nearest` is what to write in place of the value at `key`.
fn refuse<T>(key: &str, message: String, nearest: String) -> Result<T, Problem> {
    let fix = format!("the nearest set that works has {nearest}");
    Err(Problem::new(message, fix).at(format!("versions.{key}")))
}

/// `good` is what to suggest in place of `latest` and the like.
fn written(key: &str, text: &Option<String>, good: Version) -> Result<Option<Version>, Problem> {
    let Some(text) = text else { return Ok(None) };
    let is_exact =
        |version: &Version| text.trim_start_matches('v').trim_end_matches("-1") == version.to_string();
    if let Some(version) = Version::parse(text).filter(is_exact) {
        return Ok(Some(version));
    }
    refuse(key, format!("`{}` is not one fixed version", text.escape_debug()), format!("`{key}: {good}`"))
}

/// Chooses the version of a part that is compatible with all the others.
pub fn free(
    key: &str,
    text: &Option<String>,
    good: Version,
    notes: &mut Vec<String>,
) -> Result<Version, Problem> {
    let version = written(key, text, good)?.unwrap_or(good);
    if version > good {
        notes.push(format!("{key} {version} is newer than fabrun's table, which has {good}"));
    }
    Ok(version)
}

pub fn ngc(versions: &Versions, notes: &mut Vec<String>) -> Result<String, Problem> {
    let good = &known_good().ngc;
    let release = versions.ngc.as_ref().unwrap_or(good);
    if !matches!(release.as_bytes(), [b'0'..=b'9', b'0'..=b'9', b'.', b'0'..=b'1', b'0'..=b'9'])
        || release[3..] > *"12"
    {
        let message = format!("`{}` is not a release, which is a year and a month", release.escape_debug());
        return refuse("ngc", message, format!("`ngc: \"{good}\"`"));
    }
    if release > good {
        notes.push(format!("NGC {release} is newer than fabrun's table, which has {good}"));
    }
    Ok(release.clone())
}

/// `of_base` is what the name of the user's own base says.
pub fn cuda(
    versions: &Versions,
    of_base: Option<Version>,
    demand: Option<&Demand>,
    gpu: Option<&str>,
    notes: &mut Vec<String>,
) -> Result<Version, Problem> {
    let all = &known_good().cuda;
    let nccl = versions.nccl.as_deref().and_then(Version::parse);
    let suits = |cuda: &&stack::Cuda| {
        demand
            .map_or(nccl.is_none_or(|nccl| nccl >= cuda.oldest_nccl), |demand| demand.cuda == cuda.version.0)
    };
    let good = all.iter().find(suits).unwrap_or(&all[0]).version;
    let given = versions.cuda.as_deref().and_then(Version::parse);
    let alike = all.iter().find(|cuda| given.is_some_and(|given| given.0 == cuda.version.0));
    let version =
        written("cuda", &versions.cuda, alike.map_or(good, |cuda| cuda.version))?.or(of_base).unwrap_or(good);
    let first = FIRST_CUDA.iter().find(|(name, _)| Some(*name) == gpu).filter(|(_, first)| version < *first);
    let why = match (demand.filter(|demand| demand.cuda != version.0), first) {
        (Some(demand), _) => {
            format!("{} is built for CUDA {}, and the image would have {version}", demand.by, demand.cuda)
        }
        (_, Some((gpu, first))) => format!("CUDA {version} does not know the {gpu}, which needs {first}"),
        _ if version.0 < 12 => format!("CUDA {version} is older than any NCCL that fabrun installs"),
        _ => {
            let newest = all[0].version;
            if version > newest {
                notes.push(format!("CUDA {version} is newer than fabrun's table, which has {newest}"));
            }
            return Ok(version);
        }
    };
    let mut known = all.iter().map(|cuda| cuda.version);
    let nearest = known.find(|known| demand.is_none() && known.0 == version.0.max(12)).unwrap_or(good);
    if of_base.is_none() {
        return refuse("cuda", why, format!("`cuda: {nearest}`"));
    }
    Err(Problem::new(why, format!("the nearest set that works has a base with CUDA {nearest}")).at("base"))
}

/// Blackwell came with NCCL 2.25 and PyTorch 2.7. PyPI's Arm wheels have had CUDA since 2.11.
pub fn check_gpu(gpu: Option<&str>, nccl: Version, torch: Option<Version>) -> Result<(), Problem> {
    let Some(gpu) = gpu.filter(|gpu| FIRST_CUDA.iter().any(|(name, _)| name == gpu)) else { return Ok(()) };
    let first = if gpu == "GB200" { Version(2, 11, 0) } else { Version(2, 7, 0) };
    if let Some(torch) = torch.filter(|torch| *torch < first) {
        let fix = format!("the nearest set that works has `torch=={first}`");
        let message = format!("PyPI's torch {torch} does not run on the {gpu}");
        return Err(Problem::new(message, fix).at("packages"));
    }
    if nccl < Version(2, 25, 1) {
        return refuse("nccl", format!("NCCL {nccl} does not know the {gpu}"), "`nccl: 2.25.1`".into());
    }
    Ok(())
}

/// A lock's own NCCL stays. PyTorch's gives way to a newer known-good one.
pub fn nccl(
    versions: &Versions,
    cuda: Version,
    demand: Option<&Demand>,
    is_locked: bool,
    notes: &mut Vec<String>,
) -> Result<Version, Problem> {
    let good = demand.map_or(known_good().nccl, |demand| {
        if is_locked { demand.nccl } else { demand.nccl.max(known_good().nccl) }
    });
    let version = written("nccl", &versions.nccl, good)?.unwrap_or(good);
    let oldest =
        known_good().cuda.iter().find(|known| known.version.0 == cuda.0).map(|known| known.oldest_nccl);
    if let Some(Demand { by, nccl, .. }) = demand.filter(|demand| version < demand.nccl) {
        return refuse("nccl", format!("{by} needs NCCL {nccl} or later"), format!("`nccl: {nccl}`"));
    }
    if let Some(oldest) = oldest.filter(|oldest| version < *oldest) {
        let message = format!("NCCL {version} is too old for CUDA {cuda}");
        return refuse("nccl", message, format!("`nccl: {oldest}`"));
    }
    let mut tested = stack::installers().iter().filter_map(|installer| installer.tested_nccl);
    if tested.all(|tested| tested.minor() < version.minor()) {
        notes.push(format!("NCCL {version} is newer than fabrun's table"));
    }
    Ok(version)
}

/// `nccl` is `None` where it is the base's.
pub fn installer(
    versions: &Versions,
    nccl: Option<Version>,
    has_debug: bool,
    notes: &mut Vec<String>,
) -> Result<Version, Problem> {
    let good = known_good().efa_installer;
    let version = written("efa_installer", &versions.efa_installer, good)?.unwrap_or(good);
    let fault = |installer: &Installer| match (installer.ofi, nccl) {
        (None, _) => Some(format!("has no NCCL plugin, as none before {FIRST_WITH_PLUGIN} has")),
        _ if has_debug && installer.version == BAD_WITH_DEBUG => Some("fails with its debug packages".into()),
        (Some(ofi), None)
            if stack::crashes(ofi, known_good().nccl) && versions.ngc.as_ref() > Some(&known_good().ngc) =>
        {
            Some(format!("ships aws-ofi-nccl {ofi}, which can crash under the NCCL of newer NGC images"))
        }
        (Some(ofi), Some(nccl)) if stack::crashes(ofi, nccl) => {
            Some(format!("ships aws-ofi-nccl {ofi}, which can crash under NCCL {nccl}"))
        }
        _ => None,
    };
    let all = stack::installers();
    let why = match stack::installer(version) {
        Some(installer) => fault(installer),
        None if all.iter().all(|known| known.version < version) => {
            notes.push(format!("EFA installer {version} is newer than fabrun's table, so the version of its plugin is not known"));
            None
        }
        None if version < all[0].version => fault(&all[0]),
        None => Some("is not a release".into()),
    };
    let Some(why) = why else { return Ok(version) };
    let next = all.iter().find(|other| other.version > version && fault(other).is_none());
    let nearest = next.map_or(good, |other| other.version);
    let beside = nccl.map(|nccl| format!(" with `nccl: {nccl}`")).unwrap_or_default();
    let message = format!("EFA installer {version} {why}");
    refuse("efa_installer", message, format!("`efa_installer: {nearest}`{beside}"))
}
