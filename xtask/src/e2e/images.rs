//! `fabrun image` with real Docker, uv and a registry. What the vendors serve comes from the lab's head.

use std::fs;
use std::process::Command;

use serde_json::Value;
use xtask::images::{Layer, OFI_FOLDER};
use xtask::user::{Running, User};
use xtask::{Json, succeed, wait_until};

use super::collectives::{MPI_TASK, assert_sum_of_120, with_mpi_program};
use crate::lab::{Lab, REGISTRY_PASSWORD, cached};

super::tests![an_image_file_is_built_pushed_and_trained_in, an_efa_image_replaces_its_bases_stack];

const MIRROR: &str = "http://10.77.0.1:8000";

/// A web server of a folder, which starts as a package index with the real uv and six.
struct Mirror {
    files: Layer,
    server: Running,
    /// The lines of an image file that lead to it.
    lines: String,
}

impl Mirror {
    fn start() -> Self {
        let (files, mut uv) = (Layer::default(), String::new());
        for wheel in fs::read_dir(cached("wheels")).unwrap().flatten() {
            let name = wheel.file_name().into_string().unwrap();
            let parts: Vec<_> = name.split('-').collect();
            uv = if parts[0] == "uv" { parts[1].to_owned() } else { uv };
            fs::copy(wheel.path(), files.path(&format!("simple/{}/{name}", parts[0]))).unwrap();
        }
        let serve = ["-m", "http.server", "-b", "10.77.0.1", "8000"];
        let server = Running::start(Command::new("python3").args(serve).current_dir(files.root()));
        wait_until("the mirror", || std::net::TcpStream::connect("10.77.0.1:8000").is_ok());
        let lines = format!(
            "type: image\nnetwork: host\nmirrors: {{pypi: '{MIRROR}/simple', github: '{MIRROR}', efa_installer: '{MIRROR}'}}\nversions: {{uv: {uv}}}\n"
        );
        Self { files, server, lines }
    }

    /// Gives its SHA-256.
    fn archive(&self, path: &str, content: &Layer) -> String {
        let path = self.files.path(path);
        fs::write(&path, content.pack(&["--gzip", r"--transform=s,^\./,,S", "--anchored"])).unwrap();
        String::from_utf8_lossy(&Command::new("sha256sum").arg(path).output().unwrap().stdout[..64]).into()
    }

    fn wheel(&self, name: &str, version: &str, requires: &str, content: Layer) {
        let stem = format!("{}-{version}", name.replace('-', "_"));
        let metadata = format!("Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{requires}");
        let tags = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n";
        let content = content
            .file(&format!("{stem}.dist-info/METADATA"), metadata)
            .file(&format!("{stem}.dist-info/WHEEL"), tags)
            .file(&format!("{stem}.dist-info/RECORD"), "");
        let wheel = self.files.path(&format!("simple/{name}/{stem}-py3-none-any.whl"));
        let zip = r#"python3 -m zipfile -c "$0" *"#;
        succeed(Command::new("sh").args(["-c", zip]).arg(wheel).current_dir(content.root()));
    }
}

impl Drop for Mirror {
    fn drop(&mut self) {
        let _ = self.server.child.kill().and_then(|()| self.server.child.wait());
    }
}

/// A user whose Docker is the first host's, and who has logged in to the registry.
fn builder(lab: &Lab) -> User {
    let mut user = lab.user_with(lab.docker_hosts());
    user.set_env("DOCKER_HOST", format!("unix:///proc/{}/root/run/docker.sock", lab.docker_hosts()[0].pid));
    docker(&user, &["login", "-u", "ada", "-p", REGISTRY_PASSWORD, "head:5000"]);
    docker(&user, &["tag", "debian", "debian:12"]);
    user
}

#[track_caller]
fn docker(user: &User, arguments: &[&str]) -> String {
    user.run_program("docker", arguments).exits(0).stdout
}

#[track_caller]
fn run_in(user: &User, image: &str, command: &[&str]) -> String {
    docker(user, &[&["run", "--rm", "--network=none", image], command].concat())
}

