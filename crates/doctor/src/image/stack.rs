//! The NCCL that each of an image's programs loads, and the plugins that this NCCL would find.

use fabrun_fabric::stack::Version;
use serde::Serialize;

use super::Image;
use super::elf::Elf;
use super::loader::{Opened, Process};
use super::tree::Node;
use crate::environment::Environment;
use crate::source::Place;
use crate::text::{contains_any, file_name};
use crate::trace::disk::within;

const VARIABLES: [&str; 4] = ["LD_LIBRARY_PATH", "LD_PRELOAD", "NCCL_NET_PLUGIN", "NCCL_TUNER_PLUGIN"];
/// For an NCCL whose version is not known.
const NEWEST: Version = Version(u32::MAX, 0, 0);
const MAX_PROGRAMS: usize = 16;

#[derive(Serialize)]
pub struct Stack {
    pub image: String,
    /// One for each PyTorch, then nccl-tests. An image with neither gets one generic program.
    pub programs: Vec<Program>,
    /// Every NCCL in the image, and every network plugin, loaded or not.
    pub nccl_files: Vec<Library>,
    pub plugin_files: Vec<Library>,
    #[serde(skip)]
    pub place: Place,
    #[serde(skip)]
    pub environment: Environment,
    /// Set where a mount, or a variable that is not known, may supply what the image lacks.
    #[serde(skip)]
    pub may_have_more: bool,
    /// Set where a file that is not read may change the variables, as a shell's start-up file may.
    #[serde(skip)]
    pub is_uncertain: bool,
    #[serde(skip)]
    pub tuner_files: Vec<Library>,
    #[serde(skip)]
    pub has_aws_libfabric: bool,
}

#[derive(Serialize)]
pub struct Program {
    pub name: &'static str,
    pub path: Option<String>,
    /// Set for a PyTorch that `python` does not find, where it finds another.
    #[serde(skip)]
    pub is_spare: bool,
    pub nccl: Option<Library>,
    pub network: Plugin,
    pub tuner: Plugin,
    pub libfabric: Option<Library>,
    /// What InfiniBand and RoCE need, and that is not found.
    #[serde(skip)]
    pub missing_verbs: Vec<&'static str>,
    /// The plugin that it would load with the image's own `LD_LIBRARY_PATH`, if it loads none now.
    #[serde(skip)]
    pub dropped_plugin: Option<Library>,
}

#[derive(Clone, Serialize)]
pub struct Library {
    pub path: String,
    pub version: Option<Version>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub found_by: Option<&'static str>,
    pub shadows: Vec<Library>,
    #[serde(skip)]
    pub elf: std::sync::Arc<Elf>,
}

#[derive(Default, Serialize)]
pub struct Plugin {
    pub loaded: Option<Library>,
    /// The names that NCCL gives to `dlopen`.
    pub tried: Vec<String>,
    /// Files that are found and do not load.
    pub broken: Vec<Broken>,
}

#[derive(Serialize)]
pub struct Broken {
    pub path: String,
    /// Empty if the file is no library at all.
    pub missing: Vec<String>,
}

impl Library {
    fn at(image: &Image, path: &str) -> Option<Self> {
        let (path, Node::Elf(elf)) = image.tree.find(path)? else { return None };
        let version = elf.ofi.or(elf.nccl);
        Some(Self { path: path.to_owned(), version, found_by: None, shadows: Vec::new(), elf: elf.clone() })
    }

    fn loaded(image: &Image, process: &Process<'_>, index: usize) -> Option<Self> {
        let object = &process.objects[index];
        let shadows = object.shadows.iter().filter_map(|path| Self::at(image, path)).collect();
        Some(Self { found_by: Some(object.found_by), shadows, ..Self::at(image, object.real_path)? })
    }

    /// Such as `aws-ofi-nccl 1.18.0 at /opt/...`.
    pub fn describe(&self) -> String {
        match (self.elf.ofi, self.elf.nccl) {
            (Some(version), _) => format!("aws-ofi-nccl {version} at {}", self.path),
            (_, Some(version)) => format!("{version} at {}", self.path),
            _ => self.path.clone(),
        }
    }

    /// How to make NCCL load it. `prefix` is what NCCL puts before a short name.
    pub fn how_to_choose(&self, variable: &str, prefix: &str) -> String {
        let (folder, name) = self.path.rsplit_once('/').unwrap_or_default();
        let stem = name.split(".so").next().unwrap_or_default();
        let choose = match stem.strip_prefix(prefix) {
            Some("") => format!("leave {variable} unset"),
            Some(short) => format!("set {variable}={}", short.trim_start_matches('-')),
            None => format!("set {variable}={stem}.so"),
        };
        format!("{choose}, with {folder} in LD_LIBRARY_PATH or known to ldconfig")
    }

