//! Small images, made of real shared libraries that stand in for NCCL, its plugins and PyTorch.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use aws_lc_rs::digest::{SHA256, digest};
use serde_json::{Value, json};
use tempfile::TempDir;

pub const SITE_PACKAGES: &str = "/opt/venv/lib/python3.12/site-packages";
pub const OFI_FOLDER: &str = "/opt/amazon/ofi-nccl/lib";

/// The files of one layer.
pub struct Layer(TempDir);

impl Default for Layer {
    fn default() -> Self {
        Self(tempfile::tempdir().unwrap())
    }
}

impl Layer {
    pub fn root(&self) -> &Path {
        self.0.path()
    }

    /// Where a path of the image is on this machine. Its folder is made.
    pub fn path(&self, path: &str) -> PathBuf {
        let local = self.root().join(path.trim_start_matches('/'));
        fs::create_dir_all(local.parent().unwrap()).unwrap();
        local
    }

    pub fn file(self, path: &str, content: impl AsRef<[u8]>) -> Self {
        fs::write(self.path(path), content).unwrap();
        self
    }

    pub fn link(self, path: &str, target: &str) -> Self {
        std::os::unix::fs::symlink(target, self.path(path)).unwrap();
        self
    }

    /// Links C `source` into `path`, which then needs each of `needs`.
    pub fn compile(self, path: &str, source: &str, needs: &[&str], flags: &[&str]) -> Self {
        let needed = needs.iter().fold(Self::default(), |layer, name| layer.library(name, "", &[], &[]));
        let mut compiler = Command::new("cc");
        compiler.args(["-fPIC", "-Wl,--no-as-needed", "-o"]).arg(self.path(path)).args(flags);
        compiler.args(needs.iter().map(|name| needed.path(name))).args(["-x", "c", "-"]);
        let mut child = compiler.stdin(Stdio::piped()).spawn().unwrap();
        child.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
        assert!(child.wait().unwrap().success(), "{compiler:?} failed");
        self
    }

    /// Its `SONAME` is its file's name.
    pub fn library(self, path: &str, source: &str, needs: &[&str], flags: &[&str]) -> Self {
        let soname = format!("-Wl,-soname,{}", path.rsplit('/').next().unwrap());
        self.compile(path, source, needs, &[&["-shared", "-nostdlib", &soname], flags].concat())
    }

    pub fn nccl(self, folder: &str, version: &str) -> Self {
        let source = format!(r#"const char *banner = "NCCL version {version}+cuda12.9";"#);
        self.library(&format!("{folder}/libnccl.so.2"), &source, &[], &[])
    }

    /// aws-ofi-nccl's network plugin.
    pub fn ofi(self, path: &str, version: &str, needs: &[&str]) -> Self {
        let source =
            format!(r#"const char *banner = "Initializing aws-ofi-nccl {version}"; int ncclNetPlugin_v6;"#);
        self.library(path, &source, needs, &[])
    }

    /// As a wheel has it, with its own NCCL on its `RPATH`.
    pub fn pytorch(self, nccl: &str) -> Self {
        let torch = format!("{SITE_PACKAGES}/torch/lib/libtorch_cuda.so");
        let flags = ["-Wl,--disable-new-dtags", "-Wl,-rpath,$ORIGIN/../../nvidia/nccl/lib"];
        let layer = self.nccl(&format!("{SITE_PACKAGES}/nvidia/nccl/lib"), nccl);
        layer.library(&torch, "", &["libnccl.so.2", "libcuda.so.1"], &flags)
    }

    /// `flags` are tar's, such as `--gzip`.
    pub fn pack(&self, flags: &[&str]) -> Vec<u8> {
        let output =
            Command::new("tar").args(flags).arg("-C").arg(self.root()).args(["-c", "."]).output().unwrap();
        assert!(output.status.success());
        output.stdout
    }
}

/// An OCI layout of these packed layers. `config` has keys such as `Env` and `Entrypoint`.
pub fn layout(layers: &[impl AsRef<[u8]>], config: Value) -> Layer {
    let layout = Layer::default().file("oci-layout", r#"{"imageLayoutVersion": "1.0.0"}"#);
    let store = |kind: &str, content: &[u8]| {
        let digest: String =
            digest(&SHA256, content).as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        fs::write(layout.path(&format!("blobs/sha256/{digest}")), content).unwrap();
        json!({"mediaType": format!("application/vnd.oci.image.{kind}"), "digest": format!("sha256:{digest}"), "size": content.len()})
    };
    let config = json!({"architecture": "amd64", "os": "linux", "config": config});
    let config = store("config.v1+json", config.to_string().as_bytes());
    let layers: Vec<_> = layers.iter().map(|layer| store("layer.v1.tar", layer.as_ref())).collect();
    let manifest = json!({"schemaVersion": 2, "config": config, "layers": layers});
    let manifest = store("manifest.v1+json", manifest.to_string().as_bytes());
    layout.file("index.json", json!({"schemaVersion": 2, "manifests": [manifest]}).to_string())
}
