//! Image files and their Dockerfiles. `cargo xtask e2e` builds them.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;
use xtask::images::Layer;
use xtask::user::{Finished, User};

use crate::user;

const LOCK: &str = "[[package]]\nname = 'nvidia-nccl-cu12'\nversion = '2.27.5'";

fn dockerfile(user: &User, lines: &str) -> Finished {
    user.write("image.yml", format!("type: image\n{lines}"));
    user.run(&["image", "dockerfile", "-f", "image.yml"])
}

#[test]
fn every_dockerfile_passes_the_doctor() {
    let user = user();
    let audit = |made: Finished, machine: &str| {
        let text = made.exits(0).stdout;
        assert!(text.starts_with("# syntax=") && text.matches("\nFROM ").count() >= 2, "{text}");
        user.write("Dockerfile", text);
        user.run(&["doctor", "Dockerfile", "--machine", machine]).exits(0).prints("No findings");
    };
    let others = ["g5.48xlarge", "g6.xlarge", "efa", "infiniband", "roce"];
    for machine in fabrun_fabric::machines::all().iter().map(|machine| machine.name.as_str()).chain(others) {
        for base in ["cuda", "ngc", "example.org/team/base:1"] {
            audit(user.run(&["image", "dockerfile", "--machine", machine, "--base", base]), machine);
        }
    }
    for installer in fabrun_fabric::stack::installers().iter().filter(|installer| installer.ofi.is_some()) {
        let versions =
            format!("machine: p5.48xlarge\nversions: {{efa_installer: {}, nccl: 2.27.7}}", installer.version);
        audit(dockerfile(&user, &versions), "p5.48xlarge");
    }
}

#[test]
fn versions_follow_the_installer_the_machine_and_the_packages() {
    let user = user();
    let efa = |lines: &str| dockerfile(&user, &format!("machine: p5.48xlarge\n{lines}")).exits(0);
    efa("")
        .prints("cuda:13.0.2-devel")
        .prints("nvidia-nccl-cu13==2.30.4")
        .prints("NCCL_NET_PLUGIN=ofi")
        .prints("--mpi openmpi4 --disable-ngc \\");
    efa("versions: {efa_installer: 1.48.0}\nefa: {mode: minimal}")
        .prints("--disable-ngc --disable-build-ngc")
        .prints("openmpi-bin");
    efa("versions: {efa_installer: 1.41.0, nccl: 2.26.2}")
        .prints("cuda:12.9.1-devel")
        .prints("LD_LIBRARY_PATH=/opt/amazon/ofi-nccl/lib/x86_64-linux-gnu:")
        .prints("NCCL_NET_PLUGIN=libnccl-net.so")
        .prints("NCCL_TUNER_PLUGIN=libnccl-ofi-tuner.so")
        .prints("AWS_OFI_NCCL_VERSION=1.14.2");
    efa("packages: [torch==2.14.0]").prints("nvidia-nccl-cu13==2.30.7");
    efa("packages: [torch==9.0.0]")
        .says("note: torch 9.0.0 is newer than fabrun's table")
        .prints("--constraints");
    efa(&format!("versions: {{efa_installer: 1.99.0}}\nsha256: {{efa_installer: {}}}", "a".repeat(64)))
        .prints(&"a".repeat(64))
        .says("note: EFA installer 1.99.0 is newer")
        .prints("AWS_OFI_NCCL_VERSION=\"\"");
    user.write("app/pyproject.toml", "");
    user.write("app/uv.lock", LOCK);
    let locked = efa("project: app").prints("nvidia-nccl-cu12==2.27.5").stdout;
    assert!(
        locked.ends_with("COPY [\"app\",\"/workspace/\"]\n") && locked.contains("uv sync --frozen"),
        "{locked}"
    );
    assert!(!efa("base: ngc").prints("pytorch:25.10-py3").stdout.contains("nvidia-nccl"));
    dockerfile(&user, "machine: a4x-highgpu-4g")
        .exits(0)
        .prints("linux/arm64")
        .prints("/usr/local/gib/lib64");
}

