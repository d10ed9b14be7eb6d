//! Looks at processes through /proc. Tests signal only what they find below a process of their own.

use std::fs;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

/// Its words joined by spaces; empty once it has exited.
pub fn command_line(pid: u32) -> String {
    String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default()).replace('\0', " ")
}

pub fn is_alive(pid: u32) -> bool {
    !command_line(pid).is_empty()
}

pub fn children(pid: u32) -> Vec<u32> {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let lists: Vec<_> =
        threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok()).collect();
    lists.iter().flat_map(|list| list.split_whitespace()).filter_map(|child| child.parse().ok()).collect()
}

/// The processes below `root` whose command line holds `text`.
pub fn find_below(root: u32, text: &str) -> Vec<u32> {
    let own_match = |child: u32| command_line(child).contains(text).then_some(child);
    children(root)
        .into_iter()
        .flat_map(|child| own_match(child).into_iter().chain(find_below(child, text)))
        .collect()
}

/// Every process on the machine whose command line holds `text`. For looking only.
pub fn find_all(text: &str) -> Vec<u32> {
    let ids = fs::read_dir("/proc")
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    ids.filter(|pid| command_line(*pid).contains(text)).collect()
}

#[track_caller]
pub fn kill_and_wait(pid: u32) {
    // It may have just ended by itself.
    let _ = kill(Pid::from_raw(pid as i32), Signal::SIGKILL);
    crate::wait_until("a killed process to end", || !is_alive(pid));
}

/// A line of a file in /proc/PID, such as `VmRSS` of `status`.
pub fn memory_kb(pid: u32, file: &str, field: &str) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{pid}/{file}")).ok()?;
    status
        .lines()
        .find_map(|line| line.strip_prefix(field)?.strip_prefix(':')?.split_whitespace().next()?.parse().ok())
}

/// The time that its threads have run for.
pub fn cpu_seconds(pid: u32) -> f64 {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let nanoseconds = |thread: fs::DirEntry| {
        fs::read_to_string(thread.path().join("schedstat")).ok()?.split(' ').next()?.parse::<f64>().ok()
    };
    threads.filter_map(nanoseconds).sum::<f64>() / 1e9
}

#[track_caller]
pub fn signal(pid: u32, signal: Signal) {
    kill(Pid::from_raw(pid as i32), signal).unwrap();
}
