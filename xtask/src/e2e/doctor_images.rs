//! `fabrun doctor` beside the real loader, real wheels, Docker and a registry.

use std::fs;
use std::process::Command;

use serde_json::Value;
use xtask::images::{Layer, OFI_FOLDER, SITE_PACKAGES};
use xtask::user::Finished;
use xtask::{Json, succeed};

use crate::lab::{Lab, cached};

super::tests![
    the_resolver_agrees_with_the_real_loader,
    real_wheels_give_their_versions,
    images_come_from_docker_and_from_a_registry
];

const FOLDERS: [&str; 5] = ["/a", "/b", "/c", "/cached", "/lib/x86_64-linux-gnu"];
const IMAGES: usize = 200;
const NCCL: &str = r#"void *dlopen(const char *, int); const char *banner = "NCCL version 2.27.5+cuda12.9";
    __attribute__((constructor)) static void start(void) { void *volatile plugin = dlopen("libnccl-net.so", 2); (void)plugin; }"#;
/// Loads its argument as Python would, and lists what it then has.
const PROGRAM: &str = r#"
    #define _GNU_SOURCE
    #include <link.h>
    #include <stdio.h>
    #include <stdlib.h>
    static int show(struct dl_phdr_info *object, size_t size, void *data) { char *path = realpath(object->dlpi_name, 0); return path && puts(path) < 0; }
    int main(int count, char **words) { return count > 1 && !dlopen(words[1], RTLD_NOW) ? 127 : dl_iterate_phdr(show, 0); }"#;

/// The same choices in every run.
struct Random(u64);

impl Random {
    fn roll(&mut self, sides: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 33) as usize % sides
    }
}

/// Each kind of object, linked with each kind of search path, as `INDEX/NAME`.
fn objects() -> (Layer, usize) {
    let lists = ["/a", "/b:/c", "$ORIGIN", "$ORIGIN/../c"];
    let with_paths = ["--disable-new-dtags", "--enable-new-dtags"]
        .into_iter()
        .flat_map(|tag| lists.map(|list| format!("-Wl,{tag},-rpath,{list}")));
    let flags: Vec<_> = with_paths.chain(["-O0".into(), "-O0".into()]).collect();
    let mut layer = Layer::default().library("libfabric.so.1", "", &[], &[]);
    for (index, flag) in flags.iter().enumerate() {
        layer = layer
            .library(&format!("{index}/libnccl.so.2"), NCCL, &["libc.so.6"], &[flag])
            .library(
                &format!("{index}/libnccl-net.so"),
                "int ncclNetPlugin_v10;",
                &["libfabric.so.1"],
                &[flag],
            )
            .library(&format!("{index}/libtorch_cuda.so"), "", &["libnccl.so.2"], &[flag])
            .compile(&format!("{index}/all_reduce_perf"), PROGRAM, &["libnccl.so.2"], &[flag])
            .compile(&format!("{index}/python3"), PROGRAM, &[], &[flag]);
    }
    (layer, flags.len())
}

fn the_resolver_agrees_with_the_real_loader(lab: &Lab) {
    let (user, (objects, variants), mut random) = (lab.user(), objects(), Random(1));
    let mut ways = std::collections::BTreeSet::new();
    for number in 0..IMAGES {
        let image = Layer::default().file("/etc/ld.so.conf", "/cached\n").link("/linked", "b");
        for file in ["/lib64/ld-linux-x86-64.so.2", "/lib/x86_64-linux-gnu/libc.so.6", "/bin/busybox"] {
            fs::copy(file, image.path(file)).unwrap();
        }
        let place = |random: &mut Random, name: &str, folder: &str| {
            let source = if name == "libfabric.so.1" {
                name.to_owned()
            } else {
                format!("{}/{name}", random.roll(variants))
            };
            fs::copy(objects.path(&source), image.path(&format!("{folder}/{name}"))).unwrap();
        };
        for (folder, name) in FOLDERS.iter().flat_map(|folder| {
            ["libnccl.so.2", "libnccl-net.so", "libfabric.so.1"].map(|name| (folder, name))
        }) {
            if random.roll(5) < 3 {
                place(&mut random, name, folder);
            }
        }
        let torch = format!("{SITE_PACKAGES}/torch/lib/libtorch_cuda.so");
        let command = if number % 2 == 0 {
            place(&mut random, "all_reduce_perf", "/a");
            vec!["/a/all_reduce_perf"]
        } else {
            place(&mut random, "python3", "/opt/venv/bin");
            place(&mut random, "libtorch_cuda.so", torch.rsplit_once('/').unwrap().0);
            vec!["/opt/venv/bin/python3", &torch]
        };
        if random.roll(3) > 0 {
            let format = ["new", "compat"][random.roll(2)];
            succeed(Command::new("ldconfig").arg("-r").arg(image.root()).args(["-c", format]));
        }
        let search = ["", "", "/c:/a", "/gone:/linked", "/b;/c"][random.roll(5)];
        let preloads =
            ["", "", "", "", "/b/libnccl.so.2", "libfabric.so.1", "/c/libfabric.so.1 libnccl.so.2"];
        let preload = preloads[random.roll(7)];
        let variables = [format!("LD_LIBRARY_PATH={search}"), format!("LD_PRELOAD={preload}")];
        // `$ORIGIN` of a program is read from /proc.
        let script =
            r#"mkdir "$0/proc" && mount --rbind /proc "$0/proc" && exec chroot "$0" /bin/busybox env "$@""#;
        let mut unshare = Command::new("unshare");
        unshare.args(["--mount", "sh", "-c", script]).arg(image.root());
        let real = Finished::of(unshare.args(&variables).args(&command));
        let target = format!("rootfs:{}", image.root().display());
        let report =
            user.run(&["doctor", "--json", &target, "-e", &variables[0], "-e", &variables[1]]).json();
        let program = &report["stacks"][0]["programs"][0];
        let context = format!("image {number}, {variables:?}: {real:?} {program:#}");
        if real.code != Some(0) {
            assert!(real.code == Some(127) && program["path"].is_null(), "{context}");
            continue;
        }
        for (name, library) in [
            ("libnccl.so.2", &program["nccl"]),
            ("libnccl-net.so", &program["network"]["loaded"]),
            ("libfabric.so.1", &program["libfabric"]),
        ] {
            let loaded = real.stdout.lines().find(|path| path.ends_with(name));
            assert_eq!(library["path"].as_str(), loaded, "{context}");
            ways.extend(library["found_by"].as_str().map(str::to_owned));
        }
    }
    assert_eq!(
        Vec::from_iter(ways),
        ["LD_LIBRARY_PATH", "LD_PRELOAD", "RPATH", "RUNPATH", "ld.so.cache", "the default folders"]
    );
}

