//! Dockerfiles: what each stage runs, and the image that the last one leaves.

use std::ops::Range;

use parse_dockerfile::{
    Command as Written, Flag, FromInstruction, Instruction, RunInstruction, Source, UnescapedString,
};

use super::Input;
use crate::environment::Environment;
use crate::job::{Job, Kind};
use crate::source::Place;
use crate::template;
use crate::text::{Text, contains_any};
use crate::trace::disk::absolute;
use crate::trace::lexer::{document_body, document_opener};
use crate::trace::{Command, Context, Splitting, State, Tracer};

/// Each line that does not parse costs another pass over the file.
const MAX_SKIPPED_LINES: usize = 50;
/// Each stage is audited with all that came before it.
const MAX_STAGES: usize = 200;

pub struct Build {
    pub stages: Vec<Stage>,
    /// A `# syntax=` line that is too far down to be a directive, in a file that has no other.
    pub late_syntax: Option<Place>,
}

#[derive(Clone, Default)]
pub struct Stage {
    name: Option<String>,
    pub base: Text,
    /// The stage that it starts from.
    pub parent: Option<usize>,
    /// The stages that it copies from.
    pub sources: Vec<usize>,
    /// Whether it copies in something that may be an NCCL plugin.
    pub copies_plugin: bool,
    /// Its own, among the trace's.
    pub commands: Range<usize>,
    /// What `ENV` has set.
    pub environment: Environment,
    /// What `ARG` has.
    arguments: Environment,
    folder: Option<String>,
    entrypoint: Vec<Text>,
    default_command: Vec<Text>,
}

impl Build {
    /// A stage and those that it starts from, the first of them last.
    pub fn lineage(&self, index: usize) -> impl Iterator<Item = &Stage> + Clone {
        std::iter::successors(self.stages.get(index), |stage| self.stages.get(stage.parent?))
    }
}

pub fn read(input: &Input<'_>) -> Vec<Job> {
    let mut reader = Reader {
        input,
        tracer: input.tracer(),
        globals: Environment::default(),
        stages: Vec::new(),
        documents: Vec::new(),
    };
    let text = reader.parsable();
    for instruction in parse_dockerfile::parse_iter(&text).into_iter().flatten().map_while(Result::ok) {
        if reader.stages.len() > MAX_STAGES {
            reader.tracer.gap(&Place::start_of(&input.file), "it has too many stages to follow");
            break;
        }
        reader.instruction(&instruction);
    }
    let Reader { mut tracer, stages, .. } = reader;
    let place = Place::start_of(&input.file).line();
    let mut trace = std::mem::take(&mut tracer.trace);
    // A variable matters where the job runs, and not where the image is built.
    trace.workloads.clear();
    trace.launches.clear();
    trace.missing.clear();
    let mut jobs = Vec::new();
    if let Some(last) = stages.last() {
        tracer.state = State::new(last.environment.clone(), last.folder.clone());
        tracer.start_container(&last.base.place, &last.entrypoint, &last.default_command);
        jobs.push(Job::new(Kind::Image, place.clone(), tracer.trace, input.target));
    }
    let build = Build { stages, late_syntax: late_syntax(input) };
    jobs.push(Job { build: Some(build), ..Job::new(Kind::Build, place, trace, input.target) });
    jobs
}

/// The parser knows a here-document only at the start of a `RUN`, and not as in `RUN cat <<END`.
fn inner_documents(code: &str) -> Vec<Range<usize>> {
    let (mut documents, mut start, mut end) = (Vec::new(), 0, 0);
    while let Some(length) = code[end..].find('\n') {
        let line = code[end..end + length].trim();
        end += length + 1;
        if line.ends_with('\\') || (line.starts_with('#') && start + length + 1 < end) {
            continue;
        }
        let instruction = &code[start..end];
        let opener = instruction
            .match_indices("<<")
            .find_map(|(at, _)| Some((at, document_opener(instruction.as_bytes(), at)?.0)));
        if let Some((at, name)) = opener.filter(|_| !line.starts_with('#'))
            && let Some(body) = document_body(code.as_bytes(), end, name)
        {
            end = code[body.end..].find('\n').map_or(code.len(), |length| body.end + length);
            let mut before = instruction[..at].split_whitespace();
            if before.next().is_some_and(|keyword| keyword.eq_ignore_ascii_case("RUN"))
                && before.any(|word| !word.starts_with(['-', '\\']))
            {
                documents.push(body.start..end);
            }
        }
        start = end;
    }
    documents
}

fn directive_name(line: &str) -> Option<String> {
    let (name, value) = line.trim_start().strip_prefix('#')?.split_once('=')?;
    let name = name.trim().to_lowercase();
    (["syntax", "escape", "check"].contains(&&*name) && value.split_whitespace().count() == 1).then_some(name)
}