    /// What it is a build of, or else its file's name.
    pub fn project(&self) -> &str {
        match file_name(&self.path) {
            _ if self.elf.ofi.is_some() => "aws-ofi-nccl",
            _ if self.elf.nccl.is_some() => "nccl",
            name if name.starts_with("libfabric.") => "libfabric",
            name => name,
        }
    }

    pub fn is_ofi(&self) -> bool {
        self.elf.ofi.is_some() || self.elf.needed.iter().any(|name| name.starts_with("libfabric."))
    }
}

impl Program {
    /// What it loads, each under its role.
    pub fn libraries(&self) -> impl Iterator<Item = (&'static str, &Library)> {
        let roles = [
            ("NCCL", &self.nccl),
            ("Network", &self.network.loaded),
            ("Tuner", &self.tuner.loaded),
            ("libfabric", &self.libfabric),
        ];
        roles.into_iter().filter_map(|(role, library)| Some((role, library.as_ref()?)))
    }

    pub fn nccl_version(&self) -> Option<Version> {
        self.nccl.as_ref()?.elf.nccl
    }

    /// Whether `NCCL_NET_PLUGIN` is a path or a file's name, and this NCCL takes it for a short name.
    pub fn cannot_read(&self, name: &str) -> bool {
        let Some(nccl) = self.nccl_version() else { return false };
        let is_misread = name.contains('/') || (name.ends_with(".so") && nccl < Version(2, 21, 0));
        is_misread && mangles_paths(nccl) && self.network.loaded.is_none()
    }

    pub fn ofi_version(&self) -> Option<Version> {
        self.network.loaded.as_ref()?.elf.ofi
    }
}

impl Stack {
    /// `mounts` are the folders that the host supplies.
    pub fn resolve(image: &Image, environment: &Environment, mounts: &[String]) -> Self {
        let is_mounted = |path: &str| mounts.iter().any(|mount| within(path, mount).is_some());
        let values = || VARIABLES.iter().filter_map(|name| environment.get(name));
        let is_plugin = |path: &str, elf: &Elf| {
            !elf.network_interfaces.is_empty() || file_name(path).starts_with("libnccl-net")
        };
        let mut programs: Vec<_> =
            starts(image, environment).iter().map(|start| start.resolve(image, environment)).collect();
        programs.retain(|program| program.nccl.is_some() || program.path.is_none());
        if programs.is_empty() {
            programs.push(Start::Any.resolve(image, environment));
        }
        let mut nccl_files = libraries(image, |path, elf| elf.nccl.is_some() && !is_plugin(path, elf));
        // An environment may be links into a cache.
        for loaded in programs.iter().filter_map(|program| program.nccl.as_ref()) {
            if nccl_files.iter().all(|file| !std::sync::Arc::ptr_eq(&file.elf, &loaded.elf)) {
                nccl_files.extend(Library::at(image, &loaded.path).filter(|file| file.version.is_some()));
            }
        }
        Self {
            image: image.name.clone(),
            programs,
            nccl_files,
            tuner_files: libraries(image, |path, _| {
                file_name(path).starts_with("libnccl") && file_name(path).contains("tuner")
            }),
            is_uncertain: environment.may_have_more || environment.get("BASH_ENV").is_some(),
            plugin_files: libraries(image, is_plugin),
            place: image.place.clone(),
            environment: environment.clone(),
            may_have_more: values()
                .any(|value| value.known().is_none() || value.split([':', ',']).any(is_mounted))
                || ["/opt/amazon", "/usr/lib"].iter().any(|folder| {
                    is_mounted(folder) || mounts.iter().any(|mount| within(mount, folder).is_some())
                }),
            has_aws_libfabric: image.tree.find("/opt/amazon/efa").is_some(),
        }
    }

    /// With what the entry point and `nccl.conf` add.
    pub fn variables(&self) -> impl Iterator<Item = (&str, String)> {
        self.environment.exported().map(|(name, value)| (name, value.to_string()))
    }

    /// Whether another environment would give the same.
    pub fn holds_for(&self, other: &Environment) -> bool {
        VARIABLES.iter().all(|name| self.environment.string(name) == other.string(name))
    }
}

/// What package managers keep, and nothing loads.
pub fn is_cached(path: &str) -> bool {
    let caches =
        ["/.cache/pip/", "conda/pkgs/", "conda3/pkgs/", "forge3/pkgs/", "mamba/pkgs/", "/archive-v0/"];
    contains_any(path, &caches)
}

