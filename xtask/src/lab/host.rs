use std::fs::{self, File};
use std::net::{Ipv4Addr, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use xtask::user::Finished;
use xtask::{processes, succeed, wait_for, wait_until};

pub struct Host {
    pub name: String,
    pub folder: PathBuf,
    /// Its first process, as the head sees it.
    pub pid: u32,
    unshare: Child,
}

impl Host {
    /// Its address is 10.77.0.`number`. A host that is started again keeps its disk and its key.
    pub fn start(lab: &Path, name: &str, number: u8, kind: &str) -> Self {
        let folder = lab.join("hosts").join(name);
        fs::create_dir_all(&folder).unwrap();
        let _ = fs::remove_file(folder.join("ready"));
        let log = File::create(folder.join("host.log")).unwrap();
        let mut command = Command::new("unshare");
        command.args(["--net", "--mount", "--uts", "--ipc", "--pid", "--kill-child", "--mount-proc", "bash"]);
        command.arg(lab.join("scripts/host.sh")).arg(lab).args([name, &format!("10.77.0.{number}"), kind]);
        let unshare =
            command.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap();
        let pid = wait_for("the host's first process", || processes::children(unshare.id()).pop());
        let mut host = Self { name: name.to_owned(), folder, pid, unshare };

        // A fixed MAC address, so that the head's ARP entry still holds after a restart.
        let peer = format!("peer name eth0 address 02:00:00:00:00:{number:02x} netns {pid}");
        ip(&format!("link add {name} master lab0 up type veth {peer}"));
        wait_until(name, || {
            let log = || fs::read_to_string(host.folder.join("host.log")).unwrap();
            assert!(host.unshare.try_wait().unwrap().is_none(), "{name} did not start: {}", log());
            host.folder.join("ready").exists()
                && TcpStream::connect((Ipv4Addr::new(10, 77, 0, number), 22)).is_ok()
        });
        host
    }

    /// Runs a script as root on the host, and gives what it printed.
    #[track_caller]
    pub fn shell(&self, script: &str) -> String {
        let mut command = Command::new("nsenter");
        command.args(["--target", &self.pid.to_string(), "--net", "--mount", "--uts", "--ipc", "--pid"]);
        command.args(["sh", "-ec", script]);
        Finished::of(command.stdin(Stdio::null())).exits(0).stdout
    }

    /// The host's processes whose command line holds `text`.
    pub fn processes(&self, text: &str) -> Vec<u32> {
        processes::find_below(self.pid, text)
    }

    /// `kind` is `efa`, `infiniband` or `roce`.
    pub fn present_rdma(&self, lab: &Path, kind: &str, nics: u8) {
        self.shell(&format!("bash {}/scripts/rdma.sh {kind} {nics}", lab.display()));
    }

    /// Drops all that passes between this host and the head, and nothing else.
    pub fn set_link_to_head(&self, up: bool) {
        self.shell(&format!("ip route {} blackhole 10.77.0.1", if up { "delete" } else { "add" }));
    }

    pub fn set_link(&self, up: bool) {
        ip(&format!("link set {} {}", self.name, if up { "up" } else { "down" }));
    }
}

impl Drop for Host {
    /// Simulates a power loss: no process can shut down cleanly.
    fn drop(&mut self) {
        let _ = Command::new("ip").args(["link", "delete", &self.name]).output();
        processes::kill_and_wait(self.pid);
        let _ = self.unshare.wait();
    }
}

#[track_caller]
pub fn shell_on_each(hosts: &[Host], script: &str) {
    for host in hosts {
        host.shell(script);
    }
}

pub fn ip(arguments: &str) {
    succeed(Command::new("ip").args(arguments.split(' ')));
}
