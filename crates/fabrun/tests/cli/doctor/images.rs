//! Images, made of small real libraries. `cargo xtask e2e` compares the resolver with the real loader.

use std::process::{Command, Stdio};

use serde_json::{Value, json};
use xtask::images::{Layer, OFI_FOLDER, SITE_PACKAGES, layout};
use xtask::user::{Finished, User};

use super::{findings, names};
use crate::user;

const SYSTEM: &str = "/usr/lib/x86_64-linux-gnu";
const OLD_FOLDER: &str = "/opt/amazon/aws-ofi-nccl/lib";
const SEARCH: &str = "LD_LIBRARY_PATH=/opt/amazon/efa/lib:/opt/amazon/ofi-nccl/lib";

/// What the EFA installer leaves.
fn efa(ofi: &str) -> Layer {
    let layer = Layer::default().library("/opt/amazon/efa/lib/libfabric.so.1", "", &[], &[]);
    let layer = layer.ofi(&format!("{OFI_FOLDER}/libnccl-net-ofi.so"), ofi, &["libfabric.so.1"]);
    layer.link(&format!("{OFI_FOLDER}/libnccl-net.so"), "libnccl-net-ofi.so")
}

fn pytorch(nccl: &str) -> Layer {
    Layer::default().pytorch(nccl)
}

fn save(user: &User, layers: &[&Layer], config: Value) -> &'static str {
    let packed: Vec<_> = layers.iter().map(|layer| layer.pack(&["--gzip"])).collect();
    user.write("image.tar", layout(&packed, config).pack(&[]));
    "oci-archive:image.tar"
}

/// `words` are the image's variables, and flags.
#[track_caller]
fn expect(layers: &[&Layer], words: &str, rules: &[&str]) {
    let user = user();
    let (variables, mut flags): (Vec<_>, Vec<_>) =
        words.split_whitespace().partition(|word| !word.starts_with('-'));
    flags.push(save(&user, layers, json!({"Env": variables})));
    let found = findings(&user, &flags);
    assert_eq!(names(&found), rules, "{words}: {found:#?}");
}

#[test]
fn the_reviewed_image_has_its_faults_and_its_correction_has_none() {
    let old_plugin = format!("{OLD_FOLDER}/libnccl-net-aws-ofi.so");
    let base = Layer::default().nccl(SYSTEM, "2.26.5").ofi(&old_plugin, "1.14.0", &[]);
    let (user, torch, installer) = (user(), pytorch("2.27.5"), efa("1.18.0"));
    let search = format!("{SEARCH}:{OLD_FOLDER}:{SYSTEM}");
    let variables =
        [&search, "NCCL_NET_PLUGIN=aws-ofi", "NCCL_VERSION=2.26.5", "AWS_OFI_NCCL_VERSION=1.18.0"];
    let target = save(&user, &[&base, &torch, &installer], json!({"Env": variables}));
    assert_eq!(
        names(&findings(&user, &[target])),
        ["shadowed-plugin", "tuner-missing", "several-nccl", "stale-version-label", "untested-nccl"]
    );
    user.run(&["doctor", target])
        .prints(&format!("NCCL       2.27.5 at {SITE_PACKAGES}/nvidia/nccl/lib/libnccl.so.2, by RPATH"))
        .prints(&format!("shadows 2.26.5 at {SYSTEM}/libnccl.so.2"))
        .prints("Network    aws-ofi-nccl 1.14.0 at /opt/amazon/aws-ofi-nccl/lib/libnccl-net-aws-ofi.so, by LD_LIBRARY_PATH")
        .prints("PyTorch loads 2.27.5");

    let removal =
        Layer::default().file("/opt/amazon/.wh.aws-ofi-nccl", "").file(&format!("{SYSTEM}/.wh..wh..opq"), "");
    let layers = [&base, &torch, &installer, &removal];
    let stale = format!("{search} NCCL_NET_PLUGIN=aws-ofi AWS_OFI_NCCL_VERSION=1.14.0");
    expect(&layers, &stale, &["net-plugin-missing", "stale-version-label"]);
    let corrected =
        format!("{search} NCCL_NET_PLUGIN=ofi AWS_OFI_NCCL_VERSION=v1.18.0 NCCL_VERSION=2.27.5-1");
    expect(&layers, &corrected, &[]);
    // The folder's name is no fault, where its plugin is the only one and the newest.
    let only = Layer::default().ofi(&old_plugin, "1.18.0", &[]);
    expect(&[&torch, &only], &format!("{search} NCCL_NET_PLUGIN=aws-ofi"), &[]);
}

