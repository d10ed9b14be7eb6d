//! Jobs under systemd, logind, NFS, Slurm's control groups and the kernel's own limits.

use xtask::wait_until;

use super::{NCCL, user};
use crate::e2e::monitor::{assert_verdict, gang};
use crate::lab::vm::{Change, Vm};
use crate::lab::{Lab, fleet_of};
use crate::repository;

crate::e2e::tests![
    the_manuals_unit_serves_and_its_jobs_outlive_it,
    a_job_outlives_its_login_or_the_plan_says_that_it_will_not,
    a_home_and_an_agent_dir_may_be_on_nfs,
    the_kernels_out_of_memory_kill_is_named,
    slurm_with_control_groups_runs_a_proven_job_and_names_its_memory_limit,
    a_shutdown_lets_each_rank_save_and_the_run_resumes_after_the_boot,
];

/// Mounts /shared from vm1 on both.
fn with_nfs(vms: &[Vm; 2]) -> [Change<'_>; 2] {
    vms[0].shell("systemctl start nfs-server");
    vms.each_ref().map(|vm| vm.change("mount -t nfs4 vm1:/srv/shared /shared", "umount -l /shared"))
}

fn the_manuals_unit_serves_and_its_jobs_outlive_it(lab: &Lab) {
    let vm = &lab.vms()[0];
    vm.install(&lab.folder.join("fabrun"), "/usr/local/bin/fabrun");
    vm.shell("mkdir -p packaging");
    vm.install(&repository().join("packaging/fabrun.service"), "packaging/fabrun.service");
    let manual = include_str!("../../../../docs/install.md").split("## As a service").nth(1).unwrap();
    let steps = manual.split("```").nth(1).unwrap().trim_start_matches("sh");
    let _unit = vm.change(steps, "systemctl disable --now fabrun");
    let fabrun = |arguments: &str| {
        vm.shell(&format!("cd /tmp; sudo -u fabrun FABRUN_HOME=/var/lib/fabrun fabrun {arguments}"))
    };
    assert!(
        fabrun("server status --json").contains(vm.shell("systemctl show --value -p MainPID fabrun").trim())
    );
    vm.shell("echo '{type: task, name: local, commands: [ulimit -l, until test -e /tmp/go; do sleep 0.2; done, echo ended]}' >/tmp/task.yml");
    fabrun("apply -y -d -f task.yml");
    wait_until("the job", || fabrun("logs local") == "unlimited\n");
    vm.shell("systemctl stop fabrun; touch /tmp/go; systemctl start fabrun");
    assert_eq!(fabrun("logs -f local"), "unlimited\nended\n");
}

fn a_job_outlives_its_login_or_the_plan_says_that_it_will_not(lab: &Lab) {
    let vm = &lab.vms()[1];
    let _killing = vm.change(
        "echo KillUserProcesses=yes >>/etc/systemd/logind.conf; systemctl restart systemd-logind",
        "sed -i /^KillUser/d /etc/systemd/logind.conf; loginctl disable-linger trainer; systemctl restart systemd-logind",
    );
    let task = "name: long\ncommands: [echo started, until test -e /run/go; do sleep 0.2; done, echo ended]";
    let after_logout = || {
        let user = lab.user();
        user.fleet(&fleet_of("vm2"), &[]).exits(0);
        let plan = user.task_with(task, &["-d"]).exits(0);
        user.wait_for_log("long", "started");
        user.run(&["server", "stop"]).exits(0);
        // The account's own service manager would follow its last session within ten seconds.
        let gone =
            "while loginctl list-sessions | grep -q trainer; do sleep 0.5; done; sleep 12; touch /run/go";
        let _go = vm.change(gone, "rm /run/go");
        (plan.stdout + &plan.stderr, user.run(&["attach", "--logs", "long"]))
    };
    {
        let _no_polkit = vm.change("systemctl mask --now polkit", "systemctl unmask polkit");
        let (plan, end) = after_logout();
        assert!(plan.contains("loginctl enable-linger trainer"), "{plan}");
        end.exits(125).says("logged-out");
    }
    let (plan, end) = after_logout();
    assert!(!plan.contains("KillUserProcesses"), "{plan}");
    end.exits(0).prints("ended");
    vm.shell("loginctl disable-linger trainer");
    let _only_sudo = vm.change(
        "systemctl mask --now polkit; echo 'trainer ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/trainer",
        "systemctl unmask polkit; rm /etc/sudoers.d/trainer",
    );
    after_logout().1.exits(0).prints("ended");
}

