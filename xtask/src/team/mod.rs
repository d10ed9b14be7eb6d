//! A team's server, and those who call it.

mod http;
mod receiver;

use std::path::PathBuf;

pub use http::{Answer, Client};
use nix::sys::signal::Signal;
pub use receiver::Receiver;

use crate::processes;
use crate::user::{Running, User};

pub const ADMIN_TOKEN: &str = "a-token-for-the-administrator";

/// `fabrun server` in the foreground.
pub struct Server {
    pub process: Running,
    pub url: String,
    binary: PathBuf,
}

impl Server {
    /// Returns once it is active.
    #[track_caller]
    pub fn start(operator: &User, flags: &[&str]) -> Self {
        Self::start_until(operator, flags, "it is active at")
    }

    #[track_caller]
    pub fn start_until(operator: &User, flags: &[&str], text: &str) -> Self {
        let port = if flags.contains(&"--port") { &[][..] } else { &["--port", "0"] };
        let mut command = operator.command(&[&["server"], port, flags].concat());
        let mut process = Running::start(command.env("FABRUN_SERVER_ADMIN_TOKEN", ADMIN_TOKEN));
        process.wait_for_text(text);
        let url = process.stderr().split("listening at ").nth(1).unwrap().lines().next().unwrap().to_owned();
        Self { process, url, binary: command.get_program().into() }
    }

    pub fn pid(&self) -> u32 {
        self.process.child.id()
    }

    pub fn client(&self, token: &str) -> Client {
        Client::new(&self.url).with("authorization", &format!("Bearer {token}"))
    }

    pub fn admin(&self) -> Client {
        self.client(ADMIN_TOKEN)
    }

    /// Somebody on another machine.
    pub fn user_with(&self, token: &str) -> User {
        let mut user = User::new(&self.binary);
        user.env.extend([("FABRUN_SERVER".into(), self.url.clone()), ("FABRUN_TOKEN".into(), token.into())]);
        user
    }

    /// Gives the new user, and their token.
    #[track_caller]
    pub fn add(&self, name: &str, role: &str) -> (User, String) {
        let added = self.user_with(ADMIN_TOKEN).run(&["user", "add", name, "--role", role]).exits(0);
        (self.user_with(added.stdout.trim()), added.stdout.trim().to_owned())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if self.process.child.try_wait().is_ok_and(|status| status.is_none()) && !std::thread::panicking() {
            processes::signal(self.pid(), Signal::SIGTERM);
            let _ = self.process.child.wait();
        }
    }
}