fn real_wheels_give_their_versions(lab: &Lab) {
    let user = lab.user();
    let stack = |folder: &str| {
        user.json(&["doctor", "--json", &format!("rootfs:{}", cached(folder).display())])["stacks"][0].clone()
    };
    assert_eq!(stack("nccl")["nccl_files"][0]["version"], "2.27.5");

    let ask = "import torch; print('.'.join(map(str, torch.cuda.nccl.version()))); print(open('/proc/self/maps').read())";
    let real = Finished::of(Command::new(cached("torch/bin/python")).args(["-c", ask])).exits(0);
    let nccl = &stack("torch")["programs"][0]["nccl"];
    assert!(nccl["found_by"] == "RPATH" || nccl["found_by"] == "RUNPATH", "{nccl:#}");
    let path = format!("{}{}\n", cached("torch").display(), nccl["path"].text());
    real.prints(&path).prints(&format!("{}\n", nccl["version"].text()));
}

fn images_come_from_docker_and_from_a_registry(lab: &Lab) {
    let host = &lab.docker_hosts()[0];
    let old = Layer::default()
        .ofi("/usr/lib/libnccl-net.so", "1.14.0", &[])
        .nccl("/usr/lib", "2.26.5")
        .pytorch("2.27.5");
    let context = old.ofi(&format!("{OFI_FOLDER}/libnccl-net.so"), "1.18.0", &[]).pack(&[]);
    fs::write(lab.folder.join("stack.tar"), context).unwrap();
    let folder = lab.folder.display();
    let doctor = |target: &str| format!("{folder}/fabrun doctor --json {target} 2>&1 || true");
    host.shell(&format!(
        "mkdir /tmp/stack; cd /tmp/stack; cp {folder}/stack.tar .; export DOCKER_CONFIG=/run/docker-login DOCKER_BUILDKIT=0
         printf 'FROM busybox\\nADD stack.tar /\\nENV LD_LIBRARY_PATH=/usr/lib:{OFI_FOLDER}\\n' >Dockerfile; docker build -t reviewed .
         echo 'RUN rm /usr/lib/libnccl-net.so /usr/lib/libnccl.so.2' >>Dockerfile; docker build --network none -t corrected .
         docker save -o saved.tar corrected"
    ));
    let rules = |target: &str| {
        let printed = host.shell(&doctor(target));
        let report: Value = serde_json::from_str(&printed).expect(&printed);
        assert_eq!(report["stacks"][0]["programs"][0]["nccl"]["version"], "2.27.5");
        Vec::from_iter(report["findings"].items().iter().map(|finding| finding["rule"].text().to_owned()))
    };
    assert_eq!(
        rules("docker:reviewed"),
        ["shadowed-plugin", "tuner-missing", "several-nccl", "untested-nccl"]
    );
    assert_eq!((rules("docker:corrected"), rules("docker-archive:/tmp/stack/saved.tar")), (vec![], vec![]));
    assert!(host.shell(&doctor("docker:absent")).contains("No such image"));

    // Only a registry on loopback may do without TLS, so this is a second server of the same store.
    host.shell(&format!(
        "export DOCKER_CONFIG=/run/docker-login; docker tag reviewed head:5000/reviewed:1; docker push head:5000/reviewed:1
         sed s/10.77.0.1:/127.0.0.1:/ {folder}/registry.yml >/tmp/stack/registry.yml
         docker-registry serve /tmp/stack/registry.yml >/dev/null 2>&1 &
         until docker login -u ada --password-stdin 127.0.0.1:5000 <{folder}/password; do sleep 0.05; done"
    ));
    assert!(
        host.shell(&doctor("registry:127.0.0.1:5000/reviewed:1")).contains("`docker login` if it is private")
    );
    let pulled = host
        .shell(&format!("DOCKER_CONFIG=/run/docker-login {}", doctor("registry:127.0.0.1:5000/reviewed:1")));
    assert!(pulled.contains("shadowed-plugin") && pulled.contains("several-nccl"), "{pulled}");
}
