//! Every choice about an image, made before a line of its Dockerfile is written.

use std::path::Path;

use fabrun_doctor::Target;
use fabrun_fabric::machines;
use fabrun_fabric::stack::{self, Version, known_good};
use fabrun_protocol::cloud::Fabric;
use fabrun_spec::{EfaMode, Image, ImageFabric, Problem};

use crate::digests::{Pinned, pin};
use crate::{python, versions};

const DEFAULT_NAME: &str = "fabrun-image";

pub struct Recipe {
    pub(crate) file: Image,
    pub(crate) base: String,
    pub(crate) is_ngc: bool,
    pub(crate) fabric: ImageFabric,
    pub(crate) is_arm: bool,
    pub(crate) python: Python,
    pub(crate) has_local_packages: bool,
    pub(crate) uv: Version,
    /// Unset where the base's stays, or the image is not for GPUs.
    pub(crate) nccl: Option<Nccl>,
    pub(crate) nccl_tests: Option<Pinned>,
    pub(crate) efa: Option<Efa>,
    /// What the built image is audited for.
    pub target: Target,
    pub notes: Vec<String>,
}

#[derive(PartialEq, Eq)]
pub enum Python {
    OfBase,
    /// A virtual environment of this version, or of the system's.
    Environment(Option<String>),
}

pub struct Nccl {
    pub version: Version,
    /// CUDA's major version.
    pub cuda: u32,
    /// Whether it is known to work in place of the version that the packages ask for.
    pub overrides: bool,
}

pub struct Efa {
    pub installer: Version,
    pub plugin: Option<Version>,
    pub mode: EfaMode,
    pub sha256: String,
    pub gdrcopy: Pinned,
}