#[test]
fn plugins_are_looked_for_as_each_nccl_would() {
    let (installer, path) = (efa("1.18.0"), format!("NCCL_NET_PLUGIN={OFI_FOLDER}/libnccl-net-ofi.so"));
    for (nccl, words, rules) in [
        ("2.27.3", &*path, &["plugin-path-unsupported"][..]),
        ("2.27.5", &path, &[]),
        ("2.27.5", "NCCL_NET_PLUGIN=gone,ofi", &[]),
        ("2.26.5", "NCCL_NET_PLUGIN=gone,ofi", &["net-plugin-missing"]),
        ("2.28.3", "NCCL_NET_PLUGIN=spcx", &["wrong-net-plugin"]),
        ("2.28.3", "NCCL_NET_PLUGIN=spcx --env=NCCL_NET_PLUGIN=ofi", &[]),
        ("2.20.5", "", &["tuner-missing"]),
        ("2.20.5", "--machine=p4d.24xlarge NCCL_IB_GID_INDEX=3", &[]),
        ("2.21.5", "NCCL_IB_GID_INDEX=3 NCCL_NET=Libfabric", &["gid-index-set"]),
        ("2.29.7", "", &[]),
        ("2.30.4", "", &["untested-nccl"]),
        ("2.27.5", "LD_LIBRARY_PATH=/nowhere", &["net-plugin-missing"]),
        ("2.27.5", "LD_LIBRARY_PATH=/opt/amazon/ofi-nccl/lib", &["plugin-dependency-missing"]),
    ] {
        expect(&[&pytorch(nccl), &installer], &format!("{SEARCH} {words}"), rules);
    }
}

#[test]
fn old_plugins_and_other_libraries_are_held_to_their_versions() {
    let (torch, tuner) = (pytorch("2.26.2"), format!("{OFI_FOLDER}/libnccl-ofi-tuner.so"));
    let old = efa("1.15.0").library(&tuner, "int ncclTunerPlugin_v3;", &[], &[]);
    expect(&[&torch, &old], &format!("{SEARCH} NCCL_TUNER_PLUGIN=ofi"), &["tuner-missing"]);
    expect(&[&torch, &old], &format!("{SEARCH} NCCL_TUNER_PLUGIN=libnccl-ofi-tuner.so"), &[]);
    expect(&[&pytorch("2.28.3"), &efa("1.17.1")], SEARCH, &["outdated-plugin"]);
    expect(&[&pytorch("2.28.3"), &efa("1.17.2")], SEARCH, &[]);
    expect(&[&torch, &efa("1.8.1")], &format!("{SEARCH} NCCL_NET=Libfabric"), &["network-name-unknown"]);

    let plugin = |symbol: &str| {
        Layer::default().library("/usr/lib/libnccl-net.so", &format!("int {symbol};"), &[], &[])
    };
    expect(&[&torch, &plugin("ncclNetPlugin_v5")], "", &["plugin-abi-mismatch"]);
    expect(&[&torch, &plugin("ncclNetPlugin_v10")], "", &[]);

    let distribution = Layer::default().library("/other/libfabric.so.1", "", &[], &[]);
    let other_first = SEARCH.replace('=', "=/other:");
    expect(&[&torch, &efa("1.18.0"), &distribution], &other_first, &["shadowed-libfabric"]);
    expect(&[&torch, &efa("1.18.0"), &distribution], &format!("{SEARCH}:/other"), &[]);

    let verbs = ["libibverbs.so.1", "libmlx5.so.1"]
        .iter()
        .fold(Layer::default(), |layer, name| layer.library(&format!("{SYSTEM}/{name}"), "", &[], &[]));
    expect(&[&torch], "--machine=hgx-h100", &["verbs-missing"]);
    expect(&[&torch, &verbs], "--machine=hgx-h100", &[]);
    expect(&[&torch], "--machine=a4-highgpu-8g", &[]);
    expect(&[&torch], "--machine=p5.48xlarge", &["net-plugin-missing"]);
    expect(&[&torch, &Layer::default().nccl(SYSTEM, "2.26.2")], "", &[]);
}