pub fn libraries(image: &Image, is_wanted: impl Fn(&str, &Elf) -> bool) -> Vec<Library> {
    let mut found = Vec::<Library>::new();
    for (path, node) in image.tree.under("") {
        if let Node::Elf(elf) = node
            && is_wanted(path, elf)
            && !is_cached(path)
            && found.len() < 100
            && !found.iter().any(|earlier| std::sync::Arc::ptr_eq(&earlier.elf, elf))
        {
            found.extend(Library::at(image, path));
        }
    }
    found
}

enum Start {
    PyTorch { package: String, is_spare: bool },
    Tests(String),
    Any,
}

fn starts(image: &Image, environment: &Environment) -> Vec<Start> {
    let paths = || image.tree.under("").map(|(path, _)| path).filter(|path| !is_cached(path));
    let folders = paths().map(|path| path.strip_suffix("/lib").unwrap_or(path));
    let mut packages: Vec<_> = folders.filter(|folder| folder.ends_with("/torch")).collect();
    packages.sort_unstable();
    packages.dedup();
    packages.retain(|folder| image.tree.find(&format!("{folder}/lib")).is_some());
    // The one that `python` finds is the one that trains.
    let named = image.entrypoint.iter().filter_map(|word| Some(word.rsplit_once("/python")?.0));
    let search_path: Vec<_> =
        named.chain(environment.string("PATH").unwrap_or_default().split(':')).collect();
    let rank = |package: &&str| {
        let prefix = package.split("/lib/python").next().unwrap_or_default();
        search_path
            .iter()
            .position(|folder| folder.strip_suffix("/bin") == Some(prefix))
            .unwrap_or(usize::MAX)
    };
    packages.sort_by_key(rank);
    let chosen = packages.first().map(rank).filter(|rank| *rank < usize::MAX);
    let start = |package: &&str| Start::PyTorch {
        package: (*package).to_owned(),
        is_spare: chosen.is_some_and(|chosen| rank(package) > chosen),
    };
    let tests = paths().find(|path| path.ends_with("/all_reduce_perf")).map(|path| Start::Tests(path.into()));
    packages.iter().take(MAX_PROGRAMS).map(start).chain(tests).collect()
}

impl Start {
    /// The process once it has NCCL, and NCCL's place in it.
    fn load<'a>(&self, image: &'a Image, environment: &'a Environment) -> (Process<'a>, Option<usize>) {
        let program = match self {
            Self::PyTorch { package, .. } => {
                package.split_once("/lib/python").map(|(prefix, _)| format!("{prefix}/bin/python3"))
            }
            Self::Tests(path) => Some(path.clone()),
            Self::Any => None,
        };
        let mut process = Process::start(image, environment, program.as_deref());
        let is_nccl = |elf: &Elf, path: &str| {
            elf.soname.as_deref().unwrap_or(file_name(path)).starts_with("libnccl.so")
        };
        let find = |process: &Process<'_>| {
            let objects = || process.objects.iter();
            objects()
                .position(|object| is_nccl(object.elf, object.real_path))
                .or_else(|| objects().position(|object| object.elf.nccl.is_some()))
        };
        match self {
            Self::PyTorch { package, .. } => {
                // `import torch` loads the first by hand, and the second through its extension.
                for library in ["libtorch_global_deps.so", "libtorch_cuda.so", "libtorch.so"] {
                    process.open(&format!("{package}/lib/{library}"), None);
                }
                // When that fails, it tries NVIDIA's wheels.
                let mut needed = process.objects.iter().flat_map(|object| &object.elf.needed);
                let needs_nccl = needed.any(|name| name == "libnccl.so.2");
                if needs_nccl && find(&process).is_none() {
                    process.open(&format!("{package}/../nvidia/nccl/lib/libnccl.so.2"), None);
                }
            }
            Self::Tests(_) => {}
            Self::Any => _ = process.open("libnccl.so.2", None),
        }
        let nccl = find(&process);
        (process, nccl)
    }

    fn resolve(&self, image: &Image, environment: &Environment) -> Program {
        let (mut process, caller) = self.load(image, environment);
        let version = caller.and_then(|index| process.objects[index].elf.nccl).unwrap_or(NEWEST);
        let names = network_names(environment.string("NCCL_NET_PLUGIN"), version);
        let network = open_plugin(image, &mut process, caller, names);
        let tuner_name = environment.string("NCCL_TUNER_PLUGIN").filter(|name| !name.is_empty());
        let mut tuner = open_plugin(image, &mut process, caller, tuner_names(tuner_name, version));
        tuner.loaded.take_if(|library| !has_tuner(library) && !library.path.contains("tuner"));
        if tuner.loaded.is_none() && version >= Version(2, 21, 0) && !is_off(tuner_name, version) {
            tuner.loaded = network.loaded.clone().filter(has_tuner).map(|library| Library {
                found_by: Some("the network plugin"),
                shadows: Vec::new(),
                ..library
            });
        }
        let libfabric =
            process.objects.iter().position(|object| file_name(object.real_path).starts_with("libfabric.so"));
        let mut missing_verbs = vec!["libibverbs.so.1", "libmlx5.so.1"];
        missing_verbs.retain(|name| !matches!(process.open(name, caller), Opened::Found(..)));
        let dropped_plugin =
            if network.loaded.is_none() { self.with_own_library_path(image, environment) } else { None };
        let (name, path) = match self {
            Self::PyTorch { package, .. } => ("PyTorch", Some(package.clone())),
            Self::Tests(path) => ("nccl-tests", Some(path.clone())),
            Self::Any => ("Any program", None),
        };
        Program {
            name,
            path,
            is_spare: matches!(self, Self::PyTorch { is_spare: true, .. }),
            nccl: caller.and_then(|index| Library::loaded(image, &process, index)),
            libfabric: libfabric.and_then(|index| Library::loaded(image, &process, index)),
            dropped_plugin,
            network,
            tuner,
            missing_verbs,
        }
    }

    fn with_own_library_path(&self, image: &Image, environment: &Environment) -> Option<Library> {
        let of_image = image.environment.get("LD_LIBRARY_PATH")?;
        environment.string("LD_LIBRARY_PATH").filter(|given| of_image != *given)?;
        let mut restored = environment.clone();
        restored.export("LD_LIBRARY_PATH", of_image.clone());
        self.resolve(image, &restored).network.loaded
    }
}

