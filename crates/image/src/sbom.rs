//! A CycloneDX 1.6 bill of materials.

use fabrun_doctor::{Library, Stack};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use crate::packages::{Contents, Package};

const ENCODED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_').remove(b'~');

fn properties(pairs: &[(&str, &str)]) -> Value {
    let given = pairs.iter().filter(|(_, value)| !value.is_empty());
    given.map(|(name, value)| json!({ "name": format!("fabrun:{name}"), "value": value })).collect()
}

fn package(package: &Package, system: &str) -> Value {
    let Package { kind, environment, name, version, architecture } = package;
    let encoded = |text: &str| utf8_percent_encode(text, ENCODED).to_string();
    let namespace = if environment.is_empty() && !matches!(*kind, "pypi" | "conda") {
        format!("{}/", encoded(system))
    } else {
        String::new()
    };
    let qualifier =
        architecture.as_deref().map(|name| format!("?arch={}", encoded(name))).unwrap_or_default();
    let purl = format!("pkg:{kind}/{namespace}{}@{}{qualifier}", encoded(name), encoded(version));
    json!({
        "type": "library",
        "bom-ref": format!("{environment} {purl}").trim(),
        "name": name,
        "version": version,
        "purl": purl,
        "properties": properties(&[("environment", environment)]),
    })
}

/// Each of the fabric's libraries once, loaded or not, and for each program those that it loads.
fn fabric(stack: &Stack) -> (Vec<Value>, Vec<Value>) {
    let (mut components, mut dependencies) = (Vec::<Value>::new(), Vec::new());
    let mut add = |role: &str, library: &Library| {
        if components.iter().all(|known| known["bom-ref"] != library.path) {
            let is_loaded = library.found_by.is_some();
            let mut component = json!({
                "type": "library",
                "bom-ref": library.path,
                "name": library.project(),
                "evidence": { "occurrences": [{ "location": library.path }] },
                "properties": properties(&[("role", role), ("loaded", &is_loaded.to_string()), ("found-by", library.found_by.unwrap_or_default())]),
            });
            if let Some(version) = library.version {
                component["version"] = version.to_string().into();
            }
            components.push(component);
        }
    };
    let mut programs = Vec::new();
    for program in &stack.programs {
        program.libraries().for_each(|(role, library)| add(role, library));
        let mut paths: Vec<_> = program.libraries().map(|(_, library)| &library.path).collect();
        paths.sort_unstable();
        paths.dedup();
        if let Some(path) = &program.path {
            programs.push(json!({ "type": "application", "bom-ref": path, "name": program.name }));
            dependencies.push(json!({ "ref": path, "dependsOn": paths }));
        }
    }
    stack.nccl_files.iter().for_each(|library| add("NCCL", library));
    stack.plugin_files.iter().for_each(|library| add("Network", library));
    ([programs, components].concat(), dependencies)
}

pub fn cyclonedx(contents: &Contents, stack: &Stack) -> Value {
    let system = contents.system.iter().map(|(id, version)| json!({ "type": "operating-system", "bom-ref": "system", "name": id, "version": version }));
    let id = contents.system.as_ref().map_or("unknown", |(id, _)| id);
    let (fabric, dependencies) = fabric(stack);
    let components: Vec<_> =
        system.chain(fabric).chain(contents.packages.iter().map(|one| package(one, id))).collect();
    let gaps: Vec<_> = contents.gaps.iter().map(|gap| ("gap", gap.as_str())).collect();
    json!({
        "$schema": "http://cyclonedx.org/schema/bom-1.6.schema.json",
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "serialNumber": uuid::Uuid::new_v4().urn().to_string(),
        "version": 1,
        "metadata": {
            "timestamp": format!("{:.0}", jiff::Timestamp::now()),
            "tools": { "components": [{ "type": "application", "name": "fabrun", "version": env!("CARGO_PKG_VERSION") }] },
            "component": { "type": "container", "bom-ref": "image", "name": stack.image },
            "properties": properties(&gaps),
        },
        "components": components,
        "dependencies": dependencies,
    })
}
