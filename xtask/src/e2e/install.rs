//! The binary on a host that has musl and no glibc.

use std::process::Command;

use xtask::user::User;

use crate::lab::{Host, Lab};
use crate::{dist, run};

super::tests![
    a_dynamic_binary_says_why_it_cannot_run_there,
    the_archive_runs_a_job_on_a_host_with_another_c_library
];

const FLEET: &str = "name: musl\nssh_config: {user: jumper, identity_file: key, hosts: [spare]}";

fn with_key(lab: &Lab, user: User) -> User {
    user.write("key", std::fs::read(lab.folder.join("jump-key")).unwrap());
    user
}

fn a_dynamic_binary_says_why_it_cannot_run_there(lab: &Lab) {
    let _host = Host::start(&lab.folder, "spare", 31, "musl");
    with_key(lab, lab.user()).fleet(FLEET, &[]).exits(1).says("another C library").says("release archive");
}

fn the_archive_runs_a_job_on_a_host_with_another_c_library(lab: &Lab) {
    assert!(dist::archive().exists(), "run `cargo xtask dist` first");
    run(Command::new("tar").arg("-xzf").arg(dist::archive())).unwrap();
    let (_host, folder) = (Host::start(&lab.folder, "spare", 31, "musl"), lab.folder.join(dist::name()));
    // First the small agent goes there, and then `fabrun` itself.
    for has_small_agent in [true, false] {
        let user = with_key(lab, User::new(folder.join("fabrun")));
        user.fleet(FLEET, &[]).exits(0);
        user.write("sent.txt", "sent\n");
        let printed = user.task("files: [sent.txt]\ncommands: [cat sent.txt, ls /lib]").exits(0).stdout;
        assert!(
            printed.starts_with("sent\n") && printed.contains("ld-musl") && !printed.contains("libc.so"),
            "{printed}"
        );
        if has_small_agent {
            std::fs::remove_file(folder.join(format!("fabrun-agent-linux-{}", std::env::consts::ARCH)))
                .unwrap();
        }
    }
}