fn late_syntax(input: &Input<'_>) -> Option<Place> {
    let code = Text::of_file(&input.file);
    let directives = code.lines().take_while(|line| directive_name(line).is_some()).count();
    let mut lines = code.lines().enumerate().take_while(|(_, line)| !line.contains("<<"));
    let (index, line) = lines.find(|(_, line)| directive_name(line).as_deref() == Some("syntax"))?;
    (index >= directives).then(|| code.part(line).place)
}

struct Reader<'i, 'a> {
    input: &'i Input<'a>,
    tracer: Tracer<'a>,
    /// Each `ARG` above the first stage.
    globals: Environment,
    stages: Vec<Stage>,
    /// Here-documents that the parser is not shown, each with its delimiter's line.
    documents: Vec<Range<usize>>,
}

impl Reader<'_, '_> {
    /// The file with the same offsets, and with spaces in place of the lines that do not parse.
    fn parsable(&mut self) -> String {
        let code = Text::of_file(&self.input.file);
        let error_in = |text: &str| {
            parse_dockerfile::parse_iter(text).and_then(|mut all| all.try_for_each(|one| one.map(drop))).err()
        };
        self.documents = inner_documents(&code);
        let mut text = String::from(&*code);
        self.documents.iter().for_each(|document| template::blank_out(&mut text, document.clone()));
        if let Some((masked, _)) =
            template::mask(&Text::new(&text, &code.place)).filter(|_| error_in(&text).is_some())
        {
            let first = text.bytes().zip(masked.bytes()).position(|(old, new)| old != new).unwrap_or(0);
            self.tracer.gap(&self.place(first..first).line(), template::NOTE);
            text = String::from(&*masked);
        }
        for _ in 0..MAX_SKIPPED_LINES {
            let Some(error) = error_in(&text) else { break };
            let start = text.split_inclusive('\n').take(error.line().saturating_sub(1)).map(str::len).sum();
            let line = self.place(start..start).line();
            // The parser refuses `ENTRYPOINT []`, which Docker takes.
            if !line.written().trim_end().ends_with("[]") {
                let message = error.to_string();
                let message = message.split(" at line").next().unwrap_or_default();
                self.tracer.gap(&line, &format!("this is not understood: {message}"));
            }
            template::blank_out(&mut text, line.span);
        }
        text
    }

    fn place(&self, span: Range<usize>) -> Place {
        Place::new(&self.input.file, span)
    }

    fn text(&self, written: &UnescapedString<'_>) -> Text {
        Text::aligned(&written.value, &self.place(written.span.clone()))
    }

    fn expanded(&mut self, written: &UnescapedString<'_>) -> Text {
        self.tracer.expand(&self.text(written))
    }

    /// A shell-form command as Docker hands it over: with its comment lines and line breaks taken out.
    fn joined(&self, span: Range<usize>) -> Text {
        let code = Text::at(&self.place(span));
        let mut joined = Text::empty(&code.place);
        for line in code.lines().filter(|line| !line.trim_start().starts_with('#')) {
            joined.append(&code.part(line.trim_end().strip_suffix('\\').unwrap_or(line)));
        }
        joined
    }

    fn words(&self, command: &Written<'_>) -> Vec<Text> {
        match command {
            Written::Exec(words) => words.value.iter().map(|word| self.text(word)).collect(),
            Written::Shell(code) => {
                let code = self.joined(code.span.clone());
                vec![Text::new("sh", &code.place), Text::new("-c", &code.place), code]
            }
            _ => Vec::new(),
        }
    }

    fn instruction(&mut self, instruction: &Instruction<'_>) {
        let in_stage = !matches!(instruction, Instruction::From(_));
        let Some(mut stage) = self.stages.pop_if(|_| in_stage) else {
            self.tracer.state = State::new(self.globals.clone(), None);
            match instruction {
                Instruction::From(from) => self.start_stage(from),
                Instruction::Arg(arg) => {
                    self.globals = self.with_arguments(self.globals.clone(), &arg.arguments)
                }
                _ => {}
            }
            return;
        };
        let mut environment = stage.arguments.clone();
        environment.export_all(&stage.environment);
        self.tracer.state = State::new(environment, stage.folder.clone());
        match instruction {
            Instruction::Arg(arg) => stage.arguments = self.with_arguments(stage.arguments, &arg.arguments),
            Instruction::Env(env) => self.env(&mut stage.environment, &self.text(&env.arguments)),
            Instruction::Workdir(workdir) => {
                stage.folder = absolute(stage.folder.as_deref(), &self.expanded(&workdir.arguments))
            }
            Instruction::Run(run) => self.run(run),
            Instruction::Copy(copy) => self.copy(&mut stage, &copy.options, &copy.src, &copy.dest),
            Instruction::Add(add) => self.copy(&mut stage, &add.options, &add.src, &add.dest),
            Instruction::Entrypoint(entrypoint) => stage.entrypoint = self.words(&entrypoint.arguments),
            Instruction::Cmd(command) => stage.default_command = self.words(&command.arguments),
            _ => {}
        }
        stage.commands.end = self.tracer.trace.commands.len();
        self.stages.push(stage);
    }

