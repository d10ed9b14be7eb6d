//! Container images, read without unpacking them and without running anything in them.

mod archive;
mod cache;
mod elf;
mod layer;
mod loader;
mod remote;
pub mod stack;
mod tree;

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, bail};
use fabrun_spec::Problem;
use serde_json::Value;

use self::archive::Blobs;
use self::layer::Budget;
pub use self::stack::{Library, Program, Stack, is_cached};
use self::tree::{Node, Tree};
use crate::environment::Environment;
use crate::job::{Job, Kind};
use crate::source::{Place, SourceFile};
use crate::target::Target;
use crate::text::{Text, contains_any};
use crate::trace::disk::{absolute, within};
use crate::trace::{State, Tracer};

pub const SCHEMES: [&str; 6] = ["docker", "docker-archive", "oci", "oci-archive", "registry", "rootfs"];

pub struct Image {
    /// As the user named it.
    pub name: String,
    pub(crate) place: Place,
    pub(crate) environment: Environment,
    pub folder: Option<String>,
    pub(crate) entrypoint: Vec<Text>,
    command: Vec<Text>,
    home: String,
    /// The `e_machine` of most of its binaries.
    machine: u16,
    tree: Tree,
    /// Links that lead back to themselves, where no library is looked for.
    loops: Vec<String>,
}

impl Image {
    /// `variables` are set as `docker run -e` would set them.
    pub fn open(
        name: &str,
        scheme: &str,
        location: &str,
        variables: &[(String, String)],
    ) -> Result<Self, Problem> {
        let image = read(scheme, location)
            .and_then(|(configuration, tree)| Self::new(name, &configuration, tree, variables));
        image.map_err(|error| {
            let fix = match scheme {
                "docker" => "check that Docker runs, and that `docker images` lists it",
                "registry" => "check its name, and `docker login` if it is private",
                "rootfs" => "give the folder of an unpacked image",
                _ => "check the path, or save the image again",
            };
            Problem::new(format!("cannot read {name}: {error:#}"), fix)
        })
    }

    fn new(name: &str, configuration: &Value, tree: Tree, variables: &[(String, String)]) -> Result<Self> {
        let place = Place::named(name);
        let strings = |key: &str| -> Vec<_> {
            let list = configuration["config"][key].as_array().into_iter().flatten();
            list.filter_map(Value::as_str).map(|text| Text::new(text, &place)).collect()
        };
        let mut environment = Environment::default();
        environment.export_assignments(strings("Env"));
        variables.iter().for_each(|(name, value)| environment.export(name, Text::new(value, &place)));
        // A folder does not say what its image set.
        environment.may_have_more = configuration.is_null() && variables.is_empty();
        let user_and_group = configuration["config"]["User"].as_str().unwrap_or_default();
        let user = user_and_group.split(':').next().unwrap_or_default();
        let home = if matches!(user, "" | "0" | "root") { "/root".into() } else { format!("/home/{user}") };
        let (mut machines, mut loops) = (HashMap::<u16, usize>::new(), Vec::new());
        for (path, node) in tree.under("") {
            match node {
                Node::Elf(elf) if elf.machine != 0 => *machines.entry(elf.machine).or_default() += 1,
                Node::Link(_) if tree.real_path(path).is_none() => loops.push(path.to_owned()),
                _ => {}
            }
        }
        let searched = environment.string("LD_LIBRARY_PATH").unwrap_or_default();
        let matters = |link: &&String| {
            contains_any(link, &["nccl", "libfabric", "/torch", "/nvidia"])
                || searched.split(':').any(|folder| within(folder, link).is_some())
        };
        if let Some(link) = loops.iter().find(matters) {
            bail!("the links at `{link}` form a loop");
        }
        // CUDA's own code is ELF too.
        machines.remove(&190);
        let commonest = machines.into_iter().max_by_key(|(machine, count)| (*count, *machine));
        Ok(Self {
            name: name.to_owned(),
            folder: absolute(Some("/"), configuration["config"]["WorkingDir"].as_str().unwrap_or_default()),
            entrypoint: strings("Entrypoint"),
            command: strings("Cmd"),
            home,
            machine: commonest.map_or(0, |(machine, _)| machine),
            place,
            environment,
            tree,
            loops,
        })
    }

    /// The image as it starts by itself.
    pub(crate) fn job(&self, target: &Target) -> Job {
        let mut tracer = Tracer::default();
        tracer.disk.image = Some(self);
        tracer.state = State::new(self.environment.clone(), self.folder.clone());
        tracer.start_container(&self.place, &self.entrypoint, &self.command);
        // What its entry point runs on the way is not the training.
        let last = tracer.trace.workloads.len().saturating_sub(1);
        tracer.trace.workloads.drain(..last);
        if let Some(link) = self.loops.first() {
            tracer.trace.gaps.push((self.place.clone(), format!("the links at `{link}` form a loop")));
        }
        let mut job = Job::new(Kind::Image, self.place.clone(), tracer.trace, target);
        job.run_in(self);
        job
    }

    /// Every file, folder and link, in order.
    pub fn paths(&self) -> impl Iterator<Item = &str> {
        self.tree.under("").map(|(path, _)| path)
    }

    /// Only scripts, settings and lists of packages are kept.
    pub fn content(&self, path: &str) -> Option<&[u8]> {
        self.tree.bytes(path)
    }

    /// What it loads as it starts by itself.
    pub fn stack(&self) -> Stack {
        let mut stacks = crate::audit::on_large_stack(|| self.job(&Target::default()).stacks);
        stacks.pop().unwrap_or_else(|| Stack::resolve(self, &self.environment, &[]))
    }

    pub(crate) fn script(&self, path: &str) -> Option<Arc<SourceFile>> {
        Some(SourceFile::new(format!("{}:{path}", self.name), None, self.tree.bytes(path)?))
    }

    /// Adds what NCCL would read from its own files.
    pub(crate) fn add_nccl_conf(&self, environment: &mut Environment) {
        let home = environment.string("HOME").unwrap_or(&self.home);
        let user_file =
            environment.string("NCCL_CONF_FILE").map_or(format!("{home}/.nccl.conf"), String::from);
        for file in [&*user_file, "/etc/nccl.conf"].into_iter().filter_map(|path| self.script(path)) {
            environment.add_nccl_conf(&Text::of_file(&file));
        }
    }

    /// NVIDIA's images have AWS's plugin beside their own, and are meant for any fabric.
    pub fn is_made_for_efa(&self) -> bool {
        let plugins = stack::libraries(self, |path, elf| elf.ofi.is_some() || path.contains("/libnccl-net"));
        self.tree.find("/opt/amazon/ofi-nccl").is_some()
            || (!plugins.is_empty() && plugins.iter().all(Library::is_ofi))
    }
}

fn read(scheme: &str, location: &str) -> Result<(Value, Tree)> {
    let path = Path::new(location);
    match scheme {
        "docker" => remote::from_engine(location.trim_start_matches("//")),
        "registry" => remote::from_registry(location),
        "rootfs" => {
            let mut tree = Tree::default();
            tree.apply(layer::read_folder(path, &mut Budget::default())?)?;
            Ok((Value::Null, tree))
        }
        _ if path.is_dir() => Blobs::of_layout(path)?.assemble(),
        _ => Blobs::of_archive(std::fs::File::open(path)?)?.assemble(),
    }
}
