//! One server with 100 real hosts, and with 10,000 simulated ones. Its core alone with 100,000.

use std::collections::{HashMap, HashSet};
use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use xtask::processes::{self, memory_kb};
use xtask::user::{Running, User};
use xtask::wait_until;

use super::{Row, median, time, tree_megabytes};
use crate::lab::{Host, Lab, fleet_of};

const REAL_HOSTS: u8 = 100;
const NODES_IN_A_RUN: usize = 10;
/// Long enough for every node's slower doings, such as its metrics.
const WINDOW: Duration = Duration::from_secs(20);
const PS_TURNS: usize = 200;
const GANG_TURNS: usize = 5;
const GANG: &str = "Starting the gang";
const LONG_PS: &str = "`ps` with the long queue, 99th percentile";
const MEMORY: &str = "Peak memory";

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

/// Each has a name, a unit and a value.
type Figures = Vec<(&'static str, &'static str, f64)>;

/// The median and the 99th percentile, in milliseconds.
fn time_ps(user: &User, runs: usize) -> Result<[f64; 2]> {
    let mut times = Vec::new();
    for _ in 0..PS_TURNS {
        let (milliseconds, lines) = time(&mut user.command(&["ps"]))?;
        ensure!(lines > runs, "`ps` printed {lines} lines");
        times.push(milliseconds);
    }
    times.sort_by(f64::total_cmp);
    Ok([times[PS_TURNS / 2], times[(PS_TURNS * 99).div_ceil(100) - 1]])
}

/// Fills the nodes with runs, queues as many again, and then cuts every node's power. Last, the queue grows
/// until there are two runs for each node.
fn simulate(lab: &Lab, nodes: usize) -> Result<Figures> {
    let (runs, gang) = (nodes / NODES_IN_A_RUN, nodes * 1024 / 10_000);
    let (simulator, socket, mut user) =
        (lab.folder.join("simulator"), lab.folder.join(format!("nodes-{nodes}")), lab.user());
    let powered = Running::start(Command::new(&simulator).arg(&socket));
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
    let submit_all = |numbers: Range<usize>| numbers.map(submit).collect::<Result<_>>().map(median);
    let await_running = |runs, attempts: u32| {
        wait_until("every run to be running", || {
            let list = user.run(&["ps", "--json"]).exits(0).json();
            let is_well =
                |run: &&serde_json::Value| run["status"] == "running" && run["attempts"] == attempts;
            let are_running = list["runs"].as_array().into_iter().flatten().filter(is_well).count() == runs;
            // Asking without a pause would take a core from the server.
            std::thread::sleep(Duration::from_millis(if are_running { 0 } else { nodes as u64 / 10 }));
            are_running
        })
    };
    let submit_ms = submit_all(0..runs * 8 / 10)?;
    await_running(runs * 8 / 10, 1);
    let gang_ms = median((0..GANG_TURNS).map(|_| start_gang(&user, gang)).collect::<Result<_>>()?);
    submit_all(runs * 8 / 10..runs)?;
    let queue_ms = submit_all(runs..2 * runs)?;
    await_running(runs, 1);
    eprintln!("{runs} runs are running, and as many are queued");
    let (cpu_percent, ps_ms) = (cpu_percent(&[server]), time_ps(&user, 2 * runs)?);

    let started = Instant::now();
    drop(powered);
    std::fs::remove_file(&socket)?;
    let _powered = Running::start(Command::new(&simulator).arg(&socket));
    await_running(runs, 2);
    let outage_seconds = started.elapsed().as_secs_f64();
    eprintln!("every run has restarted");

    submit_all(2 * runs..2 * nodes)?;
    let long_ps_ms = time_ps(&user, 2 * nodes)?;
    let peak_megabytes = memory_kb(server, "status", "VmHWM").context("the server has gone")? as f64 / 1000.0;
    // Otherwise each run would be stopped in turn.
    user.run(&["server", "stop"]).exits(0);
    std::fs::remove_dir_all(user.home())?;
    Ok(vec![
        ("Joining", "s", join_seconds),
        ("Submitting a run that starts", "ms", submit_ms),
        ("Submitting a run that waits", "ms", queue_ms),
        (GANG, "ms", gang_ms),
        ("The server's CPU, of one core", "%", cpu_percent),
        ("`ps`, median", "ms", ps_ms[0]),
        ("`ps`, 99th percentile", "ms", ps_ms[1]),
        ("Restarting every run after an outage", "s", outage_seconds),
        (LONG_PS, "ms", long_ps_ms[1]),
        (MEMORY, "MB", peak_megabytes),
    ])
}

fn simulate_core(lab: &Lab, nodes: usize) -> Result<Figures> {
    let output = Command::new("time")
        .args(["-qf", "%M"])
        .arg(lab.folder.join("simulator"))
        .args(["core", &nodes.to_string()])
        .output()?;
    let errors = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "the simulator failed: {errors}");
    let milliseconds: HashMap<String, f64> = serde_json::from_slice(&output.stdout)?;
    Ok(vec![
        ("Joining", "ms", milliseconds["join"]),
        ("Submitting all runs", "ms", milliseconds["submit"]),
        (GANG, "ms", milliseconds["gang"]),
        ("One pass over the queue", "ms", milliseconds["tick"]),
        ("Restarting every run after an outage", "ms", milliseconds["outage"]),
        (MEMORY, "MB", errors.trim().parse::<f64>()? / 1000.0),
    ])
}

/// Prints the figures beside those of a tenth of the size. Gives the larger ones, and the highest growth.
fn compare(
    title: &str,
    nodes: usize,
    measure: impl Fn(usize) -> Result<Figures>,
) -> Result<(HashMap<&'static str, f64>, f64)> {
    let (tenth, full, mut growth) = (measure(nodes / 10)?, measure(nodes)?, 0.0_f64);
    println!("| {title} | {} nodes | {nodes} nodes | Growth |\n|---|---|---|---|", nodes / 10);
    for ((work, unit, tenth), (.., full)) in tenth.iter().zip(&full) {
        println!("| {work} | {tenth:.1} {unit} | {full:.1} {unit} | {:.1} times |", full / tenth);
        growth = growth.max(full / tenth);
    }
    println!();
    Ok((full.into_iter().map(|(work, _, value)| (work, value)).collect(), growth))
}

/// No peer here holds so many nodes, so each row is held against a fixed limit.
pub fn measure_simulated(lab: &Lab) -> Result<Vec<Row>> {
    let (core, core_growth) = compare("The core alone", 100_000, |nodes| simulate_core(lab, nodes))?;
    let (server, growth) = compare("The whole server", 10_000, |nodes| simulate(lab, nodes))?;
    let row =
        |work, unit, own, peer| Row { work, unit, own, peer_name: "the limit", peer, highest_ratio: 1.0 };
    Ok(vec![
        row("The core's peak memory with 100,000 nodes", "MB", core[MEMORY], 4000.0),
        row("The core's highest growth", "times", core_growth, 12.0),
        row("The server's peak memory with 10,000 nodes", "MB", server[MEMORY], 1000.0),
        row("The server's highest growth", "times", growth, 12.0),
        row("`ps` with 20,000 runs, 99th percentile", "ms", server[LONG_PS], 100.0),
        row("Starting a gang of 1,024", "ms", server[GANG], 500.0),
    ])
}
