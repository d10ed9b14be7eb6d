//! The packages in an image: the system's, and those of every Python and conda environment.

use std::collections::HashMap;

use fabrun_doctor::Image;

use crate::rpm;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Package {
    /// As a package URL has it: `deb`, `apk`, `rpm`, `pypi`, `conda` or `generic`.
    pub kind: &'static str,
    /// The folder of its environment; empty for the system's.
    pub environment: String,
    pub name: String,
    pub version: String,
    pub architecture: Option<String>,
}

impl Package {
    pub(crate) fn new(kind: &'static str, environment: &str, name: &str, version: &str) -> Self {
        let (environment, name, version) = (environment.into(), name.into(), version.into());
        Self { kind, environment, name, version, architecture: None }
    }
}

pub struct Contents {
    /// The distribution's `ID` and `VERSION_ID`.
    pub system: Option<(String, String)>,
    pub packages: Vec<Package>,
    /// What could not be listed.
    pub gaps: Vec<String>,
}

pub async fn read(image: &Image) -> Contents {
    let text = |path: &str| String::from_utf8_lossy(image.content(path).unwrap_or_default());
    let (mut packages, mut gaps) = (Vec::new(), Vec::new());
    for path in image.paths() {
        let (folder, name) = path.rsplit_once('/').unwrap_or_default();
        match (folder, name) {
            ("/var/lib/dpkg", "status") | ("/var/lib/dpkg/status.d", _) => {
                packages.extend(of_dpkg(&text(path)))
            }
            ("/lib/apk/db", "installed") => packages.extend(of_apk(&text(path))),
            ("/var/lib/rpm" | "/usr/lib/sysimage/rpm", "rpmdb.sqlite") => {
                match rpm::packages(image, path).await {
                    Ok(found) => packages.extend(found),
                    Err(error) => gaps.push(format!("the RPM packages are not listed: {error:#}")),
                }
            }
            ("/var/lib/rpm" | "/usr/lib/sysimage/rpm", "Packages" | "Packages.db") => {
                gaps.push("the RPM packages are not listed: their database is not SQLite".into());
            }
            (_, library)
                if let Some(version) =
                    library.strip_prefix("libgdrapi.so.").filter(|version| version.contains('.')) =>
            {
                packages.push(Package::new("generic", folder, "gdrcopy", version));
            }
            _ => packages.extend(of_environment(folder, name)),
        }
    }
    packages.sort();
    packages.dedup();
    let release = text("/etc/os-release");
    let value = |name: &str| {
        release.lines().find_map(|line| Some(line.strip_prefix(name)?.trim_matches(['"', '\'']).to_owned()))
    };
    Contents { system: value("ID=").map(|id| (id, value("VERSION_ID=").unwrap_or_default())), packages, gaps }
}

/// Paragraphs of `KEY:VALUE` lines, as both dpkg and apk keep.
fn records(text: &str) -> impl Iterator<Item = HashMap<&str, &str>> {
    text.split("\n\n").map(|record| {
        let fields = record.lines().filter_map(|line| line.split_once(':'));
        fields.map(|(key, value)| (key, value.trim())).collect()
    })
}

fn system_package(
    kind: &'static str,
    record: &HashMap<&str, &str>,
    [name, version, architecture]: [&str; 3],
) -> Option<Package> {
    let architecture = record.get(architecture).map(|value| (*value).to_owned());
    Some(Package { architecture, ..Package::new(kind, "", record.get(name)?, record.get(version)?) })
}

fn of_dpkg(status: &str) -> Vec<Package> {
    // A package that was removed keeps its record for the sake of its settings.
    let installed = records(status)
        .filter(|record| record.get("Status").is_none_or(|status| status.ends_with(" installed")));
    installed
        .filter_map(|record| system_package("deb", &record, ["Package", "Version", "Architecture"]))
        .collect()
}

fn of_apk(installed: &str) -> Vec<Package> {
    records(installed).filter_map(|record| system_package("apk", &record, ["P", "V", "A"])).collect()
}

/// An installer names its record after the package and its version.
fn of_environment(folder: &str, record: &str) -> Option<Package> {
    if let Some(environment) = folder.strip_suffix("/conda-meta") {
        let (name, version) = record.strip_suffix(".json")?.rsplit_once('-')?.0.rsplit_once('-')?;
        return Some(Package::new("conda", environment, name, version));
    }
    let stem =
        [".dist-info", ".egg-info", ".egg"].into_iter().find_map(|ending| record.strip_suffix(ending))?;
    let starts_version = |at: &usize| stem[at + 1..].starts_with(|first: char| first.is_ascii_digit());
    let start = stem.match_indices('-').map(|(at, _)| at).find(starts_version)?;
    let version = stem[start + 1..].split('-').next().filter(|_| !fabrun_doctor::is_cached(folder))?;
    Some(Package::new("pypi", folder, &stem[..start].to_lowercase().replace(['_', '.'], "-"), version))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_record_gives_back_its_package(name in "[a-z]{1,6}(-[a-z]{1,4})?", version in "[0-9]\\.[0-9a-z.+]{1,8}", noise: String) {
            let records = [
                of_dpkg(&format!("Package: {name}\nStatus: hold ok installed\nDescription: a\n Version: 0\nVersion: {version}\n\nPackage: b\nStatus: deinstall ok config-files\nVersion: 1\n")),
                of_apk(&format!("C:Q1\nP:{name}\nV:{version}\n\n")),
                Vec::from_iter(of_environment("/lib", &format!("{}-{version}.dist-info", name.replace('-', "_")))),
                Vec::from_iter(of_environment("/lib", &format!("{name}-{version}-py3.11.egg-info"))),
                Vec::from_iter(of_environment("/opt/conda/conda-meta", &format!("{name}-{version}-h1_0.json"))),
            ];
            for found in records {
                prop_assert_eq!(found.iter().map(|package| (&package.name, &package.version)).collect::<Vec<_>>(), [(&name, &version)]);
            }
            prop_assert_eq!((of_dpkg(&noise).len(), of_environment("/lib", &(noise + "é"))), (0, None));
        }
    }
}