#[test]
fn a_launch_is_audited_with_the_image_beside_it() {
    let user = user();
    let config = json!({"Env": [SEARCH, "NCCL_NET_PLUGIN=spcx", "NCCL_NET=AWS Libfabric"]});
    let target = save(&user, &[&pytorch("2.27.5"), &efa("1.18.0")], config);
    let audit = |name: &str, text: &str| {
        user.write(name, text);
        names(&findings(&user, &[target, name]))
    };
    let script =
        "#SBATCH -N2 --gpus-per-node=8\nexport NCCL_NET_PLUGIN=ofi\nsrun --container-image=a.sqsh FLAG train";
    assert_eq!(audit("a.sh", &script.replace("FLAG", "")), ["hidden-export", "wrong-net-plugin"]);
    assert_eq!(audit("a.sh", &script.replace("FLAG", "--container-env=NCCL_NET_PLUGIN")), [""; 0]);
    let job = "kind: Job\nspec: {parallelism: 2, template: {spec: {containers: [{env: [{name: NCCL_NET_PLUGIN, value: ofi}, {name: LD_LIBRARY_PATH, value: '/a:MORE'}]}]}}}";
    assert_eq!(audit("a.yaml", job), ["library-path-drops-plugin"]);
    assert_eq!(audit("a.yaml", &job.replace("MORE", SEARCH.split_once('=').unwrap().1)), [""; 0]);
}

#[test]
fn an_images_entry_point_and_nccl_conf_are_read_and_nothing_is_run() {
    let user = user();
    let script = format!(
        "#!/bin/sh\ntouch \"{}\"\necho a >>/etc/hosts\nexport {SEARCH}\nexec \"$@\"\n",
        user.path("ran").display()
    );
    let top = Layer::default().file("/start", script).file("/etc/nccl.conf", "NCCL_NVLS_ENABLE=0\n");
    let target = save(&user, &[&pytorch("2.27.5"), &efa("1.18.0"), &top], json!({"Entrypoint": ["/start"]}));
    let found = findings(&user, &[target]);
    assert_eq!(names(&found), ["nvls-disabled", "writes-etc-hosts"]);
    assert_eq!((&found[1]["file"], &found[1]["line"]), (&json!("oci-archive:image.tar:/start"), &json!(3)));
    assert!(!user.path("ran").exists());
}

#[test]
fn what_may_change_an_images_variables_casts_doubt_and_its_command_does_not() {
    let (user, torch, installer) = (user(), pytorch("2.27.5"), efa("1.18.0"));
    let top = Layer::default()
        .file("/usr/bin/begin", "#!/bin/sh\n. /opt/efa.env\nexec \"$@\"")
        .file("/opt/efa.env", format!("export {SEARCH}"));
    for (config, expected) in [
        (json!({"Entrypoint": ["begin"]}), &[][..]),
        (json!({"Entrypoint": ["sh", "-c", ". /fsx/efa.sh; train"]}), &["net-plugin-missing?"]),
        (json!({"Cmd": ["torchrun", "--nproc-per-node=8", "train.py"]}), &["net-plugin-missing"]),
    ] {
        assert_eq!(names(&findings(&user, &[save(&user, &[&torch, &installer, &top], config)])), expected);
    }
    let hpcx = Layer::default().library("/opt/hpcx/lib/libnccl-net.so", "", &[], &[]);
    expect(&[&torch, &hpcx], "LD_LIBRARY_PATH=/opt/hpcx/lib --machine=efa", &["net-plugin-missing"]);
    expect(&[&torch, &hpcx], "LD_LIBRARY_PATH=/opt/hpcx/lib", &[]);
    expect(&[&installer], "", &[]);

    let linked = Layer::default().link("/opt/amazon/aws-ofi-nccl", "ofi-nccl");
    let replaced = Layer::default().file(&format!("{OLD_FOLDER}/.wh..wh..opq"), "");
    expect(&[&torch, &installer, &linked, &replaced], SEARCH, &[]);
}