fn an_image_file_is_built_pushed_and_trained_in(lab: &Lab) {
    let (user, mirror) = (with_mpi_program(lab, builder(lab)), Mirror::start());
    user.write(
        "app/pyproject.toml",
        "[project]\nname = 'app'\nversion = '1'\nrequires-python = '>=3.9'\ndependencies = ['six']",
    );
    fs::rename(user.path("all_reduce"), user.path("app/all_reduce")).unwrap();
    user.write("app/.env", "TOKEN=secret");
    user.write(".dockerignore", "**/.env");
    let index = format!("{MIRROR}/simple");
    succeed(&mut user.command_with(
        &cached("uv/bin/uv"),
        &["lock", "--quiet", "--project", "app", "--default-index", &index],
    ));
    let hostile = r#"["echo '1 \\\nRUN false' >/note\n# FROM scratch", "echo <<END >>/note"]"#;
    user.write(
        "image.yml",
        format!("{}name: head:5000/train\nbase: debian:12\nproject: app\ncommands: {hostile}", mirror.lines),
    );

    let login = format!("registry_auth: {{username: ada, password: \"{REGISTRY_PASSWORD}\"}}");
    let task = format!("image: ./image.yml\n{login}{}", MPI_TASK.replace("files: [all_reduce]\n", ""));
    user.task_with(&task, &["--dry-run"]).exits(0).says("Docker with head:5000/train:");
    assert!(!docker(&user, &["images"]).contains("head:5000/train"));
    assert_sum_of_120(user.task(&task).says("No findings").says("Pushed"), ["dock1", "dock2"]);

    let build = || user.run(&["image", "build", "-f", "image.yml"]).exits(0);
    let first = build().says("is up to date").stdout.trim().to_owned();
    let look = "python -c 'import six'; pip --version; uv --version; cat /note; ls -A";
    let seen = run_in(&user, &first, &["sh", "-ec", look]);
    assert!(
        seen.contains("/opt/venv/") && seen.contains("1 \\\nRUN false\n") && !seen.contains(".env"),
        "{seen}"
    );
    user.write("app/train.py", "print(1)");
    let second = build().stdout.trim().to_owned();
    let [before, after] = [&first, &second]
        .map(|name| docker(&user, &["inspect", "-f", "{{range .RootFS.Layers}}{{println .}}{{end}}", name]));
    let changed_layers = before.lines().zip(after.lines()).filter(|(old, new)| old != new).count();
    assert_eq!(changed_layers, 1, "{before}\n{after}");

    // The manual's recipe for an upgrade.
    for (image, file) in [(&*first, "before.json"), ("image.yml", "after.json")] {
        user.write("login.yml", format!("type: task\nimage: a\n{login}"));
        let checked = user.run(&["check", "lab", "-f", "login.yml", "--image", image, "--json"]).exits(0);
        user.write(file, checked.stdout);
    }
    user.run(&["bench", "compare", "before.json", "after.json", "--threshold", "100"])
        .exits(0)
        .prints("all_reduce");
}

/// Gives the line of an image file that has the digests of its stand-ins.
fn serve_vendors(lab: &Lab, mirror: &Mirror) -> String {
    let files = "aws-efa-installer/files";
    let installer = Layer::default()
        .library(&format!("{files}/opt/amazon/efa/lib/libfabric.so.1"), "", &[], &[])
        .ofi(&format!("{files}{OFI_FOLDER}/libnccl-net-ofi.so"), "1.20.0", &["libfabric.so.1"])
        .link(&format!("{files}{OFI_FOLDER}/libnccl-net.so"), "libnccl-net-ofi.so");
    let script = lab.folder.join("fixtures/efa-installer.sh");
    succeed(Command::new("install").arg(script).arg(installer.path("aws-efa-installer/efa_installer.sh")));
    let installer = mirror.archive("aws-efa-installer-1.49.0.tar.gz", &installer);
    let gdrcopy = Layer::default()
        .library("g/libgdrapi.so.2", "", &[], &[])
        .file("g/Makefile", "lib_install:\n\tinstall -Dt $(prefix)/lib libgdrapi.so.2");
    let gdrcopy = mirror.archive("NVIDIA/gdrcopy/archive/refs/tags/v2.5.2.tar.gz", &gdrcopy);
    let makefile = "all:\n\ttest $(MPI) = 1 -a -d $(MPI_HOME)/include -a -e $(NCCL_HOME)/lib/libnccl.so\n\tinstall -Dt build all_reduce_perf";
    let tests = Layer::default()
        .compile("t/all_reduce_perf", "int main(void) {}", &["libnccl.so.2"], &[])
        .file("t/Makefile", makefile);
    let tests = mirror.archive("NVIDIA/nccl-tests/archive/refs/tags/v2.18.3.tar.gz", &tests);
    mirror.wheel("nvidia-nccl-cu12", "2.30.4", "", Layer::default().nccl("nvidia/nccl/lib", "2.30.4"));
    let rpath = ["-Wl,--disable-new-dtags", "-Wl,-rpath,$ORIGIN/../../nvidia/nccl/lib"];
    let torch = Layer::default().library("torch/lib/libtorch_cuda.so", "", &["libnccl.so.2"], &rpath);
    mirror.wheel("torch", "2.9.1", "Requires-Dist: nvidia-nccl-cu12==2.27.5\n", torch);
    format!("sha256: {{efa_installer: '{installer}', gdrcopy: '{gdrcopy}', nccl_tests: '{tests}'}}\n")
}

