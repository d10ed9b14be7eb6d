//! The libraries that a job gets from its host: an NCCL plugin with its settings, and the GPU driver
//! where no container toolkit supplies it.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use fabrun_protocol::job::Variables;
use fabrun_protocol::node::{CONTAINER_DRIVER, COS_DRIVER, GIB, HostPlugin};

const LIBRARY_PATH: &str = "LD_LIBRARY_PATH";

/// The plugin's variables: stored by a rented node's boot script, or in a pod, printed by gIB's script.
fn settings(plugin: HostPlugin) -> Option<String> {
    let ask = || {
        let mut bash = Command::new("bash");
        bash.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        // The runner reaps every child, so only the output can tell that the script succeeded.
        let child = bash.args(["-c", r#". "$0" >&2 && env"#]).arg(format!("{GIB}/scripts/set_nccl_env.sh"));
        let mut child = child.stdout(std::process::Stdio::piped()).spawn().ok()?;
        std::io::read_to_string(child.stdout.take()?).ok().filter(|all| !all.is_empty())
    };
    std::fs::read_to_string(plugin.variables_file()).ok().or_else(|| (plugin == HostPlugin::Gib).then(ask)?)
}

/// Puts `first` and `last` around what a search path has.
fn surround(env: &mut Variables, name: &str, first: Option<String>, last: Option<String>) {
    let others = env.get(name).filter(|path| !path.is_empty()).cloned();
    env.insert(name.into(), [first, others, last].into_iter().flatten().collect::<Vec<_>>().join(":"));
}

/// Puts the plugin's libraries first, and sets those of its variables that the task does not.
pub fn add_to(env: &mut Variables, task_env: &Variables, plugin: Option<HostPlugin>) -> Result<()> {
    if fabrun_host::inventory::gpus::has_cos_driver() {
        surround(env, LIBRARY_PATH, None, Some(format!("{COS_DRIVER}/lib64")));
        surround(env, "PATH", None, Some(format!("{COS_DRIVER}/bin")));
    }
    let Some(plugin) = plugin else { return Ok(()) };
    let missing = || format!("{} is missing, so NCCL would not use the fabric", plugin.name());
    let lines = settings(plugin).with_context(missing)?;
    // Google's scripts also set NCCL's logging, which is left to the user and the transport monitor.
    let is_wanted = |name: &str| name.starts_with("NCCL_") && !name.starts_with("NCCL_DEBUG");
    let variables = lines.lines().filter_map(|line| line.split_once('='));
    let variables = variables.filter(|(name, _)| is_wanted(name) && !task_env.contains_key(*name));
    env.extend(variables.map(|(name, value)| (name.into(), value.into())));
    // GKE mounts the driver's libraries there, where an image may not look.
    let driver = format!("{CONTAINER_DRIVER}/lib64");
    let driver = (plugin == HostPlugin::Gib && Path::new(&driver).exists()).then_some(driver);
    surround(env, LIBRARY_PATH, driver, None);
    surround(env, LIBRARY_PATH, Some(format!("{}/lib64", plugin.folder())), None);
    Ok(())
}