#[test]
fn what_cannot_work_is_refused_with_the_nearest_that_can() {
    let user = user();
    user.write("stale/pyproject.toml", "[project]\ndependencies = ['attrs>=1']");
    user.write("stale/uv.lock", LOCK);
    let cases = [
        ("versions: {efa_installer: latest}", "`efa_installer: 1.49.0`"),
        ("versions: {efa_installer: 1.99.0}", "sha256"),
        ("versions: {gdrcopy: master}", "`gdrcopy: 2.5.2`"),
        (
            "versions: {efa_installer: 1.40.0, nccl: 2.26.2}\nefa: {debug: true}",
            "`efa_installer: 1.41.0` with `nccl: 2.26.2`",
        ),
        ("versions: {efa_installer: 1.37.0, nccl: 2.26.2}", "`efa_installer: 1.38.0`"),
        ("versions: {efa_installer: 1.43.3, nccl: 2.28.3}", "`efa_installer: 1.45.0` with `nccl: 2.28.3`"),
        ("versions: {efa_installer: 1.46.5}", "`efa_installer: 1.47.0`"),
        ("versions: {cuda: 13.0.2, nccl: 2.26.2}", "`nccl: 2.27.7`"),
        ("versions: {cuda: 12.6.3}", "`cuda: 12.9.1`"),
        ("versions: {cuda: 13.0.2}\npackages: [torch==2.9.1]", "`cuda: 12.9.1`"),
        ("versions: {nccl: 2.26.2}\npackages: [torch==2.9.1]", "`nccl: 2.27.5`"),
        ("fabric: infiniband", "`fabric: efa`"),
        ("base: ubuntu", "name a version"),
        ("packages: [torch==2.6]", "`torch==2.7.0`"),
        ("versions: {nccl: 2.21.5}", "`nccl: 2.25.1`"),
        ("packages: ['a @ git+https://example.org/a@main']", "commit's hash"),
        ("base: ngc\npackages: [torch==2.9.1]", "remove `torch`"),
        ("base: nvidia/cuda:12.9.1-runtime-ubuntu24.04", "`nccl_tests: false`"),
        ("project: stale", "run `uv lock`"),
        ("base: ubuntu:latest", "name a version"),
        ("base: ngc\nversions: {nccl: 2.30.4}", "remove it"),
        ("packages: [torch]", "NAME==VERSION"),
        ("project: gone", "name the folder"),
        ("source: ../elsewhere", "below this file's folder"),
        ("apt: [\"git\\nRUN id\"]", "NAME=VERSION"),
        ("mirrors: {pypi: 'https://ada:secret@example.org'}", "no password"),
    ];
    for (lines, fix) in cases {
        let refused = dockerfile(&user, &format!("machine: p6-b200.48xlarge\n{lines}")).exits(2);
        assert_eq!(refused.says(fix).says("image.yml:").stdout, "");
        user.run(&["validate", "image.yml"]).exits(2).says(fix);
    }
    dockerfile(&user, "machine: p5.48xlarge\nversions: {efa_installer: 1.40.0, nccl: 2.26.2}").exits(0);
    user.run(&["apply", "-y", "-f", "image.yml"]).exits(2).says("image build");
    user.run(&["image", "build", "--push", "-f", "image.yml"]).exits(2).says("has no registry");
}