    fn stage_named(&self, name: &str) -> Option<usize> {
        let is_it = |stage: &Stage| stage.name.as_ref().is_some_and(|known| known.eq_ignore_ascii_case(name));
        self.stages.iter().position(is_it)
    }

    fn start_stage(&mut self, from: &FromInstruction<'_>) {
        let base = self.expanded(&from.image);
        let parent = self.stage_named(&base);
        let inherited = match parent {
            Some(parent) => {
                Stage { sources: Vec::new(), copies_plugin: false, ..self.stages[parent].clone() }
            }
            None => Stage { folder: Some("/".into()), ..Stage::default() },
        };
        let name = from.as_.as_ref().map(|(_, name)| name.value.to_string());
        let count = self.tracer.trace.commands.len();
        self.stages.push(Stage { name, base, parent, commands: count..count, ..inherited });
    }

    fn with_arguments(&mut self, mut arguments: Environment, written: &UnescapedString<'_>) -> Environment {
        for word in self.tracer.split(&self.text(written), Splitting::Words) {
            match (word.assignment(), self.globals.get(&word)) {
                (Some((name, value)), _) => arguments.export(name, value),
                (None, Some(global)) => arguments.export(&word, global.clone()),
                (None, None) => {}
            }
        }
        arguments
    }

    /// Every value is expanded before any is set.
    fn env(&mut self, environment: &mut Environment, written: &Text) {
        match written.split_once(char::is_whitespace).filter(|(name, _)| !name.contains('=')) {
            Some((name, value)) => environment
                .export(name, self.tracer.expand(&written.part(value.trim())).placed(&written.place)),
            None => environment.export_assignments(self.tracer.split(written, Splitting::Words)),
        }
    }

    fn run(&mut self, run: &RunInstruction<'_>) {
        let code = match (&run.arguments, &run.here_docs[..]) {
            (Written::Shell(line), [first, ..]) => {
                let body = Text::aligned(&first.value, &self.place(first.span.clone()));
                // What follows the delimiter reads the document, which only a shell takes for commands.
                let reader = line.value.split_whitespace().next().unwrap_or("sh");
                if !reader.ends_with("sh")
                    || body.starts_with("#!") && !body.lines().next().is_some_and(|line| line.contains("sh"))
                {
                    return;
                }
                body
            }
            (Written::Shell(line), []) => {
                let mut code = self.joined(line.span.clone());
                let next_line = self.place(line.span.end..line.span.end).line().span.end + 1;
                if let Some(document) = self.documents.iter().find(|document| document.start == next_line) {
                    code.append(&Text::at(&self.place(document.start - 1..document.end)));
                }
                code
            }
            (command, _) => return self.tracer.run_program(&self.words(command)),
        };
        self.tracer.run_shell(&code);
    }

    fn copy(
        &mut self,
        stage: &mut Stage,
        options: &[Flag<'_>],
        sources: &[Source<'_>],
        destination: &UnescapedString<'_>,
    ) {
        let flag = |name: &str| options.iter().find(|flag| flag.name.value == name)?.value.as_ref();
        let path = &destination.value;
        stage.copies_plugin |= contains_any(path, &["ofi", "nccl"])
            || matches!(path.trim_end_matches('/'), "/opt" | "/usr" | "/usr/local" | "");
        if let Some(from) = flag("from").map(|from| self.expanded(from)) {
            let named = self.stage_named(&from);
            stage.copies_plugin |= named.is_none() && !from.contains("/uv");
            stage.sources.extend(named.or(from.parse().ok()).filter(|index| *index < self.stages.len()));
            return;
        }
        let destination = self.expanded(destination);
        let path = absolute(stage.folder.as_deref(), &destination).unwrap_or_default();
        for source in sources {
            match source {
                Source::HereDoc(document) => {
                    let content = Text::aligned(&document.value, &self.place(document.span.clone()));
                    let content =
                        if document.expand { self.tracer.expand_document(&content) } else { content };
                    self.tracer.disk.write(None, &path, content);
                }
                Source::Path(written) => {
                    let source = self.expanded(written);
                    if source.contains("://") || source.starts_with("git@") {
                        let checksum = flag("checksum")
                            .map(|sum| Text::new("--checksum", &self.place(sum.span.clone())));
                        let words =
                            [Text::new("ADD", &source.place), source].into_iter().chain(checksum).collect();
                        let command = Command { words, folder: None, context: Context::default() };
                        self.tracer.trace.commands.push(command);
                    } else if let Some(context) = self.tracer.disk.local_folder() {
                        let local = context.join(source.trim_start_matches('/'));
                        let keeps_name =
                            local.is_file() && (destination.ends_with(['/', '.']) || sources.len() > 1);
                        let path = if keeps_name {
                            absolute(Some(&path), source.file_name()).unwrap_or_default()
                        } else {
                            path.clone()
                        };
                        self.tracer.disk.mount(&path, local);
                    }
                }
                _ => {}
            }
        }
    }
}
