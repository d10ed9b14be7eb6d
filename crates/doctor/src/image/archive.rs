//! Images in an OCI layout or as `docker save` writes them, read in one pass in any order.

use std::collections::HashMap;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use fabrun_host::digest::Digesting;
use serde_json::Value;

use super::layer::{self, Budget, Entry};
use super::tree::Tree;

const MAX_JSON_BYTES: u64 = 16 << 20;
const MAX_NESTED_INDEXES: usize = 4;

enum Blob {
    Json(Value),
    /// An error counts only if the image turns out to use the layer.
    Layer(Result<Layer>),
    Alias(String),
}

#[derive(Clone)]
struct Layer {
    entries: Vec<Entry>,
    digest: String,
    is_plain: bool,
}

#[derive(Default)]
pub struct Blobs {
    by_name: HashMap<String, Blob>,
    budget: Budget,
    json_bytes: u64,
}

impl Blobs {
    pub fn of_archive(reader: impl Read) -> Result<Self> {
        let mut blobs = Self::default();
        layer::each_entry(reader, Default::default(), |entry| {
            let name = layer::inside(&entry.path_bytes())?;
            // Old engines store a layer that is used twice as a link.
            if let Some(target) = entry.link_name_bytes().filter(|_| entry.header().entry_type().is_symlink())
            {
                let target = layer::inside(&[name.as_bytes(), b"/../", &target].concat())?;
                blobs.by_name.insert(name, Blob::Alias(target));
            } else if entry.header().entry_type().is_file() {
                blobs.add(name, entry)?;
            }
            ensure!(blobs.by_name.len() < 100_000, "it holds too many files to be an image");
            Ok(())
        })?;
        Ok(blobs)
    }

    pub fn of_layout(folder: &Path) -> Result<Self> {
        let mut blobs = Self::default();
        let open = |path: &Path| std::fs::File::open(path).with_context(|| path.display().to_string());
        blobs.add("/index.json".into(), open(&folder.join("index.json"))?)?;
        let entries = std::fs::read_dir(folder.join("blobs/sha256"))?.flatten();
        for entry in entries.filter(|entry| entry.path().is_file()) {
            blobs.add(format!("/blobs/sha256/{}", entry.file_name().display()), open(&entry.path())?)?;
        }
        Ok(blobs)
    }

    fn add(&mut self, name: String, mut reader: impl Read) -> Result<()> {
        let mut start = Vec::new();
        reader.by_ref().take(512).read_to_end(&mut start)?;
        let is_plain = start.get(257..262) == Some(b"ustar") || start.iter().all(|byte| *byte == 0);
        let mut reader = Digesting::new((&start[..]).chain(reader));
        let blob = if !is_plain && start.trim_ascii_start().starts_with(b"{") || name.ends_with(".json") {
            let (mut bytes, room) = (Vec::new(), MAX_JSON_BYTES.saturating_sub(self.json_bytes));
            self.json_bytes += reader.take(room).read_to_end(&mut bytes)? as u64;
            Blob::Json(serde_json::from_slice(&bytes).unwrap_or_default())
        } else {
            let entries = layer::read(&mut reader, &mut self.budget);
            Blob::Layer(entries.map(|entries| Layer { entries, digest: reader.finish(), is_plain }))
        };
        self.by_name.insert(name, blob);
        Ok(())
    }

    fn json(&self, name: &str) -> Result<&Value> {
        match self.by_name.get(&format!("/{name}")) {
            Some(Blob::Json(value)) if !value.is_null() => Ok(value),
            Some(_) => bail!("`{name}` is not valid JSON"),
            None => bail!("it has no `{name}`, so it is cut short or is not an OCI or Docker image"),
        }
    }

    /// The names of the image's configuration and of its layers.
    fn manifest(&self) -> Result<(String, Vec<String>)> {
        let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
        if self.by_name.contains_key("/manifest.json") {
            let [image] = &list(self.json("manifest.json")?)[..] else {
                bail!("it holds several images, or none; save one at a time")
            };
            let name = |value: &Value| value.as_str().unwrap_or_default().to_owned();
            return Ok((name(&image["Config"]), list(&image["Layers"]).iter().map(name).collect()));
        }
        let name = |descriptor: &Value| {
            format!("blobs/{}", descriptor["digest"].as_str().unwrap_or_default().replace(':', "/"))
        };
        let mut manifest = self.json("index.json")?;
        for _ in 0..MAX_NESTED_INDEXES {
            if manifest["manifests"].is_null() {
                return Ok((name(&manifest["config"]), list(&manifest["layers"]).iter().map(name).collect()));
            }
            let mut present = list(&manifest["manifests"]);
            present.sort_by_key(|one| {
                (self.json(&name(one)).is_err(), preference(one["platform"]["architecture"].as_str()))
            });
            manifest = self.json(&name(present.first().context("its index lists no image")?))?;
        }
        bail!("its indexes never lead to an image")
    }

    /// The image's configuration and its files.
    pub fn assemble(mut self) -> Result<(Value, Tree)> {
        let (configuration, mut layers) = self.manifest()?;
        let (configuration, mut tree) = (self.json(&configuration)?.clone(), Tree::default());
        for name in &mut layers {
            *name = match self.by_name.get(&format!("/{name}")) {
                Some(Blob::Alias(target)) => target.clone(),
                _ => format!("/{name}"),
            };
        }
        for (index, name) in layers.iter().enumerate() {
            let layer = match self.by_name.remove(name) {
                Some(Blob::Layer(layer)) => layer,
                _ => Err(anyhow!("it is not in the archive")),
            };
            if let Some(layer) = layer.as_ref().ok().filter(|_| layers[index + 1..].contains(name)) {
                self.by_name.insert(name.clone(), Blob::Layer(Ok(layer.clone())));
            }
            let apply = |layer: Layer| {
                // Docker's own format names a plain layer's digest only in the configuration.
                let id = configuration["rootfs"]["diff_ids"][index].as_str().filter(|_| layer.is_plain);
                let digest = name.strip_prefix("/blobs/sha256/").or_else(|| id?.strip_prefix("sha256:"));
                let is_intact = digest.is_none_or(|digest| digest == layer.digest);
                ensure!(is_intact, "it is corrupt: its content does not match its digest");
                tree.apply(layer.entries)
            };
            layer.and_then(apply).with_context(|| layer_name(index, name))?;
        }
        Ok((configuration, tree))
    }
}

pub fn layer_name(index: usize, name: &str) -> String {
    let id = name.trim_end_matches("/layer.tar").rsplit(['/', ':']).next().unwrap_or_default();
    format!("layer {} ({})", index + 1, &id[..id.floor_char_boundary(12)])
}

/// Lower is better. GPU nodes are mostly x86-64, whatever machine this is, and attestations have no platform.
pub fn preference(architecture: Option<&str>) -> u8 {
    match architecture {
        Some("amd64") => 0,
        Some("unknown") => 3,
        Some("arm64") | None => 1,
        Some(_) => 2,
    }
}