/// aws-ofi-nccl has had its tuner built in since 1.16.
fn has_tuner(library: &Library) -> bool {
    library.elf.has_tuner || library.elf.ofi >= Some(Version(1, 16, 0))
}

fn open_plugin(
    image: &Image,
    process: &mut Process<'_>,
    caller: Option<usize>,
    names: Vec<String>,
) -> Plugin {
    let mut plugin = Plugin::default();
    for name in names {
        let count = process.objects.len();
        match process.open(&name, caller) {
            Opened::Absent => {}
            Opened::Invalid(path) => plugin.broken.push(Broken { path, missing: Vec::new() }),
            Opened::Found(index, missing) if missing.is_empty() => {
                plugin.loaded = Library::loaded(image, process, index)
            }
            Opened::Found(index, missing) => {
                plugin.broken.push(Broken { path: process.objects[index].real_path.to_owned(), missing });
                process.objects.truncate(count);
            }
        }
        plugin.tried.push(name);
        if plugin.loaded.is_some() {
            break;
        }
    }
    plugin
}

fn is_off(setting: Option<&str>, nccl: Version) -> bool {
    nccl >= Version(2, 28, 0) && setting.is_some_and(|name| name.eq_ignore_ascii_case("none"))
}

/// Whether this NCCL wraps a path as it would a short name, so that the path is never found.
fn mangles_paths(nccl: Version) -> bool {
    nccl < Version(2, 21, 0) || (Version(2, 27, 0)..Version(2, 27, 5)).contains(&nccl)
}

/// How NCCL has read a plugin's name since 2.21.
fn names(prefix: &str, name: &str, nccl: Version) -> Vec<String> {
    let wrapped = format!("{prefix}-{name}.so");
    let is_file_name = name.starts_with("lib") && name.ends_with(".so");
    match nccl {
        _ if is_off(Some(name), nccl) => Vec::new(),
        _ if mangles_paths(nccl) => vec![if is_file_name { name.to_owned() } else { wrapped }],
        _ if is_file_name || name.contains('/') => vec![name.to_owned()],
        _ => vec![name.to_owned(), wrapped],
    }
}

fn network_names(setting: Option<&str>, nccl: Version) -> Vec<String> {
    match setting {
        Some("") if nccl >= Version(2, 27, 0) => Vec::new(),
        None | Some("") => vec!["libnccl-net.so".into()],
        Some(name) if nccl < Version(2, 21, 0) => vec![format!("libnccl-net-{name}.so")],
        Some(name) if nccl < Version(2, 27, 0) => names("libnccl-net", name, nccl),
        Some(list) => list.split(',').take(16).flat_map(|name| names("libnccl-net", name, nccl)).collect(),
    }
}

fn tuner_names(setting: Option<&str>, nccl: Version) -> Vec<String> {
    match setting {
        _ if nccl < Version(2, 19, 0) => Vec::new(),
        _ if nccl < Version(2, 21, 0) => setting.map(str::to_owned).into_iter().collect(),
        None => vec!["libnccl-tuner.so".into()],
        Some(name) => names("libnccl-tuner", name, nccl),
    }
}
