//! What a build does about EFA: which installer it runs, and whether it builds the plugin too.

use fabrun_fabric::stack::{self, FIRST_WITH_NGC_MODE, FIRST_WITH_PLUGIN, Version};

use crate::environment::Environment;
use crate::job::Job;
use crate::text::contains_any;
use crate::trace::Command;

/// Images that are known to have no NCCL plugin of their own.
const PLAIN_BASES: [&str; 7] =
    ["nvidia/cuda:", "pytorch/pytorch:", "ubuntu:", "debian:", "python:", "amazonlinux:", "rockylinux:"];

#[derive(Clone, Copy)]
pub struct Install<'a> {
    pub run: &'a Command,
    pub version: Option<Version>,
    is_latest: bool,
}

pub struct Stage<'a> {
    /// The image that its first ancestor stage starts from.
    pub base: &'a str,
    pub environment: &'a Environment,
    pub install: Option<Install<'a>>,
    pub plugin_build: Option<&'a Command>,
    /// Whether the installer is the only place that a plugin can come from.
    pub is_self_contained: bool,
    /// The same, for an NGC base whose own plugin was removed.
    pub replaces_base_plugin: bool,
    pub has_cuda: bool,
}

/// `plugin` is a path, or a value of `NCCL_NET_PLUGIN`.
pub fn is_not_for_efa(plugin: &str) -> bool {
    let is_other = |name: &str| name == "none" || contains_any(name, &["spcx", "hpcx", "rdma_sharp"]);
    plugin.to_lowercase().split(',').all(is_other)
}

/// The version in the name of the installer's archive.
pub fn version_in(word: &str) -> Option<&str> {
    word.rsplit_once("aws-efa-installer-")?.1.split_once(".tar").map(|(version, _)| version)
}

pub fn is_installer(command: &Command) -> bool {
    command.program() == "efa_installer.sh"
        && !["-h", "--help", "-v", "--version"].iter().any(|flag| command.has(flag))
}

/// `None` if a word that is not known may be the flag.
pub fn has_flag(run: &Command, short: char, long: &str) -> Option<bool> {
    let is_it = |word: &str| {
        word.starts_with(long) || (word.starts_with('-') && !word.starts_with("--") && word.contains(short))
    };
    let is_given = run.words[1..].iter().any(|word| is_it(word));
    (is_given || run.words[1..].iter().all(|word| word.known().is_some())).then_some(is_given)
}

pub fn installs<'a>(commands: impl IntoIterator<Item = &'a Command>) -> Vec<Install<'a>> {
    let (mut version, mut installs) = (None, Vec::new());
    for command in commands {
        let mut named = command.words.iter().filter_map(|word| version_in(word));
        version = named.find(|version| !version.contains('*')).or(version);
        if is_installer(command) {
            let is_latest = version == Some("latest");
            installs.push(Install { run: command, version: version.and_then(Version::parse), is_latest });
        }
    }
    installs
}

impl Install<'_> {
    pub fn ships_plugin(&self) -> Option<bool> {
        let is_skipped = self.run.has("--skip-plugin") || has_flag(self.run, 'm', "--minimal")?;
        let is_recent =
            self.version.map(|version| version >= FIRST_WITH_PLUGIN).or(self.is_latest.then_some(true))?;
        Some(is_recent && !is_skipped)
    }

    /// The aws-ofi-nccl that it installs.
    pub fn plugin(&self) -> Option<Version> {
        stack::installer(self.version.filter(|_| self.ships_plugin() == Some(true))?)?.ofi
    }

    pub fn may_choose_mode(&self) -> bool {
        self.run.words[1..].iter().any(|word| word.contains("ngc") || word.known().is_none())
    }

    /// In NGC mode, the plugin has other names and another folder.
    pub fn has_own_layout(&self) -> bool {
        let turns_off =
            self.run.words.iter().any(|word| word.starts_with("--disable") && word.contains("ngc"));
        self.plugin().is_some()
            && (turns_off || (self.version < Some(FIRST_WITH_NGC_MODE) && !self.may_choose_mode()))
    }
}

fn fetches_plugin(command: &Command) -> bool {
    matches!(command.program(), "git" | "curl" | "wget" | "ADD")
        && command.words.iter().any(|word| word.contains(':') && word.contains("/aws-ofi-nccl"))
}

/// Each stage of a Dockerfile, with all that the stages before it gave it.
pub fn stages(job: &Job) -> Vec<Stage<'_>> {
    let Some(build) = &job.build else { return Vec::new() };
    let commands_of = |index: usize| {
        let lineage: Vec<_> = build.lineage(index).collect();
        lineage.into_iter().rev().flat_map(|stage| &job.trace.commands[stage.commands.clone()])
    };
    let stage = |index: usize| {
        let (lineage, current) = (build.lineage(index), &build.stages[index]);
        let base: &str = &lineage.clone().last().unwrap_or(current).base;
        let copied = lineage.clone().flat_map(|stage| &stage.sources).flat_map(|source| commands_of(*source));
        let all: Vec<_> = commands_of(index).chain(copied).collect();
        let words = all.iter().filter(|command| command.program() != "rm").flat_map(|command| &command.words);
        let mentions = |keywords: &[&str]| words.clone().any(|word| contains_any(word, keywords));
        let runs_unread_script =
            all.iter().any(|command| command.program().ends_with(".sh") && !is_installer(command));
        let plugin_build = all.iter().copied().find(|command| fetches_plugin(command));
        let is_plain =
            PLAIN_BASES.iter().any(|name| base.starts_with(name) || base.contains(&format!("/{name}")));
        let has_no_other = !runs_unread_script
            && !mentions(&["ofi-nccl", "libnccl-net", "libnccl-ofi"])
            && lineage.clone().all(|stage| !stage.copies_plugin);
        let removes_base_plugin = commands_of(index)
            .any(|command| command.program() == "rm" && command.has("/opt/amazon/aws-ofi-nccl"));
        Stage {
            base,
            environment: &current.environment,
            install: installs(commands_of(index)).pop(),
            plugin_build,
            is_self_contained: is_plain && has_no_other,
            replaces_base_plugin: removes_base_plugin && has_no_other,
            has_cuda: base.contains("cuda") || mentions(&["nccl", "torch"]),
        }
    };
    (0..build.stages.len()).map(stage).collect()
}
