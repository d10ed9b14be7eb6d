//! Starts the process that runs a job's commands.

use std::process::Stdio;

use anyhow::{Context, Result, bail};
use fabrun_protocol::job::{Command, JobSpec};

use super::failed_lines;
use super::processes::Child;
use super::site::Site;
use super::terminal::Terminal;
use super::workspace::Workspace;
use crate::helper::ranks::RanksPlan;

/// The first terminal is for the commands, and the others for the ranks. None of them controls the
/// job's session, so a prompt for a password fails instead of waiting for ever.
pub fn start(spec: &JobSpec, site: &Site, workspace: &Workspace, terminals: &[Terminal]) -> Result<Child> {
    let (output, shell) = (&terminals[0], &workspace.shell);
    let mut errors = output.attach()?;
    let words = match &spec.command {
        Command::Program(words) => words.clone(),
        // dstack's shell is interactive, and images rely on that to activate conda from ~/.bashrc.
        // Such a bash complains as it starts, and announces jobs unless they come from a file.
        _ if site.is_container() && shell.ends_with("bash") => {
            let path = site.private.join("script").join("commands");
            workspace.write_private(&path, script(spec, site, workspace, terminals)?.as_bytes())?;
            errors = Stdio::null();
            vec![shell.clone(), "-ic".into(), format!("exec 2>&1; . {}", path.display())]
        }
        _ => vec![shell.clone(), "-c".into(), script(spec, site, workspace, terminals)?],
    };
    let mut command = workspace.command(&words, false);
    command.stdin(Stdio::null()).stdout(output.attach()?).stderr(errors);
    workspace.processes.spawn(command).with_context(|| format!("cannot start {}", words[0]))
}

fn script(spec: &JobSpec, site: &Site, workspace: &Workspace, terminals: &[Terminal]) -> Result<String> {
    let prelude = failed_lines::prelude(spec, site, workspace)?;
    match &spec.command {
        Command::ImageDefault | Command::Program(_) => bail!("this command has no script"),
        Command::Script(script) => Ok(prelude + script),
        Command::Ranks { setup, command, first_rank, .. } => {
            let terminals = terminals[1..].iter().map(|terminal| terminal.path.clone()).collect();
            let plan = RanksPlan {
                shell: workspace.shell.clone(),
                command: format!("{prelude}{command}"),
                first_rank: *first_rank,
                terminals,
            };
            workspace.write_private(&site.ranks_plan(), &serde_json::to_vec(&plan)?)?;
            let start_ranks = site.helper_command("ranks", &site.ranks_plan())?;
            // `set -a` carries the earlier commands' variables over to the ranks.
            Ok(format!("{prelude}set -a; {setup}\n(exit $?) && {start_ranks}"))
        }
    }
}