fn a_home_and_an_agent_dir_may_be_on_nfs(lab: &Lab) {
    let _shared = with_nfs(lab.vms());
    for (account, config, folder) in
        [("roamer", "{}", "/shared/roamer/"), ("trainer", "agent_dir: /shared/agents", "/shared/agents/")]
    {
        let user = lab.user();
        user.write_config(config);
        user.write("input.txt", "sent\n");
        user.fleet(&fleet_of("vm1, vm2").replace("trainer", account), &[]).exits(0);
        let run =
            user.task(&gang("shared", "files: [input.txt]", &format!("pwd; cat input.txt; {NCCL}"))).exits(0);
        run.prints(&format!("[1] {folder}")).prints("[1] sent").says("Fabric    proven");
    }
}

fn the_kernels_out_of_memory_kill_is_named(lab: &Lab) {
    let user = user(lab);
    // An emulated machine takes minutes to fill its whole memory.
    let _limit = lab.vms()[0].change(
        "systemctl set-property --runtime user-4100.slice MemoryMax=150M",
        "systemctl set-property --runtime user-4100.slice MemoryMax=infinity",
    );
    user.task("commands: ['echo 1000 >/proc/self/oom_score_adj; exec tail /dev/zero']")
        .exits(137)
        .says("host-oom");
}

fn slurm_with_control_groups_runs_a_proven_job_and_names_its_memory_limit(lab: &Lab) {
    let vms = lab.vms();
    let _shared = with_nfs(vms);
    let settings = "ClusterName=vms SlurmctldHost=vm1 SlurmUser=slurm StateSaveLocation=/var/lib/slurm/slurmctld \
        SlurmdSpoolDir=/var/lib/slurm/slurmd SelectType=select/cons_tres SelectTypeParameters=CR_Core_Memory \
        ProctrackType=proctrack/cgroup TaskPlugin=task/cgroup MessageTimeout=60 ReturnToService=2 \
        PropagateResourceLimits=NONE 'NodeName=vm[1-2] CPUs=1 RealMemory=1000' 'PartitionName=all Nodes=ALL Default=YES'";
    let _daemons = vms.each_ref().map(|vm| {
        let controller = if vm.name == "vm1" { "slurmctld" } else { "" };
        let start = format!(
            "printf '%s\\n' {settings} >/etc/slurm/slurm.conf
             printf '%s\\n' ConstrainRAMSpace=yes ConstrainSwapSpace=yes ConstrainCores=yes >/etc/slurm/cgroup.conf
             systemctl start munge {controller} slurmd"
        );
        vm.change(&start, "systemctl stop slurmd slurmctld munge")
    });
    let user = lab.user();
    let login = format!(
        "name: vms, hostname: vm1, user: roamer, private_key: {{path: {}/user-key}}",
        lab.folder.display()
    );
    user.write_config(format!(
        "projects: [{{name: main, backends: [{{type: slurm, clusters: [{{{login}}}]}}]}}]"
    ));
    let on_slurm = |memory: &str| format!("backends: [slurm]\nresources: {{cpu: 1, memory: {memory}}}");
    let run =
        user.task(&gang("nccl", &on_slurm("900MB"), &format!("cat /proc/self/cgroup; {NCCL}"))).exits(0);
    run.prints("slurmstepd.scope/job_").prints("over IB");
    assert_verdict(&user, "nccl", "proven", "rxe0");
    let failed = user.task(&format!("{}\ncommands: [tail /dev/zero]", on_slurm("200MB")));
    assert_ne!(failed.says("host-oom").code, Some(0));
}

fn a_shutdown_lets_each_rank_save_and_the_run_resumes_after_the_boot(lab: &Lab) {
    let (user, vms) = (user(lab), lab.vms());
    // As torchrun does, the launcher handles SIGHUP, so that its worker would die of it.
    let program = r#"
import os, pathlib, signal, subprocess, sys, time
checkpoint = pathlib.Path.home() / "checkpoint"
def save(*_):
    time.sleep(1)
    checkpoint.write_text("saved")
    os._exit(1)
if sys.argv[1:]:
    signal.signal(signal.SIGTERM, save)
    print("training", flush=True)
    time.sleep(3600)
elif os.environ["FABRUN_ATTEMPT"] == "1":
    signal.signal(signal.SIGHUP, lambda *_: None)
    subprocess.run([sys.executable, __file__, "worker"])
else:
    print("resumed from", checkpoint.read_text())
"#;
    user.write("train.py", program);
    user.submit("long", &gang("long", "files: [train.py]\nmax_restarts: 1", "python3 train.py"));
    ["[0] training", "[1] training"].iter().for_each(|line| user.wait_for_log("long", line));
    vms[1].reboot();
    user.wait_for_status("long", "done");
    user.run(&["logs", "long"]).exits(0).prints("[0] resumed from saved").prints("[1] resumed from saved");
}
