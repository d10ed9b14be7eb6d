//! A PostgreSQL server of a test's own, on the head's loopback.

use std::path::PathBuf;
use std::process::Command;

use nix::sys::signal::Signal;
use tempfile::TempDir;
use xtask::user::{Finished, Running, User};
use xtask::{processes, succeed, wait_until};

use super::Lab;

pub struct Postgres {
    server: Option<Running>,
    folder: TempDir,
}

fn program(name: &str) -> Command {
    let versions = std::fs::read_dir("/usr/lib/postgresql").unwrap().flatten().map(|entry| entry.path());
    let path: PathBuf = versions.max().unwrap().join("bin").join(name);
    let mut command = Command::new("setpriv");
    command.args(["--reuid=postgres", "--regid=postgres", "--clear-groups"]).arg(path);
    command
}

impl Postgres {
    /// Makes it the database of `operator`'s servers.
    pub fn for_user(lab: &Lab, operator: &mut User) -> Self {
        let folder = tempfile::tempdir_in(&lab.folder).unwrap();
        succeed(Command::new("chown").arg("postgres:").arg(folder.path()));
        Finished::of(program("initdb").args(["--no-sync", "--auth=trust"]).arg(folder.path())).exits(0);
        operator.set_env("FABRUN_DATABASE_URL", "postgresql://postgres@127.0.0.1/postgres");
        let mut postgres = Self { server: None, folder };
        postgres.start();
        postgres
    }

    pub fn start(&mut self) {
        let mut server = Running::start(program("postgres").args(["-k", "", "-D"]).arg(self.folder.path()));
        server.wait_for_text("ready to accept connections");
        self.server = Some(server);
    }

    pub fn sql(&self, statement: &str) {
        Finished::of(program("psql").args(["-h", "127.0.0.1", "-c", statement])).exits(0);
    }

    /// Kills PostgreSQL with no shutdown, so that it has to recover.
    pub fn crash(&mut self) {
        let Some(mut server) = self.server.take() else { return };
        processes::signal(server.child.id(), Signal::SIGQUIT);
        wait_until("PostgreSQL to end", || server.child.try_wait().unwrap().is_some());
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.crash();
    }
}
