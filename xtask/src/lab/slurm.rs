//! Real Slurm: the controller and its accounting on the head, and node1 and node2 with 8 GPUs each.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use xtask::user::{Finished, User};
use xtask::{succeed, wait_until};

use super::{Lab, shell_on_each};

/// Runs one of Slurm's commands as its administrator, and gives what it printed.
#[track_caller]
pub fn ask(command: &str) -> String {
    let finished = Finished::of(Command::new("sh").args(["-c", command]).stdin(Stdio::null()));
    finished.exits(0).stdout.trim().to_owned()
}

pub fn wait_for_idle_nodes() {
    wait_until("Slurm's nodes to be idle", || {
        ask("sinfo --noheader --partition=all --format='%D %t' || true") == "2 idle"
    });
}

impl Lab {
    pub fn slurm(&self) {
        self.slurm.get_or_init(|| {
            let (script, hosts) = (self.folder.join("scripts/slurm.sh"), self.plain_hosts());
            succeed(Command::new("bash").arg(&script).arg(&self.folder).arg("controller"));
            shell_on_each(hosts, &format!("bash {} {} node", script.display(), self.folder.display()));
        });
        wait_for_idle_nodes();
    }

    /// A new folder that every host sees and every user may write in.
    pub fn shared_folder(&self, prefix: &str) -> PathBuf {
        let folder = tempfile::Builder::new().prefix(prefix).tempdir_in(&self.folder).unwrap().keep();
        fs::set_permissions(&folder, fs::Permissions::from_mode(0o777)).unwrap();
        folder
    }

    /// The entry of config.yml for Slurm, and the cluster's shared folder. Over SSH, the login node is node1.
    pub fn slurm_backend(&self, over_ssh: bool) -> (String, PathBuf) {
        self.slurm();
        // Pyxis can mount no path that has a space.
        let folder = self.shared_folder(if over_ssh { "it's 100% $shared " } else { "shared-" });
        let key = self.folder.join("user-key");
        let login = if over_ssh {
            format!("hostname: node1, user: trainer, private_key: {{path: {key:?}}}, ")
        } else {
            String::new()
        };
        (format!("{{type: slurm, clusters: [{{name: lab, {login}shared_dir: {folder:?}}}]}}"), folder)
    }

    pub fn slurm_user(&self, over_ssh: bool) -> (User, PathBuf) {
        let (user, (backend, folder)) = (self.user(), self.slurm_backend(over_ssh));
        user.write_config(format!("projects: [{{name: main, backends: [{backend}]}}]"));
        (user, folder)
    }
}