#[test]
fn a_tag_changes_with_what_is_sent_and_with_nothing_else() {
    let user = user();
    user.install("docker", "#!/bin/sh\n[ \"$1 $2\" = 'image inspect' ]");
    user.write("image.yml", "type: image\nsource: src");
    user.write(".gitignore", "*.log");
    user.write(".dockerignore", "./src/secret\ndata");
    let tag = |file: &str, content: &str| {
        user.write(file, content);
        user.run(&["image", "build", "-f", "image.yml"]).exits(0).stdout
    };
    let first = tag("src/a.py", "1");
    assert_eq!(
        [tag("src/a.py", "1"), tag("src/a.log", ""), tag("notes", ""), tag("src/secret/key", "")],
        [&*first; 4]
    );
    assert_ne!(tag("src/data/load.py", ""), first);
    std::fs::rename(user.path("src/data"), user.path("data")).unwrap();
    assert_ne!(tag("src/a.py", "2"), first);
}

#[test]
fn any_image_has_a_bill_of_its_environments_and_its_stack() {
    let (user, site) = (user(), xtask::images::SITE_PACKAGES);
    let image = |nccl: &str| {
        Layer::default()
            .pytorch(nccl)
            .file(&format!("{site}/nvidia_nccl_cu12-{nccl}.dist-info/METADATA"), "")
            .file("/opt/conda/conda-meta/mkl-2025.0-h1_0.json", "")
            .file("/lib/apk/db/installed", "P:musl\nV:1.2.5-r0\nA:x86_64\n")
            .file("/var/lib/rpm/rpmdb.sqlite", "damaged")
            .file("/etc/os-release", "ID=alpine\nVERSION_ID=\"3.20\"")
    };
    let (old, new) = (image("2.26.2"), image("2.27.5"));
    let [old, new] = [&old, &new].map(|layer| format!("rootfs:{}", layer.root().display()));
    let bill = user.run(&["image", "sbom", &new]).exits(0).says("RPM packages are not listed");
    let bill = bill
        .prints("pkg:apk/alpine/musl@1.2.5-r0?arch=x86_64")
        .prints("pkg:conda/mkl@2025.0")
        .prints("pkg:pypi/nvidia-nccl-cu12@2.27.5")
        .json();
    assert_eq!(
        bill["dependencies"],
        json!([{"ref": format!("{site}/torch"), "dependsOn": [format!("{site}/nvidia/nccl/lib/libnccl.so.2")]}])
    );
    user.run(&["image", "diff", &old, &new])
        .exits(0)
        .prints("PyTorch: NCCL\n    - 2.26.2 at")
        .prints("nvidia-nccl-cu12 (pypi in /opt/venv): 2.26.2 -> 2.27.5");
    user.run(&["image", "diff", &new, &new]).exits(0).prints("is the same");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn no_text_adds_an_instruction(key in 0..8_usize, text in r#"[a-c]==1([a-c "'`$#\[\\\n\r\u{2028}]|--|<<E|\nRUN x|\nE\n){0,8}"#) {
        let with = |text: &str| {
            let mut file = json!({"machine": "p5.48xlarge", "packages": ["a==1"], "apt": ["a"], "commands": ["a"], "source": "a"});
            let name = ["packages", "apt", "commands", "commands", "source", "base", "name", "network"][key];
            file[name] = if key < 4 { json!([if key == 3 { &text[4..] } else { text }]) } else { json!(text) };
            let recipe = fabrun_image::Recipe::new(serde_json::from_value(file).unwrap(), ".".as_ref()).ok()?;
            Some(parse_dockerfile::parse(&recipe.dockerfile()).unwrap().instructions.len())
        };
        prop_assert!(with(&text).is_none_or(|count| Some(count) == with("a==1x")));
    }
}

#[test]
fn every_archive_is_checked_and_no_credential_is_built_in() {
    let user = user();
    let text = dockerfile(&user, "machine: p5.48xlarge").exits(0).stdout;
    assert_eq!([text.matches(".tar.gz").count() > 0, text.contains("| tar")], [true, false], "{text}");
    assert_eq!(text.matches("sha256sum").count(), 3, "{text}");
    user.write("src/.env", "TOKEN=1");
    user.write("image.yml", "type: image\nsource: src");
    user.run(&["image", "build", "-f", "image.yml"]).exits(2).says("src/.env may hold a secret");
}
