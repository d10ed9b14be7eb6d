//! One server with 100 real hosts, and with 10,000 simulated ones beside a tenth of that.

use std::collections::HashSet;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use xtask::processes::{self, memory_kb};
use xtask::user::{Running, User};
use xtask::wait_until;

use super::{Row, median, time, tree_megabytes};
use crate::lab::{Host, Lab, fleet_of};

const REAL_HOSTS: u8 = 100;
const NODES_IN_A_RUN: usize = 8;
/// Long enough for every node's slower doings, such as its metrics.
const WINDOW: Duration = Duration::from_secs(20);
const PS_TURNS: usize = 300;
const GANG_TURNS: usize = 5;

/// The share of one core that the processes take over [`WINDOW`], in percent.
fn cpu_percent(pids: &[u32]) -> f64 {
    let used = || pids.iter().map(|pid| processes::cpu_seconds(*pid)).sum::<f64>();
    let before = used();
    std::thread::sleep(WINDOW);
    (used() - before) / WINDOW.as_secs_f64() * 100.0
}

/// The milliseconds from the start of an attached `apply` until every node has printed. The run is then stopped.
fn start_gang(user: &User, nodes: usize) -> Result<f64> {
    user.write("gang.yml", format!("type: task\nname: gang\nnodes: {nodes}\nmax_restarts: 3\ncommands: [echo started, sleep infinity]"));
    let started = Instant::now();
    let mut child = user
        .command(&["apply", "-y", "-f", "gang.yml"])
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()?;
    let (mut lines, mut ranks) =
        (BufReader::new(child.stdout.take().expect("it was piped")).lines(), HashSet::new());
    while ranks.len() < nodes {
        let line = lines.next().context("the gang did not start")??;
        ranks.extend(line.strip_suffix("started").map(str::to_owned));
    }
    let milliseconds = started.elapsed().as_secs_f64() * 1000.0;
    user.run(&["stop", "-y", "--abort", "gang"]).exits(0);
    lines.for_each(drop);
    child.wait()?;
    Ok(milliseconds)
}

/// Prints its figures, which have no target.
pub fn measure_real_hosts(lab: &Lab) -> Result<()> {
    let numbers = 101..101 + REAL_HOSTS;
    let _hosts: Vec<_> = numbers
        .clone()
        .map(|number| Host::start(&lab.folder, &format!("many{number}"), number, "plain"))
        .collect();
    let user = lab.user();
    user.run(&["ps"]).exits(0);
    let server = user.server_pid();
    let own_megabytes = || memory_kb(server, "smaps_rollup", "Pss").unwrap_or(0) as f64 / 1000.0;
    let open_files = || std::fs::read_dir(format!("/proc/{server}/fd")).map_or(0, Iterator::count) as f64;
    let (before, started) = ([own_megabytes(), tree_megabytes(server), open_files()], Instant::now());
    user.fleet(&fleet_of(&Vec::from_iter(numbers.map(|number| format!("10.77.0.{number}"))).join(", ")), &[])
        .exits(0);
    let joined = started.elapsed().as_secs_f64();
    let gang = median((0..GANG_TURNS).map(|_| start_gang(&user, REAL_HOSTS.into())).collect::<Result<_>>()?);

    user.submit("busy", &format!("nodes: {REAL_HOSTS}\nmax_restarts: 1\ncommands: [sleep infinity]"));
    user.wait_for_status("busy", "running");
    let cpu = cpu_percent(&[processes::find_below(server, ""), vec![server]].concat());
    let count = f64::from(REAL_HOSTS);
    let [own, with_ssh, files] =
        [own_megabytes() - before[0], tree_megabytes(server) - before[1], open_files() - before[2]]
            .map(|all| all / count);
    ensure!(user.describe("busy")["attempts"] == 1, "the gang has restarted");
    println!("| {REAL_HOSTS} real hosts | |\n|---|---|");
    println!(
        "| Joining, with the copy of the agent | {joined:.1} s |\n| Starting one gang on all | {gang:.0} ms |"
    );
    println!(
        "| Memory for each connection | {with_ssh:.2} MB, of which {own:.2} MB in the server and the rest in `ssh` |"
    );
    println!(
        "| CPU for each connection, with a job | {:.3}% of a core |\n| Open files for each | {files:.1} |\n",
        cpu / count
    );
    Ok(())
}

struct Figures {
    join_seconds: f64,
    submit_ms: f64,
    cpu_percent: f64,
    ps_ms: [f64; 2],
    gang_ms: f64,
    peak_megabytes: f64,
}

