//! Programs that start ranks or containers.

use super::disk::absolute;
use super::options::{Grammar, Options};
use super::programs::wrapped;
use super::{Context, Starter, Tracer};
use crate::source::Place;
use crate::text::{Text, UNKNOWN};

const TORCHRUN: Grammar = Grammar {
    switches: "standalone module no-python run-path use-env virtual-local-rank",
    short: &[('r', "redirects"), ('t', "tee")],
};
const ACCELERATE: Grammar = Grammar {
    switches: "cpu debug downcast-bf16 enable-cpu-affinity module multi-gpu no-python quiet same-network tpu \
        use-deepspeed use-fsdp use-megatron-lm use-parallelism-config dynamo-use-dynamic dynamo-use-fullgraph \
        dynamo-use-regional-compilation fp8-use-autocast-during-eval",
    short: &[('r', "role"), ('t', "tee")],
};
const DEEPSPEED: Grammar = Grammar {
    switches: "bind-cores-to-rank force-multi module no-local-rank no-python no-ssh no-ssh-check quiet save-pid",
    short: &[('H', "hostfile"), ('i', "include"), ('e', "exclude")],
};
const RANK_VARIABLES: [&str; 7] =
    ["RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "MASTER_ADDR", "MASTER_PORT"];

/// A start of torchrun, or of a launcher that works like it. What is `None` was left to its default.
pub struct Launch {
    pub place: Place,
    pub is_torchrun: bool,
    pub nodes: Option<Text>,
    pub processes: Option<Text>,
    /// Unset where the rendezvous gives out ranks itself.
    pub node_rank: Option<Text>,
    /// The host that the nodes meet at, perhaps with a port.
    pub master: Option<Text>,
    pub is_standalone: bool,
    /// Whether it is seen to know of no other node.
    pub is_alone: bool,
    pub visible_devices: Option<Text>,
    /// Set where something that is not read may have set its `PET_` variables.
    pub may_have_more: bool,
    pub context: Context,
}

impl Tracer<'_> {
    pub(super) fn torchrun(&mut self, words: &[Text]) {
        let (options, rest) = Options::parse(&words[1..], &TORCHRUN);
        let (place, environment) = (&words[0].place, &self.state.environment);
        // argparse takes any prefix of a name, and torchrun takes a variable for each.
        let get = |name: &str| {
            let given =
                options.given.iter().rfind(|(prefix, _)| prefix.len() >= 5 && name.starts_with(prefix));
            let variable = || environment.get(&format!("PET_{}", name.replace('-', "_").to_uppercase()));
            let value = given.map(|(_, value)| value).or_else(variable).cloned();
            value.or_else(|| options.get_or_unknown(name, place))
        };
        let is_static = get("rdzv-backend").is_none_or(|backend| backend == *"static");
        let launch = Launch {
            place: place.clone(),
            is_torchrun: true,
            nodes: get("nnodes"),
            processes: get("nproc-per-node"),
            node_rank: get("node-rank").filter(|_| is_static),
            master: get("rdzv-endpoint").or_else(|| get("master-addr").filter(|_| is_static)),
            is_standalone: options.has("standalone"),
            is_alone: options.has("standalone") || get("nnodes").is_none_or(|count| count == *"1"),
            visible_devices: environment.get("CUDA_VISIBLE_DEVICES").cloned(),
            may_have_more: environment.may_have_more,
            context: self.context.clone(),
        };
        if launch.is_standalone || shows_all_flags(&options, rest) {
            self.check_torchrun(place, options.get("standalone"), launch.nodes.as_ref());
        }
        self.trace.launches.push(launch);
        self.start_ranks(&options, rest, words);
    }

    /// Its options start at `words[start]`.
    pub(super) fn accelerate(&mut self, words: &[Text], start: usize) {
        let (options, rest) = Options::parse(&words[start..], &ACCELERATE);
        let earlier = self.trace.alone.len();
        if shows_all_flags(&options, rest) {
            self.check_accelerate(&words[0].place, &options, rest);
        }
        // A file, the user's own by default, may give whatever the flags do not.
        let get =
            |name: &str| Some(options.get(name).cloned().unwrap_or_else(|| Text::unknown(&words[0].place)));
        let is_static =
            options.get("rdzv-backend").map_or(!options.has("config-file"), |backend| backend == "static");
        self.trace.launches.push(Launch {
            place: words[0].place.clone(),
            is_torchrun: false,
            nodes: get("num-machines"),
            processes: Some(Text::unknown(&words[0].place)),
            node_rank: get("machine-rank").filter(|_| is_static),
            master: get("main-process-ip"),
            is_standalone: false,
            is_alone: self.trace.alone.len() > earlier,
            visible_devices: None,
            may_have_more: true,
            context: self.context.clone(),
        });
        self.start_ranks(&options, rest, words);
    }

    fn become_rank(&mut self, place: &Place) {
        self.trace.is_entry_point = true;
        self.context.starter = Starter::Launcher;
        self.state.environment.export_unknown(RANK_VARIABLES, place);
    }

    fn start_ranks(&mut self, options: &Options, command: &[Text], words: &[Text]) {
        self.become_rank(&words[0].place);
        // A word that is not known may be the script, and these its arguments.
        self.disk.may_have_more |= options.may_have_more;
        match command {
            [] => self.workload(words),
            _ if options.has("no-python") => self.run_program(command),
            _ if options.has("m") || options.has("module") => self.python_module(command),
            _ => self.python_script(command),
        }
    }

    pub(super) fn deepspeed(&mut self, words: &[Text]) {
        let (options, rest) = Options::parse(&words[1..], &DEEPSPEED);
        if shows_all_flags(&options, rest) {
            self.check_deepspeed(&words[0].place, &options);
        }
        self.other_launcher(words);
    }

    /// mpirun, deepspeed or ray.
    pub(super) fn other_launcher(&mut self, words: &[Text]) {
        let start = wrapped(&words[1..]).map_or(words.len(), |start| start + 1);
        let (flags, command) = words.split_at(start);
        self.become_rank(&words[0].place);
        self.state.environment.export_assignments(values_of(flags, &["-x"]));
        if flags.iter().any(|word| word.contains("wdir") || word.contains("working-dir") || word == "job") {
            self.state.folder = None;
        }
        if command.is_empty() { self.workload(words) } else { self.run_program(command) }
    }

    /// `docker run`, `apptainer exec` and the like.
    pub(super) fn container(&mut self, words: &[Text]) {
        let start = wrapped(&words[1..]).map_or(words.len(), |start| start + 1);
        let (flags, command) = words.split_at(start);
        let outer = self.state.environment.clone();
        if matches!(words[0].file_name(), "docker" | "podman") {
            self.state.environment = Default::default();
            for name in values_of(flags, &["-e", "--env"]) {
                self.state.environment.restore(&name, &outer);
            }
        }
        for (name, value) in outer.exported() {
            if let Some(name) = name.strip_prefix("APPTAINERENV_").or(name.strip_prefix("SINGULARITYENV_")) {
                self.state.environment.export(name, value.clone());
            }
        }
        self.state.environment.export_assignments(values_of(flags, &["-e", "--env"]));
        self.state.environment.may_have_more = true;
        let folder = self.state.folder.take();
        for mounts in values_of(flags, &["-v", "--volume", "-B", "--bind"]) {
            self.bind(folder.as_deref(), &mounts);
        }
        self.state.folder =
            values_of(flags, &["-w", "--workdir", "--pwd"]).pop().and_then(|path| absolute(None, &path));
        if command.is_empty() { self.workload(words) } else { self.run_program(command) }
    }

    /// Starts an image as it is. Its user may give another command than its own.
    pub fn start_container(&mut self, place: &Place, entrypoint: &[Text], command: &[Text]) {
        self.context.is_in_container = true;
        let given = [Text::unknown(place)];
        let command = if command.is_empty() && !entrypoint.is_empty() { &given } else { command };
        self.run_job(|tracer| tracer.run_program(&[entrypoint, command].concat()));
    }

    /// `SOURCE:TARGET[:FLAGS]`, with commas between.
    pub(super) fn bind(&mut self, folder: Option<&str>, mounts: &str) {
        for mount in mounts.split(',') {
            let mut paths = mount.split(':');
            let source = paths.next().and_then(|source| absolute(folder, source));
            let target = paths.next().map_or(source.clone(), |target| absolute(None, target));
            let Some(target) = target else {
                // An unknown mount may cover any folder.
                self.trace.mounts.push("/".into());
                continue;
            };
            if let Some(source) = source {
                self.disk.bind(&source, &target);
            }
            self.trace.mounts.push(target);
        }
    }
}

/// Whether it has a command to start, and no word that is not known may hold a flag.
fn shows_all_flags(options: &Options, command: &[Text]) -> bool {
    !options.may_have_more && command.first().is_some_and(|first| first != UNKNOWN)
}

/// Each `FLAG VALUE` and `FLAG=VALUE`.
fn values_of(words: &[Text], flags: &[&str]) -> Vec<Text> {
    let value = |(index, word): (usize, &Text)| match word.assignment() {
        Some((flag, value)) => flags.contains(&flag).then_some(value),
        None => words.get(index + 1).filter(|_| flags.contains(&&**word)).cloned(),
    };
    words.iter().enumerate().filter_map(value).collect()
}
