//! Real Kubernetes: the control plane on the head, and kubelets on kube1 and kube2. Each of those offers
//! 8 GPUs and 32 EFAs, which are only counted, and has `localhost/busybox:1` and `localhost/debian:1`.

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Mutex;

use serde_json::Value;
use xtask::user::{Finished, User};
use xtask::{Json, processes, succeed, wait_until};

use super::{CACHE, Host, Lab, cached};

pub struct Cluster {
    lab: PathBuf,
    nodes: Mutex<Vec<Host>>,
}

impl Cluster {
    /// Of `admin`, or of `trainer`, who has the `edit` role in the namespace `team`.
    pub fn kubeconfig(&self, user: &str) -> PathBuf {
        self.lab.join(format!("kubernetes/{user}.yml"))
    }

    /// Runs kubectl as the administrator, in `team`. The arguments are shell.
    pub fn try_kubectl(&self, arguments: &str) -> Finished {
        let script = format!("{} --namespace team {arguments}", cached("kubernetes/bin/kubectl").display());
        let mut shell = Command::new("sh");
        shell.args(["-c", &script]).env("KUBECONFIG", self.kubeconfig("admin")).env("HOME", &self.lab);
        Finished::of(shell.stdin(Stdio::null()))
    }

    #[track_caller]
    pub fn kubectl(&self, arguments: &str) -> String {
        self.try_kubectl(arguments).exits(0).stdout.trim().to_owned()
    }

    #[track_caller]
    pub fn items(&self, kind: &str) -> Vec<Value> {
        self.try_kubectl(&format!("get {kind} -o json")).exits(0).json()["items"].items().to_vec()
    }

    #[track_caller]
    pub fn create(&self, object: &Value) {
        let file = self.lab.join("kubernetes/object.json");
        std::fs::write(&file, object.to_string()).unwrap();
        self.kubectl(&format!("create -f {}", file.display()));
    }

    fn start_node(&self, number: u8) -> Host {
        let host = Host::start(&self.lab, &format!("kube{number}"), 40 + number, "plain");
        host.shell(&format!("bash {0}/scripts/kubelet.sh {0} {CACHE} {number}", self.lab.display()));
        host
    }

    fn wait_for_nodes(&self) {
        let patch = r#"--subresource=status --type=merge -p '{"status": {"capacity": {"nvidia.com/gpu": "8", "vpc.amazonaws.com/efa": "32"}}}'"#;
        let is_ready = |node: &Value| {
            node["status"]["allocatable"]["nvidia.com/gpu"] == "8" && node["spec"]["taints"].is_null()
        };
        wait_until("the kubelets", || {
            self.try_kubectl(&format!("patch node kube1 kube2 {patch}"));
            self.items("nodes").iter().filter(|node| is_ready(node)).count() == 2
        });
    }

    /// Pulls kube2's plug for as long as `action` takes.
    pub fn without_kube2(&self, action: impl FnOnce()) {
        self.nodes.lock().unwrap().pop();
        action();
        self.kubectl("delete node kube2");
        self.nodes.lock().unwrap().push(self.start_node(2));
        self.wait_for_nodes();
    }

    /// Kills the API server for as long as `action` takes, which ends every watch and every shell.
    pub fn without_api_server(&self, action: impl FnOnce()) {
        processes::find_below(1, "kube-apiserver").into_iter().for_each(processes::kill_and_wait);
        action();
        let start = format!("bash {}/kubernetes/start-api-server &", self.lab.display());
        succeed(Command::new("sh").args(["-c", &start]));
        wait_until("the API server", || self.try_kubectl("get --raw /readyz").code == Some(0));
    }

    pub fn on_each_node(&self, action: impl Fn(&Host)) {
        self.nodes.lock().unwrap().iter().for_each(action);
    }

    /// The nodes' processes whose command line holds `text`.
    pub fn processes(&self, text: &str) -> Vec<u32> {
        self.nodes.lock().unwrap().iter().flat_map(|node| node.processes(text)).collect()
    }
}

impl Lab {
    pub fn kubernetes(&self) -> &Cluster {
        self.kubernetes.get_or_init(|| {
            let cluster = Cluster { lab: self.folder.clone(), nodes: Mutex::default() };
            let script = self.folder.join("scripts/kubernetes.sh");
            succeed(Command::new("bash").arg(script).arg(&self.folder).arg(CACHE).env("HOME", &self.folder));
            let nodes = std::thread::scope(|scope| {
                let cluster = &cluster;
                [1, 2]
                    .map(|number| scope.spawn(move || cluster.start_node(number)))
                    .map(|start| start.join().unwrap())
            });
            cluster.nodes.lock().unwrap().extend(nodes);
            cluster.wait_for_nodes();
            cluster
        })
    }

    /// A user with no configuration but a kubeconfig, which has only a namespace's rights.
    pub fn kubernetes_user(&self) -> User {
        self.kubernetes_user_as("trainer")
    }

    pub fn kubernetes_user_as(&self, account: &str) -> User {
        let mut user = self.user();
        user.set_env("KUBECONFIG", self.kubernetes().kubeconfig(account));
        user
    }
}