#[test]
fn every_form_of_an_image_gives_the_same_stack() {
    let (user, layer) = (user(), efa("1.18.0").pytorch("2.27.5"));
    let stack = |target: &str| {
        user.json(&["doctor", "--json", "-e", SEARCH, target])["stacks"][0]["programs"].clone()
    };
    let expected = stack(&format!("rootfs:{}", layer.root().display()));
    assert_eq!(expected[0]["network"]["loaded"]["version"], "1.18.0");
    let packed = zstd::encode_all(&layer.pack(&[])[..], 1).unwrap();
    let oci = layout(&[layer.pack(&[]), packed], json!({}));
    assert_eq!(stack(&format!("oci:{}", oci.root().display())), expected);
    user.write("image.tgz", oci.pack(&["--gzip"]));
    assert_eq!(stack("oci-archive:image.tgz"), expected);
    let manifest = r#"[{"Config": "c.json", "Layers": ["1/layer.tar", "2/layer.tar"]}]"#;
    let legacy = Layer::default()
        .file("manifest.json", manifest)
        .file("c.json", "{}")
        .file("2/layer.tar", layer.pack(&[]));
    user.write("saved.tar", legacy.link("1/layer.tar", "../2/layer.tar").pack(&[]));
    assert_eq!(stack("docker-archive:saved.tar"), expected);
}

#[test]
fn a_damaged_or_hostile_image_is_a_clear_error() {
    let user = user();
    user.write("a.sh", "export NCCL_NVLS_ENABLE=0");
    let audit = |archive: Vec<u8>| -> Finished {
        user.write("bad.tar", archive);
        user.run(&["doctor", "oci-archive:bad.tar", "a.sh"]).exits(2).prints("nvls-disabled")
    };
    let of_layer = |layer: Vec<u8>| audit(layout(&[layer], json!({})).pack(&[]));
    let mut flipped = pytorch("2.27.5").pack(&["--gzip"]);
    let middle = flipped.len() / 2;
    of_layer(flipped[..middle].to_vec()).says("layer 1 (");
    flipped[middle] ^= 0x55;
    of_layer(flipped).says("layer 1 (");
    let whole = layout(&[Layer::default().file("a", "true text").pack(&[])], json!({})).pack(&[]);
    let at = memchr::memmem::find(&whole, b"true text").unwrap();
    audit([&whole[..at], b"fake", &whole[at + 4..]].concat()).says("does not match its digest");
    audit(whole[..whole.len() / 3].to_vec()).says("cannot read oci-archive:bad.tar");
    let config = json!({"rootfs": {"diff_ids": ["sha256:0123"]}}).to_string();
    let classic =
        Layer::default().file("manifest.json", r#"[{"Config": "c.json", "Layers": ["layer.tar"]}]"#);
    audit(classic.file("c.json", config).file("layer.tar", "").pack(&[])).says("does not match its digest");
    audit(Layer::default().file("a", "").pack(&[])).says("is not an OCI or Docker image");

    of_layer(Layer::default().file("a", "").pack(&["-P", "--transform=s,./a,../../escaped,"]))
        .says("`../../escaped` leaves the image");
    assert!(!user.path("../escaped").exists());
    let half_loop = Layer::default().link("/usr/lib/libnccl-net.so", "again");
    of_layer(half_loop.link("/usr/lib/again", "libnccl-net.so").pack(&[])).says("form a loop");
    let huge = Layer::default().file("zeros", "");
    std::fs::File::options().write(true).open(huge.path("zeros")).unwrap().set_len(1 << 40).unwrap();
    let mut tar = Command::new("tar");
    let mut tar =
        tar.arg("-C").arg(huge.root()).args(["-c", "zeros"]).stdout(Stdio::piped()).spawn().unwrap();
    let mut header = [0; 512];
    std::io::Read::read_exact(&mut tar.stdout.take().unwrap(), &mut header).unwrap();
    tar.wait().unwrap();
    let zeros = zstd::encode_all(&vec![0; 16 << 20][..], 1).unwrap();
    of_layer([zstd::encode_all(&header[..], 1).unwrap(), zeros.repeat(100)].concat())
        .says("decompression bomb");
}

#[test]
fn a_link_out_of_a_folder_stays_in_the_image() {
    let (outside, user) = (Layer::default().nccl("/lib", "2.27.5"), user());
    let target = format!("../../../..{}", outside.path("/lib/libnccl.so.2").display());
    let root = Layer::default().link("/usr/lib/libnccl.so.2", &target);
    user.run(&["doctor", &format!("rootfs:{}", root.root().display())]).exits(0).prints("NCCL       none");
}
