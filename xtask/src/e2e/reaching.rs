//! Getting to a host and starting the agent there, and what is said when that fails.

use std::fs;

use xtask::user::{Finished, User};

use crate::lab::{Host, Lab, fleet_of};

super::tests![
    a_jump_host_with_its_own_user_and_key,
    the_users_own_ssh_configuration,
    a_key_written_into_the_file,
    login_scripts_may_print,
    an_unreachable_host_and_a_refused_key_are_named,
    host_keys_are_checked,
    a_binary_that_cannot_run_is_explained,
    a_full_disk_is_named_and_stops_no_running_job,
    a_task_waits_for_a_fleet_that_is_coming_up,
];

/// A host that the test may damage.
fn spare(lab: &Lab) -> Host {
    let _ = fs::remove_dir_all(lab.folder.join("hosts/spare"));
    Host::start(&lab.folder, "spare", 31, "plain")
}

#[track_caller]
fn apply_spare(user: &User) -> Finished {
    user.fleet(&fleet_of("spare"), &[])
}

/// A host at 10.88.0.2, which node1 can reach and the head cannot.
fn behind_node1(lab: &Lab) -> Host {
    let host = spare(lab);
    host.shell("ip address flush dev eth0; ip address add 10.88.0.2/24 dev eth0");
    lab.plain_hosts()[0].shell("ip route replace 10.88.0.0/24 dev eth0");
    host.shell("ip route add 10.77.0.11 dev eth0");
    host
}

fn a_jump_host_with_its_own_user_and_key(lab: &Lab) {
    let _host = behind_node1(lab);
    let user = lab.user();
    user.fleet(&fleet_of("10.88.0.2"), &[]).exits(1).says("10.88.0.2: ").says("Network is unreachable");

    user.write("100% \"jump\" key", fs::read(lab.folder.join("jump-key")).unwrap());
    let jump = "  proxy_jump: {hostname: node1, user: jumper, identity_file: '100% \"jump\" key'}";
    user.fleet(&(fleet_of("10.88.0.2") + jump), &[]).exits(0);
    user.task("commands: [hostname]").exits(0).prints("spare");
}

fn the_users_own_ssh_configuration(lab: &Lab) {
    let _host = behind_node1(lab);
    let user = lab.user();
    let keys = lab.folder.display();
    let config = format!(
        "Host gpu\n HostName 10.88.0.2\n User trainer\n IdentityFile {keys}/user-key\n ProxyJump gate\n\
         RequestTTY force\n RemoteCommand tmux\n\
         Host gate\n HostName node1\n User jumper\n IdentityFile {keys}/jump-key\n StrictHostKeyChecking accept-new\n"
    );
    fs::write("/root/.ssh/config", &config).unwrap();
    user.fleet("ssh_config: {hosts: [gpu]}", &[]).exits(0);
    user.task("commands: [hostname]").exits(0).prints("spare");
    assert_eq!(fs::read_to_string("/root/.ssh/config").unwrap(), config);
}

fn a_key_written_into_the_file(lab: &Lab) {
    lab.plain_hosts();
    let user = lab.user();
    let key = serde_json::json!({ "public": "unused", "private": user.read("key") });
    user.fleet(&format!("ssh_config: {{user: trainer, ssh_key: {key}, hosts: [node1]}}"), &[])
        .exits(0)
        .prints("idle");
}

fn login_scripts_may_print(lab: &Lab) {
    let host = spare(lab);
    host.shell(r"echo 'printf Welcome; echo careful >&2' >/home/trainer/.bashrc");
    let hosts = [host];
    assert_eq!(lab.user_with(&hosts).task("commands: [hostname]").exits(0).stdout, "spare\n");

    hosts[0].shell("echo 'echo Your allocation has expired; exit 1' >/home/trainer/.bashrc");
    apply_spare(&lab.user()).exits(1).says("spare: the account gives no shell; it says: Your allocation");
}

fn an_unreachable_host_and_a_refused_key_are_named(lab: &Lab) {
    lab.plain_hosts();
    let user = lab.user();
    let hosts = "node1, {hostname: node2, user: jumper}, {hostname: 10.77.0.12, port: 2222}, nowhere";
    let applied = user.fleet(&fleet_of(hosts), &[]).exits(1).prints("idle");
    applied
        .says("node2: the key was refused")
        .says("10.77.0.12: connect to host 10.77.0.12 port 2222: Connection refused")
        .says("nowhere: Could not resolve hostname");
    user.task("commands: [hostname]").exits(0).prints("node1");
    user.task("instances: [lab-1]\ncommands: [hostname]")
        .exits(2)
        .says("node2 did not join (the key was refused");
    user.fleet(&fleet_of("node1").replace(": key", ": lost"), &[])
        .exits(2)
        .says("fleet.yml:6:3")
        .says("cannot read");
}

