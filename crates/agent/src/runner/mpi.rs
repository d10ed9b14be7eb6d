//! Open MPI starts each rank through a script, which does what only the rank's own node can.

use std::path::Path;

use anyhow::Result;
use fabrun_protocol::job::{MPI_TCP_EXCLUDE, MPI_TCP_INCLUDE, Variables};

use super::site::{Site, SiteKind};
use super::workspace::write_script;

const ENTER: &str = "fabrun-enter";
/// For Open MPI 4 and 5.
const AGENT_VARIABLES: [&str; 2] = ["OMPI_MCA_orte_fork_agent", "PRTE_MCA_odls_base_exec_agent"];

/// Call once every node is ready, when node 0's folder exists wherever its disk is shared.
pub fn prepare(site: &Site, env: &mut Variables) -> Result<()> {
    let folder = match &site.kind {
        SiteKind::Host { work, masters_work, .. } => redirect(masters_work, work)?,
        _ if env.contains_key(MPI_TCP_EXCLUDE) || env.contains_key(MPI_TCP_INCLUDE) => String::new(),
        _ => return Ok(()),
    };
    write_script(&site.bin().join(ENTER), &(folder + include_str!("mpi-rank.sh")))?;
    for name in AGENT_VARIABLES {
        env.entry(name.into()).or_insert_with(|| ENTER.into());
    }
    Ok(())
}

/// mpirun starts remote ranks in the folder that has the same path as its own, but plain processes
/// have a different path on each node. This leads such ranks into their own node's folder.
fn redirect(masters: &Path, local: &Path) -> Result<String> {
    // On a host with a disk of its own, a link is enough. The path is taken on local nodes, and on
    // hosts that share a home folder.
    let _ = std::os::unix::fs::symlink(local, masters);
    let quote = |path: &Path| shlex::try_quote(&path.to_string_lossy()).map(|quoted| quoted.into_owned());
    let (masters, local) = (quote(masters)?, quote(local)?);
    Ok(format!(
        r#"masters={masters}
case $PWD in "$masters"/*) cd {local}"${{PWD#"$masters"}}" 2>/dev/null ;; esac
"#
    ))
}
