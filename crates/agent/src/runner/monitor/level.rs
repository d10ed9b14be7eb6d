//! The user's own NCCL log level and file, which the transport monitor overrides.

use std::fs;
use std::path::{Path, PathBuf};

use fabrun_protocol::job::{Command, Variables};

use crate::runner::nccl_settings::NcclSettings;
use crate::runner::workspace::Workspace;

const LEVEL: &str = "NCCL_DEBUG";
const FILE: &str = "NCCL_DEBUG_FILE";
const MAX_SCRIPT_BYTES: u64 = 1 << 20;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verbosity {
    #[default]
    Silent,
    Version,
    Warn,
    Info,
}

impl Verbosity {
    fn named(name: &str) -> Option<Self> {
        match name.to_uppercase().as_str() {
            "VERSION" => Some(Self::Version),
            "WARN" => Some(Self::Warn),
            "INFO" | "ABORT" | "TRACE" => Some(Self::Info),
            _ => None,
        }
    }
}

pub struct UserLogSettings {
    pub verbosity: Verbosity,
    /// The user's own `NCCL_DEBUG_FILE`.
    pub file: Option<String>,
    /// The commands, until they have been searched.
    commands: Option<String>,
}

impl UserLogSettings {
    /// Reads the user's settings from `env`, and replaces them with the monitor's.
    pub fn replace_in(env: &mut Variables, command: &Command, folder: &Path) -> Self {
        let settings = NcclSettings::of(env);
        let [level, file] = [LEVEL, FILE].map(|name| settings.get(name).map(str::to_owned));
        let verbosity = level.as_deref().and_then(Verbosity::named).unwrap_or_default();
        if verbosity < Verbosity::Info {
            // Their choice of subsystems had no effect, and might leave out the one that names the transport.
            env.remove("NCCL_DEBUG_SUBSYS");
        }
        env.insert(LEVEL.into(), level.filter(|_| verbosity == Verbosity::Info).unwrap_or("INFO".into()));
        env.insert(FILE.into(), format!("{}/%h.%p", folder.to_string_lossy().replace('%', "%%")));
        let commands = match command {
            Command::ImageDefault => String::new(),
            Command::Program(words) => words.join(" "),
            Command::Script(script) => script.clone(),
            Command::Ranks { setup, command, .. } => format!("{setup}\n{command}"),
        };
        Self { verbosity, file, commands: Some(commands) }
    }

    /// The monitor's INFO looks the same as one that the job sets, so this searches the commands and the
    /// scripts that they name. It waits until NCCL runs, when the scripts exist.
    pub fn resolve(&mut self, workspace: &Workspace) -> &Self {
        if let Some(commands) = self.commands.take() {
            let is_script = |path: &PathBuf| {
                path.metadata().is_ok_and(|file| file.is_file() && file.len() < MAX_SCRIPT_BYTES)
            };
            let paths = commands
                .split_whitespace()
                .map(|word| workspace.folder.join(word.trim_matches(['"', '\'', ';'])))
                .filter(is_script);
            let scripts: Vec<_> = paths.filter_map(|path| fs::read_to_string(path).ok()).collect();
            let set =
                scripts.iter().chain([&commands]).filter_map(|text| assigned_in(text, self.verbosity)).max();
            self.verbosity = set.unwrap_or(self.verbosity);
        }
        self
    }
}

/// The highest level that a shell or Python text sets, given the level that it would have inherited.
fn assigned_in(text: &str, inherited: Verbosity) -> Option<Verbosity> {
    let level = |line: &str| {
        let (before, rest) = line.split_once(LEVEL).filter(|(before, rest)| {
            !before.contains('#') && !before.ends_with(['$', '{']) && !rest.starts_with('_')
        })?;
        let rest = rest
            .trim_start_matches(['"', '\'', ']', ' '])
            .strip_prefix(['=', ','])?
            .trim_start_matches(['"', '\'', ' ']);
        let default = rest.strip_prefix("${NCCL_DEBUG:-").or(before.contains("setdefault").then_some(rest));
        let word = default.unwrap_or(rest).split(|letter: char| !letter.is_ascii_alphabetic()).next()?;
        Verbosity::named(word).filter(|_| default.is_none() || inherited == Verbosity::Silent)
    };
    text.lines().filter_map(level).max()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn only_what_sets_the_level_counts() {
        let default = "export NCCL_DEBUG=${NCCL_DEBUG:-WARN}";
        assert_eq!(
            [Verbosity::Silent, Verbosity::Info].map(|inherited| assigned_in(default, inherited)),
            [Some(Verbosity::Warn), None]
        );
        for text in [
            "# export NCCL_DEBUG=INFO",
            "NCCL_DEBUG_SUBSYS=INIT",
            "[ $NCCL_DEBUG == INFO ]",
            "echo $NCCL_DEBUG",
            "[ \"$NCCL_DEBUG\" = INFO ]",
        ] {
            assert_eq!(assigned_in(text, Verbosity::Silent), None, "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn an_assignment_is_found_among_other_lines(
            other: String,
            line in prop::sample::select(&["mpirun -x NCCL_DEBUG=info a", "os.environ['NCCL_DEBUG'] = \"INFO\"", "export NCCL_DEBUG='INFO'"][..]),
        ) {
            prop_assert_eq!(assigned_in(&format!("{other}\n{line}\n{other}"), Verbosity::Warn), Some(Verbosity::Info));
        }
    }
}
