//! `type: image`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::problem::Problem;
use crate::task::PythonVersion;

/// A training image with the fabric's stack in it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(deny_unknown_fields)]
pub struct Image {
    /// `[REGISTRY/]NAME`, with no tag: the tag is a digest of what goes into the image.
    pub name: Option<String>,
    /// What it runs on, such as `p5.48xlarge`.
    pub machine: Option<String>,
    /// The network to build for. The default is the machine's.
    pub fabric: Option<ImageFabric>,
    /// `cuda` (the default), `ngc`, or an image of Debian or Ubuntu with its tag.
    pub base: Option<String>,
    /// The Python version of the image's virtual environment.
    pub python: Option<PythonVersion>,
    /// Keeps the base's own Python, PyTorch and NCCL. The default is true for NGC's images.
    pub use_base_python: Option<bool>,
    /// Python packages, each as `NAME==VERSION`.
    pub packages: Vec<String>,
    /// A folder with `pyproject.toml` and `uv.lock`.
    pub project: Option<String>,
    /// The folder that is copied to /workspace. The default is `project`.
    pub source: Option<String>,
    /// System packages.
    pub apt: Vec<String>,
    /// Shell commands, run after the packages are installed and before the source is copied.
    pub commands: Vec<String>,
    /// How the EFA installer is run.
    pub efa: EfaInstall,
    /// Whether to build nccl-tests, which needs `nvcc` in the base.
    pub nccl_tests: Option<bool>,
    /// Versions other than the known-good ones.
    pub versions: Versions,
    /// The SHA-256 of archives whose versions fabrun does not know, or that a mirror has packed anew.
    pub sha256: Digests,
    /// Where to download from, in place of the vendors' own servers.
    pub mirrors: Mirrors,
    /// Docker's network for the build, such as `host`.
    pub network: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ImageFabric {
    Efa,
    Infiniband,
    Roce,
    /// Google's RoCE, whose plugin comes from the host.
    Gib,
    None,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct EfaInstall {
    /// The default is `minimal` on NGC's images, which have an MPI, and `full` elsewhere.
    pub mode: Option<EfaMode>,
    /// Installs the debug packages too.
    pub debug: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum EfaMode {
    /// With AWS's Open MPI.
    Full,
    /// Only rdma-core, libfabric and the NCCL plugin.
    Minimal,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Versions {
    /// For `base: cuda`.
    pub cuda: Option<String>,
    /// For `base: ngc`, such as `25.10`.
    pub ngc: Option<String>,
    pub efa_installer: Option<String>,
    pub nccl: Option<String>,
    pub nccl_tests: Option<String>,
    pub gdrcopy: Option<String>,
    pub uv: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Digests {
    pub efa_installer: Option<String>,
    pub nccl_tests: Option<String>,
    pub gdrcopy: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Mirrors {
    /// In place of `https://efa-installer.amazonaws.com`.
    pub efa_installer: Option<String>,
    /// In place of `https://github.com`.
    pub github: Option<String>,
    /// In place of `https://pypi.org/simple`.
    pub pypi: Option<String>,
}

/// Whether a task's `image` is the path of an image file, and not an image's name.
pub fn names_image_file(image: &str) -> bool {
    image.ends_with(".yml") || image.ends_with(".yaml")
}

fn is_made_of(text: &str, symbols: &str) -> bool {
    !text.is_empty()
        && !text.starts_with('-')
        && text.chars().all(|next| next.is_ascii_alphanumeric() || symbols.contains(next))
}

fn is_repository(name: &str) -> bool {
    is_made_of(name, "._-/:")
        && name == name.to_lowercase()
        && is_made_of(name.rsplit('/').next().unwrap_or_default(), "._-")
        && !name.starts_with(['.', '/'])
}

fn is_requirement(text: &str) -> bool {
    text.starts_with(|first: char| first.is_ascii_alphanumeric())
        && text.chars().all(|next| next.is_ascii_graphic() || next == ' ')
        && !text.contains("<<")
}

fn is_pinned(requirement: &str) -> bool {
    let text = requirement.split(';').next().unwrap_or_default();
    if text.contains("git+") {
        let commit = text.split('#').next().and_then(|url| url.rsplit('@').next());
        return commit.is_some_and(|commit| commit.trim().len() == 40);
    }
    let version = text.split_once("==").map_or("", |(_, version)| version.trim());
    text.contains("://")
        || (version.starts_with(|first: char| first.is_ascii_digit()) && !version.contains('*'))
}

fn is_subfolder(path: &str) -> bool {
    is_made_of(path, "._-/ ") && !path.starts_with('/') && path.split('/').all(|part| part != "..")
}

fn is_sha256(digest: &str) -> bool {
    digest.len() == 64 && digest.bytes().all(|digit| digit.is_ascii_hexdigit())
}

fn is_plain_url(url: &str) -> bool {
    (url.starts_with("https://") || url.starts_with("http://")) && is_made_of(url, ":/._-~%+")
}

/// The key of the first value that is set and is not valid.
fn bad_key<'a>(values: &[(&'a str, &Option<String>)], is_valid: fn(&str) -> bool) -> Option<&'a str> {
    values.iter().find(|(_, value)| !value.as_deref().is_none_or(is_valid)).map(|(key, _)| *key)
}

/// The key of the first item that is not valid.
fn bad_item(key: &str, items: &[String], is_valid: fn(&str) -> bool) -> Option<String> {
    items.iter().position(|item| !is_valid(item)).map(|index| format!("{key}.{index}"))
}

impl Image {
    /// Keeps each value to the characters that its place in a Dockerfile allows.
    pub fn check(&self) -> Result<(), Problem> {
        let folders = [("project", &self.project), ("source", &self.source)];
        let digests = [
            ("sha256.efa_installer", &self.sha256.efa_installer),
            ("sha256.nccl_tests", &self.sha256.nccl_tests),
            ("sha256.gdrcopy", &self.sha256.gdrcopy),
        ];
        let mirrors = [
            ("mirrors.efa_installer", &self.mirrors.efa_installer),
            ("mirrors.github", &self.mirrors.github),
            ("mirrors.pypi", &self.mirrors.pypi),
        ];
        let fail = |key: &str, message: &str, fix: &str| Err(Problem::new(message, fix).at(key));
        if let Some(key) = bad_key(&[("name", &self.name)], is_repository) {
            fail(key, "this is not a repository's name", "write `[REGISTRY/]NAME` in lower case, with no tag")
        } else if let Some(key) = bad_key(&[("base", &self.base)], |base| is_made_of(base, "._-/:@")) {
            fail(key, "this is not an image's name", "write `cuda`, `ngc` or `NAME:TAG`")
        } else if let Some(key) = bad_key(&[("network", &self.network)], |name| is_made_of(name, "._-")) {
            fail(key, "this is not a network's name", "write `host`, or a Docker network")
        } else if let Some(key) = bad_item("apt", &self.apt, |name| is_made_of(name, ".+-:=~")) {
            fail(&key, "this is not a system package", "write one `NAME` or `NAME=VERSION` for each item")
        } else if let Some(key) = bad_item("packages", &self.packages, is_requirement) {
            fail(&key, "this is not a Python package", "write one `NAME==VERSION` for each item")
        } else if let Some(key) = bad_item("packages", &self.packages, is_pinned) {
            let fix = "write `NAME==VERSION` or a Git commit's hash, or lock a `project`";
            fail(&key, "this package is not pinned", fix)
        } else if let Some(key) = bad_key(&folders, is_subfolder) {
            let fix = "write a path below this file's folder, in letters, digits, spaces and `._-/`";
            fail(key, "this folder cannot be copied", fix)
        } else if let Some(key) = bad_key(&digests, is_sha256) {
            fail(key, "this is not a SHA-256", "write the 64 digits that `sha256sum` prints")
        } else if let Some(key) = bad_key(&mirrors, is_plain_url) {
            let fix = "write `https://HOST/PATH`, with no password, which the image would keep";
            fail(key, "this is not a plain address", fix)
        } else if self.project.is_some() && !self.packages.is_empty() {
            let fix = "add them to the project with `uv add`";
            fail("packages", "`packages` cannot be used with `project`", fix)
        } else {
            Ok(())
        }
    }
}
