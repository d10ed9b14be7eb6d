//! Builds with Docker's own command line, which knows the user's builder, context and logins.

use std::io::{self, Seek};
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};
use fabrun_spec::Problem;

use crate::context::{Context, DOCKERFILE};
use crate::recipe::Recipe;

/// Docker's progress goes to standard error, if `is_shown`.
fn run(arguments: &[&str], input: Stdio, is_shown: bool) -> Result<bool> {
    let output = || if is_shown { io::stderr().into() } else { Stdio::null() };
    let status =
        Command::new("docker").args(arguments).stdin(input).stdout(output()).stderr(output()).status();
    let fix = "install Docker, or build the output of `fabrun image dockerfile` elsewhere";
    Ok(status.map_err(|error| Problem::new(format!("cannot run docker: {error}"), fix))?.success())
}

pub fn has(tag: &str) -> Result<bool> {
    run(&["image", "inspect", tag], Stdio::null(), false)
}

pub fn is_pushed(tag: &str) -> Result<bool> {
    run(&["manifest", "inspect", tag], Stdio::null(), false)
}

/// Gives the id of an image that has no tag yet.
pub fn build(recipe: &Recipe, context: &Context) -> Result<String> {
    let (folder, mut archive) = (tempfile::tempdir()?, context.archive.try_clone()?);
    let id_file = folder.path().join("id");
    let id_flag = format!("--iidfile={}", id_file.display());
    let mut arguments =
        vec!["build", "--platform", recipe.platform(), "--force-rm", &id_flag, "-f", DOCKERFILE];
    arguments.extend(recipe.file.network.iter().flat_map(|network| ["--network", network]));
    arguments.push("-");
    archive.rewind()?;
    ensure!(run(&arguments, archive.into(), true)?, "the build failed; Docker's last lines above say why");
    Ok(std::fs::read_to_string(id_file)?.trim().to_owned())
}

pub fn tag(image: &str, name: &str) -> Result<()> {
    ensure!(run(&["tag", "--", image, name], Stdio::null(), true)?, "cannot tag the image as {name}");
    Ok(())
}

pub fn push(name: &str) -> Result<()> {
    let is_pushed = run(&["push", "--", name], Stdio::null(), true)?;
    ensure!(is_pushed, "cannot push {name}; the image is kept, so `docker login` and run this again");
    Ok(())
}