fn host_keys_are_checked(lab: &Lab) {
    let host = spare(lab);
    let user = lab.user();
    fs::write("/root/.ssh/config", "StrictHostKeyChecking yes\n").unwrap();
    apply_spare(&user).exits(1).says("spare: the host key is not known");

    fs::write("/root/.ssh/config", "StrictHostKeyChecking no\nUserKnownHostsFile /dev/null\n").unwrap();
    apply_spare(&user).exits(0);
    user.run(&["server", "stop"]).exits(0);
    drop(host);
    let _same_address_new_key = spare(lab);
    apply_spare(&user).exits(1).says("the host key for spare has changed").says("known_hosts:1");
}

fn a_binary_that_cannot_run_is_explained(lab: &Lab) {
    let host = spare(lab);
    let user = lab.user();
    let arch = std::env::consts::ARCH;
    // This binary, but asking for a loader that the host lacks, as it would on a host with musl.
    let mut binary = fs::read(lab.folder.join("fabrun")).unwrap();
    let loader = binary.windows(8).position(|bytes| bytes == b"ld-linux").unwrap();
    binary[loader..loader + 8].copy_from_slice(b"ld-other");
    user.write("home/server/other-libc", binary);
    user.write_config(format!("agent_binaries: {{{arch}: other-libc}}"));
    apply_spare(&user).exits(1).says("spare: it cannot run this fabrun binary").says("another C library");

    host.shell("mount -t tmpfs -o noexec,uid=4100 tmpfs /home/trainer");
    user.write_config("projects: []");
    apply_spare(&user).exits(1).says("noexec").says("agent_dir");

    host.shell(
        r#"printf '#!/bin/sh\n[ $1 = -s ] && echo Linux || echo riscv64\n' >/tmp/uname; chmod +x /tmp/uname
                  mount --bind /tmp/uname /usr/bin/uname"#,
    );
    apply_spare(&user).exits(1).says("it is linux riscv64").says("agent_binaries");

    let config =
        format!("agent_dir: /tmp/it's $here\nagent_binaries: {{riscv64: {}/fabrun}}", lab.folder.display());
    user.write_config(config);
    apply_spare(&user).exits(0);
    user.task("commands: [pwd]").exits(0).prints("/tmp/it's $here/work/");

    // A change waits for the job that is in the old folder.
    user.submit_until("going", "commands: [echo up, 'until [ -e /tmp/go ]; do sleep 0.1; done']", "up");
    user.write_config(user.read("home/server/config.yml").replace("$here", "moved"));
    user.run(&["server", "stop"]).exits(0);
    host.shell("touch /tmp/go");
    user.wait_for_status("going", "done");
    apply_spare(&user).exits(0);
    user.task("commands: [pwd]").exits(0).prints("/tmp/it's moved/work/");
}

fn a_full_disk_is_named_and_stops_no_running_job(lab: &Lab) {
    let host = spare(lab);
    let user = lab.user();
    host.shell("mount -t tmpfs -o size=1m,uid=4100 tmpfs /home/trainer");
    apply_spare(&user).exits(1).says("spare: cannot copy the agent").says("No space left on device");

    host.shell("mount -o remount,size=200m /home/trainer");
    apply_spare(&user).exits(0);
    let fill = "cat /dev/zero >/home/trainer/filler 2>/dev/null || true";
    let task = format!("commands: ['{fill}', seq 20000, 'until [ -e /tmp/go ]; do sleep 0.1; done']");
    let warning = "spare: the job's output cannot be written to the host's disk: No space left on device";
    let run = user.start_task_until(&task, warning);
    host.shell("touch /tmp/go");
    assert_eq!(run.finish().exits(0).stdout.lines().count(), 20_000);

    xtask::wait_until("the job's folder to go", || host.shell("find /home/trainer -name spool").is_empty());
    host.shell(&fill.replace(">/home", ">>/home"));
    user.task("commands: [date]").exits(125).says("node 0 (spare) failed").says("No space left on device");
}

fn a_task_waits_for_a_fleet_that_is_coming_up(lab: &Lab) {
    let user = lab.user();
    user.fleet(&fleet_of("spare"), &["-d"]).exits(0);
    let run = user.start_task_until("commands: [hostname]", "Waiting: fleet lab is not ready");
    let _host = spare(lab);
    run.finish().exits(0).prints("spare");
}
