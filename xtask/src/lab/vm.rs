//! A test host with a kernel of its own, under QEMU's emulation: systemd, control groups, NFS and Soft-RoCE.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use xtask::user::Finished;
use xtask::{succeed, wait_until};

use super::{Lab, cached};

pub struct Vm {
    pub name: String,
    key: PathBuf,
    console: PathBuf,
    qemu: Child,
}

impl Lab {
    /// vm1 and vm2, at 10.77.0.81 and 82, with `rxe0` on a link of their own. `trainer` has a home on each, and
    /// `roamer` has one in /shared, once that is mounted. Both have `nccl_exchange`.
    pub fn vms(&self) -> &[Vm; 2] {
        self.vms.get_or_init(|| {
            let shell =
                |script: &str| succeed(Command::new("sh").args(["-ec", script]).current_dir(&self.folder));
            shell("ip link add rdma0 up type bridge");
            let vms = [1, 2].map(|number| {
                shell(&format!(
                    "ip tuntap add vm{number}-0 mode tap; ip link set vm{number}-0 master lab0 up
                     ip tuntap add vm{number}-1 mode tap; ip link set vm{number}-1 master rdma0 mtu 4200 up"
                ));
                Vm::start(self, number)
            });
            shell("cc -O1 -rdynamic -Wl,-soname,libnvidia-ml.so.1 -o nccl_exchange fixtures/nccl_exchange.c");
            for vm in &vms {
                vm.wait_for_boot("");
                vm.install(&self.folder.join("nccl_exchange"), "/usr/local/bin/nccl_exchange");
            }
            vms
        })
    }
}

impl Vm {
    fn start(lab: &Lab, number: u8) -> Self {
        let (name, key, image) = (format!("vm{number}"), lab.folder.join("user-key"), cached("vm"));
        let public_key = fs::read_to_string(key.with_extension("pub")).unwrap();
        let console = lab.folder.join(format!("{name}.console"));
        let libraries =
            ["usr/lib", "lib"].map(|folder| image.join(format!("qemu/{folder}/x86_64-linux-gnu")));
        // The kernel shares the cores out by session, and a machine that is starved misses its leases.
        let mut qemu = Command::new("setsid");
        qemu.arg("qemu/usr/bin/qemu-system-x86_64");
        qemu.current_dir(&image).env("LD_LIBRARY_PATH", std::env::join_paths(&libraries).unwrap());
        // The disk's changes go to a temporary file.
        qemu.env("QEMU_MODULE_DIR", libraries[0].join("qemu")).env("TMPDIR", &lab.folder);
        let hardware = "-accel tcg -cpu Nehalem -m 1536 -nodefaults -display none -serial stdio -device virtio-rng-pci \
            -L qemu/usr/share/qemu -L qemu/usr/share/seabios -kernel kernel -initrd initrd \
            -drive file=disk,format=raw,if=virtio,snapshot=on";
        qemu.args(hardware.split(' ')).arg("-append").arg(format!(
            "console=ttyS0 quiet mitigations=off net.ifnames=0 cryptomgr.notests apparmor=0 systemd.hostname={name} lab.key={}",
            public_key.split(' ').nth(1).unwrap()
        ));
        for link in [0, 1] {
            qemu.args(["-netdev", &format!("tap,id=eth{link},ifname={name}-{link},script=no,downscript=no")]);
            let device =
                format!("virtio-net-pci,netdev=eth{link},mac=02:00:00:00:8{link}:0{number},romfile=");
            qemu.args(["-device", &device]);
        }
        let log = File::create(&console).unwrap();
        let qemu = qemu.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap();
        Self { name, key, console, qemu }
    }

    fn ssh(&self, script: &str, input: impl Into<Stdio>) -> Finished {
        let mut ssh = Command::new("ssh");
        ssh.args(["-F", "none", "-l", "root", "-i"]).arg(&self.key);
        for option in [
            "StrictHostKeyChecking=no",
            "UserKnownHostsFile=/dev/null",
            "LogLevel=ERROR",
            "BatchMode=yes",
            "ServerAliveInterval=10",
            "KexAlgorithms=curve25519-sha256",
        ] {
            ssh.args(["-o", option]);
        }
        Finished::of(ssh.args([&self.name, &format!("set -e; {script}")]).stdin(input))
    }

    /// Runs a script as root, and gives what it printed.
    #[track_caller]
    pub fn shell(&self, script: &str) -> String {
        self.ssh(script, Stdio::null()).exits(0).stdout
    }

    pub fn install(&self, file: &std::path::Path, path: &str) {
        self.ssh(&format!("install /dev/stdin {path}"), File::open(file).unwrap()).exits(0);
    }

    /// Waits for another boot than the one with this id.
    fn wait_for_boot(&self, earlier: &str) {
        wait_until(&format!("{} to boot", self.name), || {
            let said = fs::read_to_string(&self.console).unwrap_or_default();
            assert!(!said.contains("Kernel panic") && !said.contains("qemu-system"), "{said}");
            let boot_id = "systemctl is-system-running --wait >&2 || :; cat /proc/sys/kernel/random/boot_id";
            let answer = self.ssh(boot_id, Stdio::null());
            answer.code == Some(0) && answer.stdout != earlier && !answer.stderr.contains("stopping")
        });
    }

    /// Shuts down cleanly, and returns once it is up again.
    pub fn reboot(&self) {
        self.wait_for_boot(&self.shell("cat /proc/sys/kernel/random/boot_id; systemd-run -q --on-active=1 --timer-property=AccuracySec=1 systemctl reboot"));
    }

    /// Runs `script` now, and `undo` when the result is dropped, since the tests share the machines.
    #[track_caller]
    pub fn change<'a>(&'a self, script: &str, undo: &'a str) -> Change<'a> {
        self.shell(script);
        Change(self, undo)
    }
}

pub struct Change<'a>(&'a Vm, &'a str);

impl Drop for Change<'_> {
    fn drop(&mut self) {
        let undone = self.0.ssh(self.1, Stdio::null());
        assert!(undone.code == Some(0) || std::thread::panicking(), "{undone:?}");
    }
}

impl Drop for Vm {
    fn drop(&mut self) {
        let _ = self.qemu.kill().and_then(|()| self.qemu.wait());
    }
}