impl Recipe {
    /// `folder` is the file's, where its paths start.
    pub fn new(file: Image, folder: &Path) -> Result<Self, Problem> {
        file.check()?;
        let (mut notes, good, wanted) = (Vec::new(), known_good(), &file.versions);
        let (fabric, target) = choose_fabric(&file)?;
        let gpu = file.machine.as_deref().and_then(machines::named).map(|machine| machine.gpu.as_str());
        let own_base = file.base.as_deref().filter(|base| !matches!(*base, "cuda" | "ngc"));
        if let Some(base) = own_base {
            check_pinned(base)?;
            check_cuda_image(base, &file)?;
        }
        let is_ngc = file.base.as_deref().is_some_and(|base| {
            base == "ngc" || (base.starts_with("nvcr.io/nvidia/") && !base.contains("/cuda"))
        });
        let keeps_python = file.use_base_python.unwrap_or(is_ngc);
        refuse_unused(&file, fabric, keeps_python)?;

        let mut python_notes = Vec::new();
        let needs = python::needs(&file, folder, &mut python_notes)?;
        let demand = needs.nccl.filter(|_| !keeps_python);
        if keeps_python && needs.torch.is_some() && file.project.is_none() {
            let fix = "remove `torch`, or use `base: cuda`";
            return Err(Problem::new("this would replace the base's own PyTorch", fix).at("packages"));
        }
        let has_other_source = file.project.is_some() && file.source.is_some() && file.source != file.project;
        if needs.has_local_packages && has_other_source {
            let message = "the project's own packages are installed from its folder";
            return Err(Problem::new(message, "remove `source`").at("source"));
        }
        let base_cuda = own_base
            .and_then(|base| Version::parse(base.rsplit_once("cuda")?.1.trim_start_matches([':', '-'])));
        let is_for_gpus = own_base.is_none()
            || is_ngc
            || base_cuda.is_some()
            || fabric != ImageFabric::None
            || file.machine.is_some()
            || wanted.nccl.is_some()
            || file.nccl_tests == Some(true);
        let cuda = versions::cuda(wanted, base_cuda, demand.as_ref(), gpu, &mut notes)?;
        let mut nccl = None;
        if is_for_gpus && !keeps_python {
            notes.extend(python_notes);
            let version = versions::nccl(wanted, cuda, demand.as_ref(), file.project.is_some(), &mut notes)?;
            versions::check_gpu(gpu, version, needs.torch)?;
            let overrides = demand.is_some_and(|demand| demand.is_exact);
            nccl = Some(Nccl { version, cuda: cuda.0, overrides });
        }
        let base = match own_base {
            Some(base) => base.to_owned(),
            None if is_ngc => format!("nvcr.io/nvidia/pytorch:{}-py3", versions::ngc(wanted, &mut notes)?),
            None if cuda < Version(12, 5, 1) => format!("nvcr.io/nvidia/cuda:{cuda}-devel-ubuntu22.04"),
            None => format!("nvcr.io/nvidia/cuda:{cuda}-devel-ubuntu24.04"),
        };
        let mut efa = None;
        if fabric == ImageFabric::Efa {
            let nccl_version = nccl.as_ref().map(|nccl| nccl.version);
            let installer = versions::installer(wanted, nccl_version, file.efa.debug, &mut notes)?;
            let sha256 = pin("efa_installer", installer, &file.sha256.efa_installer)?.sha256;
            let gdrcopy = versions::free("gdrcopy", &wanted.gdrcopy, good.gdrcopy, &mut notes)?;
            efa = Some(Efa {
                installer,
                plugin: stack::installer(installer).and_then(|installer| installer.ofi),
                mode: file.efa.mode.unwrap_or(if is_ngc { EfaMode::Minimal } else { EfaMode::Full }),
                sha256,
                gdrcopy: pin("gdrcopy", gdrcopy, &file.sha256.gdrcopy)?,
            });
        }
        let python = match &file.python {
            _ if keeps_python => Python::OfBase,
            Some(version) => Python::Environment(Some(version.to_string())),
            None => Python::Environment(own_base.is_none().then(|| good.python.clone())),
        };
        let tests = versions::free("nccl_tests", &wanted.nccl_tests, good.nccl_tests, &mut notes)?;
        let has_tests = file.nccl_tests.unwrap_or(is_for_gpus);
        Ok(Self {
            base,
            is_ngc,
            fabric,
            is_arm: gpu == Some("GB200"),
            python,
            has_local_packages: needs.has_local_packages,
            uv: versions::free("uv", &wanted.uv, good.uv, &mut notes)?,
            nccl,
            nccl_tests: has_tests.then(|| pin("nccl_tests", tests, &file.sha256.nccl_tests)).transpose()?,
            efa,
            target,
            notes,
            file,
        })
    }

    pub fn name(&self) -> &str {
        self.file.name.as_deref().unwrap_or(DEFAULT_NAME)
    }

    /// Whether its name leads anywhere that other machines could pull it from.
    pub fn has_registry(&self) -> bool {
        self.name().contains('/')
    }

    pub(crate) fn platform(&self) -> &'static str {
        if self.is_arm { "linux/arm64" } else { "linux/amd64" }
    }

    pub(crate) fn source(&self) -> Option<&str> {
        self.file.source.as_deref().or(self.file.project.as_deref())
    }
}

fn word(fabric: ImageFabric) -> String {
    format!("{fabric:?}").to_lowercase()
}

