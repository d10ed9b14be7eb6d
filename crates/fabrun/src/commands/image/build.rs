//! Builds an image file's image, for `image build` and for a task that names the file.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use fabrun_doctor::{Options, Severity, render};
use fabrun_image::{Context, Recipe, docker};
use fabrun_spec::{Configuration, Problem, Task, names_image_file};

use crate::arguments::ImageFile;
use crate::commands::file::UserFile;
use crate::inputs::local_path;
use crate::terminal::{self, style};

pub struct Build {
    recipe: Recipe,
    context: Context,
    file: Option<UserFile>,
}

fn located(file: &Option<UserFile>, error: impl Into<anyhow::Error>) -> anyhow::Error {
    match file {
        Some(file) => file.locate(error),
        None => error.into(),
    }
}

/// The recipe, its file, and the folder that its paths start in. Its notes are shown.
pub fn open(flags: &ImageFile) -> Result<(Recipe, Option<UserFile>, PathBuf)> {
    let (file, mut image) = match flags.file.as_deref().map(|path| UserFile::open(Some(path))).transpose()? {
        Some((file, Configuration::Image(image))) => (Some(file), *image),
        Some(_) => bail!(Problem::new("this file is not an image file", "start it with `type: image`")),
        None => (None, Default::default()),
    };
    image.machine = flags.machine.clone().or(image.machine);
    image.base = flags.base.clone().or(image.base);
    let folder = file.as_ref().map_or_else(std::env::current_dir, |file| Ok(file.folder.clone()))?;
    // A mistake in a flag is not shown as the file's.
    let is_flag = |problem: &Problem| match problem.key.as_deref() {
        Some("machine") => flags.machine.is_some(),
        Some("base") => flags.base.is_some(),
        _ => false,
    };
    let recipe = Recipe::new(image, &folder)
        .map_err(|problem| if is_flag(&problem) { problem.into() } else { located(&file, problem) })?;
    recipe.notes.iter().for_each(|note| terminal::say(format_args!("{} {note}", style::notable("note:"))));
    Ok((recipe, file, folder))
}

impl Build {
    pub fn prepare(flags: &ImageFile) -> Result<Self> {
        let (recipe, file, folder) = open(flags)?;
        let context = Context::pack(&recipe, &folder).map_err(|error| located(&file, error))?;
        Ok(Self { recipe, context, file })
    }

    pub fn of_file(path: &Path) -> Result<Self> {
        Self::prepare(&ImageFile { file: Some(path.to_owned()), machine: None, base: None })
    }

    /// If the task's `image` is an image file, puts the name of that file's image in its place.
    pub fn of_task(task: &mut Task, folder: &Path) -> Result<Option<Self>> {
        let Some(image) = task.image.as_mut().filter(|image| names_image_file(image)) else {
            return Ok(None);
        };
        let build = Self::of_file(&local_path(image, folder))?;
        *image = build.tag().to_owned();
        Ok(Some(build))
    }

    pub fn tag(&self) -> &str {
        &self.context.tag
    }

    pub fn check_pushable(&self) -> Result<()> {
        let fix = "give the image file a `name` such as `REGISTRY/train`, which the nodes can pull from";
        let problem = || {
            Problem::new(format!("{} has no registry to be pushed to", self.recipe.name()), fix).at("name")
        };
        if self.recipe.has_registry() { Ok(()) } else { Err(located(&self.file, problem())) }
    }

    /// Makes sure that local Docker has the image, and says whether it was built. Only an image
    /// that has passed its audit gets its tag.
    pub fn ensure_local(&self, ignored: &[&'static str]) -> Result<bool> {
        if docker::has(self.tag())? {
            terminal::say(format_args!("{} is up to date.", self.tag()));
            return Ok(false);
        }
        terminal::say(format_args!("Building {}", style::strong(self.tag())));
        let id = docker::build(&self.recipe, &self.context)?;
        let id = id.trim_start_matches("sha256:").get(..12).unwrap_or(&id);
        terminal::say("Auditing it");
        let options =
            Options { target: self.recipe.target.clone(), ignored: ignored.to_vec(), ..Options::default() };
        let audit = fabrun_doctor::audit(&[format!("docker:{id}").into()], &options);
        if let Some(problem) = audit.problems.into_iter().next() {
            return Err(problem.into());
        }
        let parts = audit.stacks.iter().map(render::stack).chain(audit.findings.iter().map(render::finding));
        parts.for_each(|part| terminal::say(format_args!("{part}\n")));
        terminal::say(format_args!("{}.", render::summary(&audit.findings).unwrap_or("No findings".into())));
        if let Some(error) = audit.findings.iter().find(|finding| finding.severity == Severity::Error) {
            let fix = format!("`--ignore {}` accepts it", error.rule.name);
            bail!("the image failed its audit, and is kept with no name as {id}; {fix}");
        }
        docker::tag(id, self.tag()).map(|()| true)
    }

    /// Makes sure that a run's nodes can get the image.
    pub fn ensure_for_nodes(&self, are_local: bool, ignored: &[&'static str]) -> Result<()> {
        if are_local {
            return self.ensure_local(ignored).map(drop);
        }
        self.check_pushable()?;
        // Someone else's build of the same files is not replaced under the same tag.
        if !docker::is_pushed(self.tag())? {
            self.ensure_local(ignored)?;
            docker::push(self.tag())?;
        }
        Ok(())
    }
}
