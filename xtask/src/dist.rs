//! The release archive: `fabrun`, an agent for each kind of Linux host, the manual and the examples.
//! The Python wheel has the same binaries.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::{cargo, repository, run, target_folder};

/// As `uname -m` prints them.
const ARCHITECTURES: [&str; 2] = ["x86_64", "aarch64"];
/// At a fixed address, the binary also has no relocations to keep in every process's memory.
const STATIC: [&str; 4] = ["-C", "target-feature=+crt-static", "-C", "relocation-model=static"];
const CONTENTS: [&str; 8] =
    ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "LICENSE", "docs", "examples", "schemas", "packaging"];

#[derive(clap::Args)]
pub struct Options {
    /// Build only this machine's agent, for the archives of other machines
    #[arg(long, conflicts_with = "agents")]
    agent_only: bool,
    /// A folder with such agents. The archive must then have one for every architecture
    #[arg(long, value_name = "FOLDER")]
    agents: Option<PathBuf>,
}

pub fn name() -> String {
    format!("fabrun-{}-{}-{}", env!("CARGO_PKG_VERSION"), std::env::consts::OS, std::env::consts::ARCH)
}

pub fn archive() -> PathBuf {
    target_folder().join("dist").join(name() + ".tar.gz")
}

fn agent_name(architecture: &str) -> String {
    format!("fabrun-agent-linux-{architecture}")
}

pub fn build(binary: &str, flags: &[&str]) -> Result<PathBuf> {
    let linking = if cfg!(target_os = "linux") { &STATIC[..] } else { &[] };
    let mut cargo = cargo();
    cargo.args(["rustc", "--locked", "--profile=lto", "--package", "fabrun", "--bin", binary]);
    run(cargo.args(flags).arg("--").args(linking))?;
    Ok(target_folder().join("lto").join(binary))
}

fn place(program: &Path, to: &Path) -> Result<()> {
    fs::copy(program, to).with_context(|| format!("cannot copy {}", program.display()))?;
    Ok(fs::set_permissions(to, fs::Permissions::from_mode(0o755))?)
}

fn output_of(command: &mut Command) -> Result<String> {
    let output = command.output()?;
    ensure!(output.status.success(), "{command:?} failed: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}

/// The notice, and then each crate in the binary with its licence.
fn notices() -> Result<String> {
    let tree =
        ["tree", "--locked", "--package", "fabrun", "--edges", "normal,no-proc-macro", "--prefix", "none"];
    let crates = output_of(cargo().args(tree).args(["--format", "{p}: {l} {r}"]))?;
    let others = crates
        .lines()
        .filter(|line| !line.starts_with("fabrun"))
        .map(|line| line.trim_end_matches("(*)").trim());
    let others = Vec::from_iter(std::collections::BTreeSet::from_iter(others));
    Ok(format!("{}\n{}\n", fs::read_to_string(repository().join("xtask/NOTICE"))?, others.join("\n")))
}

pub fn make(Options { agent_only, agents }: Options) -> Result<()> {
    let (dist, own_agent) = (target_folder().join("dist"), agent_name(std::env::consts::ARCH));
    let folder = dist.join(name());
    let _ = fs::remove_dir_all(&folder);
    fs::create_dir_all(&folder)?;
    if agent_only {
        ensure!(cfg!(target_os = "linux"), "an agent is built on Linux");
        return place(&build("fabrun-agent", &["--no-default-features"])?, &dist.join(own_agent));
    }
    place(&build("fabrun", &[])?, &folder.join("fabrun"))?;
    match &agents {
        Some(agents) => ARCHITECTURES
            .map(agent_name)
            .iter()
            .try_for_each(|name| place(&agents.join(name), &folder.join(name)))?,
        None if cfg!(target_os = "linux") => place(&build("fabrun-agent", &[])?, &folder.join(own_agent))?,
        None => {}
    }
    for file in
        output_of(Command::new("git").arg("ls-files").args(CONTENTS).current_dir(repository()))?.lines()
    {
        fs::create_dir_all(folder.join(file).parent().expect("it is in the folder"))?;
        fs::copy(repository().join(file), folder.join(file))?;
    }
    fs::write(folder.join("NOTICE"), notices()?)?;
    let mut tar = Command::new("tar");
    match cfg!(target_os = "macos") {
        true => tar.args(["--uid=0", "--gid=0", "--no-xattrs"]).env("COPYFILE_DISABLE", "1"),
        false => tar.args(["--owner=0", "--group=0"]),
    };
    run(tar.arg("-czf").arg(archive()).arg("-C").arg(&dist).arg(name()))?;
    // Only the archive's path goes to standard output.
    let mut wheel = Command::new("bash");
    run(wheel
        .arg(repository().join("xtask/scripts/wheel.sh"))
        .args([&folder, &dist])
        .stdout(std::io::stderr()))?;
    println!("{}", archive().display());
    for missing in
        ARCHITECTURES.into_iter().filter(|architecture| !folder.join(agent_name(architecture)).exists())
    {
        eprintln!("It has no agent for {missing} hosts; --agents adds one.");
    }
    Ok(())
}