fn simulate(lab: &Lab, nodes: usize, runs: usize, gang: usize) -> Result<Figures> {
    let (simulator, socket, mut user) =
        (lab.folder.join("simulator"), lab.folder.join(format!("nodes-{nodes}")), lab.user());
    let _nodes = Running::start(Command::new(&simulator).arg(&socket));
    wait_until("the simulator", || socket.exists());
    std::os::unix::fs::symlink(&simulator, user.path("bin/ssh"))?;
    user.env.push(("SIMULATOR_SOCKET".into(), socket.display().to_string()));

    let started = Instant::now();
    user.fleet(&fleet_of(&Vec::from_iter((0..nodes).map(|number| format!("node{number}"))).join(", ")), &[])
        .exits(0);
    let (join_seconds, server) = (started.elapsed().as_secs_f64(), user.server_pid());
    eprintln!("{nodes} nodes have joined the server, which is process {server}");
    user.write(
        "run.yml",
        format!(
            "type: task\nnodes: {NODES_IN_A_RUN}\nmax_restarts: 3\nprogress: step (\\d+)\ncommands: [./train]"
        ),
    );
    let submit = |number| {
        Ok(time(&mut user.command(&["apply", "-y", "-d", "-f", "run.yml", "-n", &format!("run-{number}")]))?
            .0)
    };
    let submit_ms = median((0..runs).map(submit).collect::<Result<_>>()?);
    let are_all_running = || {
        let list = user.run(&["ps", "--json"]).exits(0).json();
        let is_well = |run: &&serde_json::Value| run["status"] == "running" && run["attempts"] == 1;
        list["runs"].as_array().into_iter().flatten().filter(is_well).count() == runs
    };
    wait_until("every run to be running", are_all_running);
    eprintln!("{runs} runs are running");

    let cpu_percent = cpu_percent(&[server]);
    let mut times = Vec::new();
    for _ in 0..PS_TURNS {
        let (milliseconds, lines) = time(&mut user.command(&["ps"]))?;
        ensure!(lines == runs + 1, "`ps` printed {lines} lines");
        times.push(milliseconds);
    }
    times.sort_by(f64::total_cmp);
    eprintln!("starting gangs");
    let gang_ms = median((0..GANG_TURNS).map(|_| start_gang(&user, gang)).collect::<Result<_>>()?);
    ensure!(are_all_running(), "a run has been disturbed");
    let peak_megabytes = memory_kb(server, "status", "VmHWM").context("the server has gone")? as f64 / 1000.0;
    // Otherwise each run would be stopped in turn.
    user.run(&["server", "stop"]).exits(0);
    std::fs::remove_dir_all(user.home())?;
    let ps_ms = [times[PS_TURNS / 2], times[(PS_TURNS * 99).div_ceil(100) - 1]];
    Ok(Figures { join_seconds, submit_ms, cpu_percent, ps_ms, gang_ms, peak_megabytes })
}

/// No peer here holds so many nodes, so each row is held against a fixed limit.
pub fn measure_simulated(lab: &Lab) -> Result<Vec<Row>> {
    let (tenth, full) = (simulate(lab, 1000, 100, 102)?, simulate(lab, 10_000, 1000, 1024)?);
    println!(
        "| Simulated | 1,000 nodes, 100 runs, a gang of 102 | 10,000 nodes, 1,000 runs, a gang of 1,024 | Growth |\n|---|---|---|---|"
    );
    let compare = |work: &str, unit: &str, figure: fn(&Figures) -> f64| {
        let (tenth, full) = (figure(&tenth), figure(&full));
        println!("| {work} | {tenth:.1}{unit} | {full:.1}{unit} | {:.1} times |", full / tenth);
    };
    compare("Joining", " s", |own| own.join_seconds);
    compare("Submitting one run", " ms", |own| own.submit_ms);
    compare("The server's CPU, of one core", "%", |own| own.cpu_percent);
    compare("`ps`, median", " ms", |own| own.ps_ms[0]);
    compare("`ps`, 99th percentile", " ms", |own| own.ps_ms[1]);
    compare("Starting the gang", " ms", |own| own.gang_ms);
    compare("The server's peak memory", " MB", |own| own.peak_megabytes);
    println!();
    let row =
        |work, unit, own, peer| Row { work, unit, own, peer_name: "the limit", peer, highest_ratio: 1.0 };
    Ok(vec![
        row("Peak memory with 10,000 nodes", "MB", full.peak_megabytes, 1000.0),
        row("`ps` with 1,000 runs, 99th percentile", "ms", full.ps_ms[1], 100.0),
        row("Starting a gang of 1,024", "ms", full.gang_ms, 2000.0),
    ])
}