fn choose_fabric(file: &Image) -> Result<(ImageFabric, Target), Problem> {
    let machine =
        file.machine.as_deref().map(Target::parse).transpose().map_err(|problem| problem.at("machine"))?;
    let native = machine.as_ref().map(|machine| match machine.fabric {
        _ if machine.has_gib() => ImageFabric::Gib,
        Some(Fabric::Efa) => ImageFabric::Efa,
        Some(Fabric::Infiniband) => ImageFabric::Infiniband,
        Some(Fabric::Roce) => ImageFabric::Roce,
        Some(Fabric::Tcpx | Fabric::Tcpxo) | None => ImageFabric::None,
    });
    let fabric = file.fabric.or(native).unwrap_or(ImageFabric::None);
    // Google's NICs also work as plain RoCE, and any machine works with no fabric.
    let is_possible = |native| {
        fabric == native
            || fabric == ImageFabric::None
            || (native, fabric) == (ImageFabric::Gib, ImageFabric::Roce)
    };
    if let Some((name, native)) = file.machine.as_ref().zip(native)
        && !is_possible(native)
    {
        let fix = format!("the nearest set that works has `fabric: {}`", word(native));
        return Err(Problem::new(format!("{name} has no {}", word(fabric)), fix).at("fabric"));
    }
    let any_with = |fabric| Target { fabric: Some(fabric), ..Target::default() };
    let target = match fabric {
        ImageFabric::None => Target { fabric: None, lacks_rdma: true, ..machine.unwrap_or_default() },
        ImageFabric::Gib => machine.or_else(|| Target::named("a4-highgpu-8g")).unwrap_or_default(),
        ImageFabric::Efa => machine.unwrap_or(any_with(Fabric::Efa)),
        ImageFabric::Infiniband => machine.unwrap_or(any_with(Fabric::Infiniband)),
        ImageFabric::Roce => machine.unwrap_or(any_with(Fabric::Roce)),
    };
    Ok((fabric, target))
}

fn check_pinned(base: &str) -> Result<(), Problem> {
    let tag = base.rsplit('/').next().and_then(|name| name.split_once(':')).map(|(_, tag)| tag);
    if tag.is_some_and(|tag| !matches!(tag, "latest" | "")) {
        return Ok(());
    }
    let fix = "name a version or a digest; the nearest set that works has `base: cuda`";
    Err(Problem::new(format!("`{base}` is whatever was pushed last"), fix).at("base"))
}

/// The tags of NVIDIA's CUDA images say what is in them.
fn check_cuda_image(base: &str, file: &Image) -> Result<(), Problem> {
    let problem = match base.split_once("nvidia/cuda:").map(|(_, tag)| tag) {
        Some(tag) if !tag.contains("ubuntu") => Problem::new("this base has no apt", "use an Ubuntu one"),
        Some(tag) if !tag.contains("devel") && file.nccl_tests != Some(false) => Problem::new(
            "this base has no nvcc to build nccl-tests with",
            "use a `devel` one, or write `nccl_tests: false`",
        ),
        _ => return Ok(()),
    };
    Err(problem.at("base"))
}

/// Refuses a key that would change nothing, since that is most likely a mistake.
fn refuse_unused(file: &Image, fabric: ImageFabric, keeps_python: bool) -> Result<(), Problem> {
    let versions = &file.versions;
    let base = file.base.as_deref().unwrap_or("cuda");
    let is_efa = fabric == ImageFabric::Efa;
    let has_own_cuda = keeps_python || base == "ngc" || base.contains("nvidia/cuda:");
    let (only_efa, of_base) = ("it is only for EFA", "the base's own Python and NCCL are used");
    let unused = [
        ("versions.efa_installer", versions.efa_installer.is_some() && !is_efa, only_efa),
        ("versions.gdrcopy", versions.gdrcopy.is_some() && !is_efa, only_efa),
        ("efa", file.efa != Default::default() && !is_efa, only_efa),
        ("versions.ngc", versions.ngc.is_some() && base != "ngc", "it is only for `base: ngc`"),
        ("versions.cuda", versions.cuda.is_some() && has_own_cuda, "the base has its own CUDA"),
        ("versions.nccl", versions.nccl.is_some() && keeps_python, of_base),
        ("python", file.python.is_some() && keeps_python, of_base),
        ("use_base_python", keeps_python && base == "cuda", "`base: cuda` has no Python"),
    ];
    let Some((key, _, why)) = unused.into_iter().find(|(_, is_unused, _)| *is_unused) else { return Ok(()) };
    Err(Problem::new(format!("`{key}` does not apply here: {why}"), "remove it").at(key))
}
