//! Real test hosts on one machine. Each is a set of namespaces with its own address, processes, home
//! folder and sshd. The tests run in one more, the head, whose end takes all the others with it.

mod host;
pub mod instances;
pub mod kubernetes;
pub mod postgres;
pub mod slurm;
pub mod vm;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;

use anyhow::{Result, ensure};
pub use host::{Host, ip, shell_on_each};
use xtask::user::User;
use xtask::{succeed, wait_until};

use crate::{repository, run};

/// Where the hosts' unprivileged user can read, which the repository may not be.
const CACHE: &str = "/var/tmp/fabrun-lab";
const INSIDE: &str = "FABRUN_LAB";
const CORPUS: &str = "FABRUN_CORPUS";
pub const REGISTRY_PASSWORD: &str = "pa55 $word'";

pub fn cached(name: &str) -> PathBuf {
    Path::new(CACHE).join(name)
}

/// Installs what `part` needs, then runs this program again, with the same arguments, as the head.
pub fn run_again_inside(build: fn() -> Result<PathBuf>, part: &str) -> Result<()> {
    // The build may replace this program's file, which then has no path.
    let (own_program, binary) = (std::env::current_exe()?, &build()?);
    ensure!(nix::unistd::geteuid().is_root(), "making test hosts needs root");
    let xtask = repository().join("xtask");
    let installer = xtask.join("scripts/install.sh");
    run(Command::new("bash").arg(installer).args([CACHE, "hosts", "schedulers", part]))?;
    let folder = tempfile::Builder::new().prefix("fabrun-lab-").tempdir_in(CACHE)?;
    fs::set_permissions(folder.path(), fs::Permissions::from_mode(0o755))?;
    let mut copy = Command::new("cp");
    run(copy
        .arg("-r")
        .args(["fabrun", "fabrun-agent", "simulator"].map(|name| binary.with_file_name(name)))
        .args([xtask.join("scripts"), xtask.join("fixtures")])
        .arg(folder.path()))?;
    // The binaries are copied to every host and pod, and symbols are a third of their size.
    run(Command::new("strip").args(["fabrun", "fabrun-agent"]).current_dir(folder.path()))?;

    let mut head = Command::new("unshare");
    head.args(["--net", "--mount", "--uts", "--ipc", "--pid", "--kill-child", "--mount-proc"]);
    // bash stays as the first process, to reap the servers that tests start.
    head.args(["bash", "-c", r#""$@"; exit"#, "head"]).arg(own_program).args(std::env::args().skip(1));
    head.env_clear().env("PATH", "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin").env(INSIDE, folder.path());
    head.envs(std::env::vars().filter(|(name, _)| {
        ["FABRUN_EXAMPLES", "FABRUN_PHOTO_STEPS", "CARGO_TARGET_DIR"].contains(&name.as_str())
    }));
    head.envs(std::env::var_os(CORPUS).map(std::path::absolute).transpose()?.map(|folder| (CORPUS, folder)));
    let result =
        run(head.envs(std::env::var_os("TERM").map(|kind| ("TERM", kind))).current_dir(folder.path()));

    // Docker's control groups are the one thing that outlives the namespaces.
    let name = folder.path().file_name().unwrap_or_default();
    let hierarchies =
        fs::read_dir("/sys/fs/cgroup").into_iter().flatten().flatten().map(|entry| entry.path());
    for group in
        hierarchies.chain(["/sys/fs/cgroup".into()]).map(|path| path.join(name)).filter(|path| path.exists())
    {
        let _ = Command::new("find")
            .arg(group)
            .args(["-depth", "-type", "d", "-delete"])
            .stderr(Stdio::null())
            .status();
    }
    result
}

#[derive(Default)]
pub struct Lab {
    pub folder: PathBuf,
    plain: OnceLock<[Host; 2]>,
    docker: OnceLock<[Host; 2]>,
    slurm: OnceLock<()>,
    kubernetes: OnceLock<kubernetes::Cluster>,
    vms: OnceLock<[vm::Vm; 2]>,
}

impl Lab {
    /// The lab, if this process is its head.
    pub fn inside() -> Result<Option<Self>> {
        let Some(folder) = std::env::var_os(INSIDE).map(PathBuf::from) else { return Ok(None) };
        run(Command::new("bash").arg(folder.join("scripts/head.sh")).arg(&folder))?;
        for tool in ["nvidia-smi", "nvidia-container-runtime-hook", "stand-in-nccl", "grow-rdma-counters"] {
            run(Command::new("install")
                .arg(folder.join(format!("fixtures/{tool}.sh")))
                .arg(folder.join("tools").join(tool)))?;
        }
        Ok(Some(Self { folder, ..Self::default() }))
    }

    /// The folder of files that are not part of this repository.
    pub fn corpus(&self) -> PathBuf {
        std::env::var_os(CORPUS)
            .unwrap_or_else(|| panic!("this test needs {CORPUS}; see docs/testing.md"))
            .into()
    }

    /// node1 and node2, which report 8 GPUs each.
    pub fn plain_hosts(&self) -> &[Host; 2] {
        self.plain.get_or_init(|| {
            [Host::start(&self.folder, "node1", 11, "plain"), Host::start(&self.folder, "node2", 12, "plain")]
        })
    }

    /// New hosts from gpu1 on, for a test that changes them. `rdma` is their kind of fabric and number of NICs.
    pub fn own_hosts(&self, count: u8, rdma: Option<(&str, u8)>) -> Vec<Host> {
        let start = |number: u8| {
            let name = format!("gpu{number}");
            let _ = fs::remove_dir_all(self.folder.join("hosts").join(&name).join("tmp"));
            let host = Host::start(&self.folder, &name, 60 + number, "plain");
            if let Some((kind, nics)) = rdma {
                host.present_rdma(&self.folder, kind, nics);
            }
            host
        };
        (1..=count).map(start).collect()
    }

    /// New hosts, and a user whose cluster `lab` they are.
    #[track_caller]
    pub fn own_fleet(&self, count: u8, rdma: Option<(&str, u8)>) -> (Vec<Host>, User) {
        let hosts = self.own_hosts(count, rdma);
        let user = self.user_with(&hosts);
        (hosts, user)
    }

    /// dock1 and dock2, which also have Docker, the images `debian` and `busybox`, and RDMA devices.
    /// A registry at head:5000 has `private:1`, behind a password.
    pub fn docker_hosts(&self) -> &[Host; 2] {
        self.docker.get_or_init(|| {
            let hosts = [1, 2].map(|n| Host::start(&self.folder, &format!("dock{n}"), 20 + n, "docker"));
            let import = format!(
                r#"docker import {CACHE}/debian.tar debian
                    docker import -c 'ENV PATH=/bin FROM_IMAGE=yes' -c 'WORKDIR /app' \
                        -c 'ENTRYPOINT ["echo", "entrypoint"]' -c 'CMD ["cmd"]' {CACHE}/busybox.tar busybox"#
            );
            shell_on_each(&hosts, &import);
            self.start_registry(&hosts[0]);
            hosts
        })
    }

    fn start_registry(&self, pusher: &Host) {
        let folder = self.folder.display();
        let passwords =
            Command::new("htpasswd").args(["-nbB", "ada", REGISTRY_PASSWORD]).output().unwrap().stdout;
        fs::write(self.folder.join("htpasswd"), passwords).unwrap();
        fs::write(self.folder.join("password"), REGISTRY_PASSWORD).unwrap();
        let config = format!(
            "{{version: 0.1, storage: {{filesystem: {{rootdirectory: {folder}/registry}}}}, http: {{addr: '10.77.0.1:5000'}}, \
             auth: {{htpasswd: {{realm: lab, path: {folder}/htpasswd}}}}}}"
        );
        fs::write(self.folder.join("registry.yml"), config).unwrap();
        succeed(Command::new("sh").args(["-c", "docker-registry serve registry.yml >registry.log 2>&1 &"]));
        wait_until("the registry", || std::net::TcpStream::connect("10.77.0.1:5000").is_ok());
        pusher.shell(&format!(
            "export DOCKER_CONFIG=/run/docker-login; docker login -u ada --password-stdin head:5000 <{folder}/password
             docker import {CACHE}/busybox.tar head:5000/private:1
             docker push head:5000/private:1; docker rmi head:5000/private:1"
        ));
    }

    /// A user with no fleet, no SSH configuration, and the hosts' key in `key`.
    pub fn user(&self) -> User {
        let _ = fs::remove_dir_all("/root/.ssh");
        fs::create_dir("/root/.ssh").unwrap();
        let user = User::new(self.folder.join("fabrun"));
        user.write("key", fs::read(self.folder.join("user-key")).unwrap());
        user
    }

    /// A user with the cluster `lab` of these hosts.
    #[track_caller]
    pub fn user_with(&self, hosts: &[Host]) -> User {
        let user = self.user();
        let names: Vec<_> = hosts.iter().map(|host| host.name.as_str()).collect();
        user.fleet(&fleet_of(&names.join(", ")), &[]).exits(0);
        user
    }

    pub fn compile_with_mpi(&self, fixture: &str, program: &Path) {
        succeed(Command::new("mpicc").arg(self.folder.join("fixtures").join(fixture)).arg("-o").arg(program));
    }

    pub fn explore(&self, command: &[String]) -> Result<()> {
        self.docker_hosts();
        self.slurm();
        let kubeconfig = self.kubernetes().kubeconfig("trainer");
        let ssh_config = format!("User trainer\nIdentityFile {}/user-key\n", self.folder.display());
        fs::write("/root/.ssh/config", ssh_config)?;
        eprintln!(
            "Hosts: node1 and node2 with Slurm, dock1 and dock2 with Docker, kube1 and kube2 with Kubernetes. Leaving the shell removes them."
        );
        let mut shell = Command::new(command.first().map_or("bash", String::as_str));
        let tools = cached("kubernetes/bin");
        let path = format!("{}:{}:{}", self.folder.display(), tools.display(), std::env::var("PATH")?);
        shell.args(command.iter().skip(1));
        run(shell.env("HOME", "/root").env("PATH", path).env("KUBECONFIG", kubeconfig))
    }
}

/// The lines of the cluster `lab`, given its hosts as the items of a YAML list.
pub fn fleet_of(hosts: &str) -> String {
    format!(
        "name: lab\nplacement: cluster\nssh_config:\n  user: trainer\n  identity_file: key\n  hosts: [{hosts}]\n"
    )
}