/// Like NVIDIA's: a system NCCL, an old plugin, and variables that are out of date.
fn build_base(user: &User) {
    let control =
        "Package: libnccl2\nVersion: 2.26.5-1\nArchitecture: all\nMaintainer: none\nDescription: stand-in\n";
    let nccl = Layer::default().nccl("nccl/usr/lib", "2.26.5").file("nccl/DEBIAN/control", control);
    let headers = control.replace("libnccl2", "libnccl-dev\nDepends: libnccl2");
    let context = nccl.file("headers/DEBIAN/control", headers).ofi("opt/amazon/aws-ofi-nccl/lib/libnccl-net.so", "1.14.0", &[]).file("opt/nvidia/nvidia_entrypoint.sh", "").file(
        "Dockerfile",
        "FROM debian:12\nCOPY . /\nRUN for p in nccl headers; do dpkg-deb -b /$p /p.deb && dpkg -i /p.deb && rm -r /$p; done && apt-mark hold libnccl2 libnccl-dev\n\
         ENV LD_LIBRARY_PATH=/opt/amazon/aws-ofi-nccl/lib NCCL_NET_PLUGIN=aws-ofi NCCL_VERSION=2.25.1 AWS_OFI_NCCL_VERSION=1.12.1",
    );
    docker(user, &["build", "--network=none", "-t", "vendor:1", context.root().to_str().unwrap()]);
}

fn an_efa_image_replaces_its_bases_stack(lab: &Lab) {
    let (user, mirror) = (builder(lab), Mirror::start());
    let digests = serve_vendors(lab, &mirror);
    build_base(&user);
    user.run(&["doctor", "docker:vendor:1", "--machine", "p5.48xlarge"])
        .exits(1)
        .prints("error[net-plugin-missing]")
        .prints("stale-version-label");

    let file = format!("{}machine: p5.48xlarge\nbase: vendor:1\npackages: [torch==2.9.1]\n", mirror.lines);
    user.write("image.yml", &file);
    user.run(&["image", "build", "-f", "image.yml"]).exits(1).says("did NOT match");
    let file = file + &digests;
    user.write("image.yml", &file);
    let built = user.run(&["image", "build", "-f", "image.yml", "-t", "efa:1"]).exits(0).says("No findings");
    assert_eq!(built.stderr.matches("NCCL       2.30.4 at /opt/venv/").count(), 2, "{}", built.stderr);
    let loads = run_in(&user, "efa:1", &["ldd", "/opt/nccl-tests/build/all_reduce_perf"]);
    assert!(loads.contains("libnccl.so.2 => /opt/nccl/lib/"), "{loads}");

    user.run(&["image", "diff", "vendor:1", "efa:1"])
        .exits(0)
        .prints("NCCL_NET_PLUGIN: aws-ofi -> ofi")
        .prints("libnccl2 (deb): 2.26.5-1 -> none")
        .prints("aws-ofi-nccl 1.20.0");
    user.run(&["image", "sbom", "image.yml", "-o", "bom.json"]).exits(0);
    let validate = "import sys; from cyclonedx.schema import SchemaVersion; from cyclonedx.validation.json import JsonStrictValidator; \
                    sys.exit(JsonStrictValidator(SchemaVersion.V1_6).validate_str(open('bom.json').read()))";
    succeed(&mut user.command_with(&cached("cyclonedx/bin/python"), &["-c", validate]));
    let bill: Value = serde_json::from_str(&user.read("bom.json")).unwrap();
    let named = |prefix: &str| {
        let urls = bill["components"].items().iter().filter_map(|one| one["purl"].as_str());
        urls.filter(|url| url.starts_with(prefix)).count()
    };
    let installed = run_in(&user, "efa:1", &["dpkg-query", "-W"]).lines().count();
    assert_eq!(["pkg:deb/debian/", "pkg:pypi/torch@2.9.1", "pkg:pypi/pip@"].map(named), [installed, 1, 2]);

    user.write("image.yml", format!("{file}commands: ['rm {OFI_FOLDER}/*-ofi.so']"));
    user.run(&["image", "build", "-f", "image.yml", "-t", "efa:2"])
        .exits(1)
        .says("net-plugin-missing")
        .says("failed its audit");
    assert_eq!(docker(&user, &["images", "-q", "efa:2"]), "");
}
