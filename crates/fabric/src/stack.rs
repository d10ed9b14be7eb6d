//! Which releases of the EFA stack and NCCL go together, from `data/stack.toml`.

use std::fmt;
use std::ops::RangeInclusive;
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Version(pub u32, pub u32, pub u32);

impl Version {
    /// The version at the start of `text`, as in `v2.27.5-1`, `1.13.2-aws` or `2.28`.
    pub fn parse(text: &str) -> Option<Self> {
        let text = text.strip_prefix('v').unwrap_or(text);
        let end = text.find(|next: char| !next.is_ascii_digit() && next != '.').unwrap_or(text.len());
        let mut numbers = text[..end].split('.').map(|number| number.parse().ok());
        Some(Self(numbers.next()??, numbers.next()??, numbers.next().flatten().unwrap_or(0)))
    }

    pub fn minor(self) -> (u32, u32) {
        (self.0, self.1)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}.{}.{}", self.0, self.1, self.2)
    }
}

impl TryFrom<String> for Version {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        Self::parse(&text).ok_or("this is not a version")
    }
}

impl From<Version> for String {
    fn from(version: Version) -> Self {
        version.to_string()
    }
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Installer {
    pub version: Version,
    pub ofi: Option<Version>,
    pub tested_nccl: Option<Version>,
}

#[derive(Deserialize)]
struct Interface {
    nccl: Version,
    oldest: u32,
    newest: u32,
}

#[derive(Debug, Deserialize)]
pub struct PyTorch {
    pub version: Version,
    /// The major version.
    pub cuda: u32,
    pub nccl: Version,
}

#[derive(Debug, Deserialize)]
pub struct Cuda {
    pub version: Version,
    pub oldest_nccl: Version,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct KnownGood {
    pub cuda: Vec<Cuda>,
    pub ngc: String,
    pub python: String,
    pub efa_installer: Version,
    pub nccl: Version,
    pub nccl_tests: Version,
    pub gdrcopy: Version,
    pub uv: Version,
}

#[derive(Deserialize)]
struct Table {
    known_good: KnownGood,
    pytorch: Vec<PyTorch>,
    installers: Vec<Installer>,
    interfaces: Vec<Interface>,
}

static TABLE: LazyLock<Table> =
    LazyLock::new(|| toml::from_str(include_str!("../data/stack.toml")).expect("a test reads the table"));

pub const FIRST_WITH_PLUGIN: Version = Version(1, 38, 0);
/// From here on, the installer takes any image with NVIDIA's entry point for an NGC one.
pub const FIRST_WITH_NGC_MODE: Version = Version(1, 48, 0);
/// Its debug packages are reported not to install.
pub const BAD_WITH_DEBUG: Version = Version(1, 40, 0);

pub fn known_good() -> &'static KnownGood {
    &TABLE.known_good
}

/// Oldest first.
pub fn pytorch() -> &'static [PyTorch] {
    &TABLE.pytorch
}

/// Whether this aws-ofi-nccl crashes this NCCL when libfabric fails to start.
pub fn crashes(ofi: Version, nccl: Version) -> bool {
    nccl >= Version(2, 28, 0) && ofi < Version(1, 17, 2)
}

/// Where this installer puts the plugin on Ubuntu, if `architecture` is what `uname -m` prints.
pub fn plugin_folder(installer: Version, architecture: &str) -> String {
    let ending =
        if installer < Version(1, 44, 0) { format!("/{architecture}-linux-gnu") } else { String::new() };
    format!("/opt/amazon/ofi-nccl/lib{ending}")
}

/// Oldest first.
pub fn installers() -> &'static [Installer] {
    &TABLE.installers
}

pub fn installer(version: Version) -> Option<&'static Installer> {
    installers().iter().find(|installer| installer.version == version)
}

/// The newest NCCL that any release of this minor version of aws-ofi-nccl was tested with.
pub fn tested_nccl(ofi: Version) -> Option<Version> {
    let alike = installers()
        .iter()
        .filter(|installer| installer.ofi.is_some_and(|version| version.minor() == ofi.minor()));
    alike.filter_map(|installer| installer.tested_nccl).max()
}

pub fn network_interfaces(nccl: Version) -> Option<RangeInclusive<u32>> {
    let known = TABLE.interfaces.iter().find(|interface| interface.nccl.minor() == nccl.minor())?;
    Some(known.oldest..=known.newest)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_are_read_as_labels_and_tags_write_them() {
        let read =
            ["v2.27.5-1", "1.13.2-aws", "2.28", "2.26.5+cuda12.9", "latest", "2", ""].map(Version::parse);
        let expected = [Version(2, 27, 5), Version(1, 13, 2), Version(2, 28, 0), Version(2, 26, 5)];
        assert_eq!(read[..4], expected.map(Some));
        assert_eq!(read[4..], [None; 3]);
    }

    #[test]
    fn the_table_is_in_order() {
        assert!(installers().is_sorted_by_key(|installer| (installer.version, installer.ofi)));
        assert_eq!(installer(known_good().efa_installer).unwrap().tested_nccl, Some(known_good().nccl));
        assert_eq!(tested_nccl(Version(1, 17, 3)), Some(Version(2, 28, 7)));
    }
}
