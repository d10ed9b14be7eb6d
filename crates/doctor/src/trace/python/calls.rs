//! The Python calls that matter to a launch.

use tree_sitter::Node;

use super::super::ProcessGroup;
use super::super::disk::absolute;
use super::super::syntax::{children, field_pair};
use super::{Module, Value};
use crate::text::Text;

#[derive(Default)]
struct Arguments<'tree> {
    positional: Vec<Value>,
    keywords: Vec<(&'tree str, Value)>,
}

impl Arguments<'_> {
    fn keyword(&self, name: &str) -> Option<&Value> {
        self.keywords.iter().find(|(keyword, _)| *keyword == name).map(|(_, value)| value)
    }

    fn get(&self, position: usize, name: &str) -> Option<&Value> {
        self.keyword(name).or(self.positional.get(position))
    }

    fn text(&self, position: usize, name: &str) -> Option<&Text> {
        match self.get(position, name)? {
            Value::Text(text) => Some(text),
            _ => None,
        }
    }
}

fn split_words(text: &Text) -> Value {
    Value::List(text.split_whitespace().map(|word| Value::Text(text.part(word))).collect())
}

impl<'tree> Module<'_, '_, 'tree> {
    pub(super) fn call(&mut self, node: Node<'tree>) -> Option<Value> {
        let function = node.child_by_field_name("function")?;
        let (name, place) = (self.qualified(function), self.place(node));
        let arguments = self.arguments(node);
        let first = arguments.text(0, "");
        match &*name {
            "int" | "str" | "pathlib.Path" | "os.path.abspath" | "os.path.expanduser" => {
                return arguments.positional.first().cloned();
            }
            "os.path.join" => {
                let parts: Vec<_> =
                    arguments.positional.iter().map(|part| self.text(part.clone(), node)).collect();
                return Some(Value::Text(Text::join(&parts, "/", &place)));
            }
            "os.getenv" | "os.environ.get" => {
                let default = || Some(Value::Text(arguments.text(1, "default")?.clone().into_default()));
                return self.variable(first?, node).or_else(default);
            }
            "os.environ.setdefault" if self.variable(first?, node).is_none() => {
                self.set_variable(first?, Value::Text(arguments.text(1, "")?.clone().into_default()), node);
            }
            "os.putenv" => self.set_variable(first?, arguments.get(1, "")?.clone(), node),
            "os.environ.pop" | "os.unsetenv" => self.tracer.state.environment.unset(first?),
            "os.environ.update" => self.update_environment(node, &arguments),
            "os.chdir" => {
                self.tracer.state.folder =
                    first.and_then(|path| absolute(self.tracer.state.folder.as_deref(), path))
            }
            "shutil.rmtree" => self.tracer.remove(&arguments.text(0, "path")?.clone().placed(&place)),
            "shutil.copy" | "shutil.copyfile" | "shutil.move" => {
                self.tracer.trace.writes.push(arguments.text(1, "dst")?.clone())
            }
            "open" | "io.open" => self.open(arguments.text(0, "file")?, arguments.text(1, "mode")?, node),
            "os.system"
            | "os.popen"
            | "subprocess.getoutput"
            | "subprocess.run"
            | "subprocess.call"
            | "subprocess.check_call"
            | "subprocess.check_output"
            | "subprocess.Popen" => self.subprocess(arguments.get(0, "args")?, &arguments, node),
            "os.execvp" | "os.execv" => self.subprocess(arguments.get(1, "args")?, &arguments, node),
            "shlex.split" => return Some(split_words(first?)),
            "torch.cuda.set_device" => {
                self.tracer.trace.devices.push((first?.clone().placed(&place), self.tracer.context.clone()))
            }
            _ if name.ends_with("init_process_group") => self.process_group(&arguments, node),
            _ if name.contains('.')
                && ["Trainer", "Fabric", "Accelerator"].iter().any(|class| name.ends_with(class)) =>
            {
                let nodes = arguments.keyword("num_nodes").or(arguments.keyword("**"));
                let nodes = nodes.map(|count| self.text(count.clone(), node));
                self.tracer.check_trainer(&self.place(function), &name, nodes);
            }
            _ => return self.method(function, &arguments, node),
        }
        None
    }

    fn arguments(&mut self, call: Node<'tree>) -> Arguments<'tree> {
        let mut arguments = Arguments::default();
        for argument in call.child_by_field_name("arguments").map(children).unwrap_or_default() {
            match (argument.kind(), field_pair(argument, "name", "value")) {
                ("keyword_argument", Some((name, value))) => {
                    arguments.keywords.push((self.written(name), self.evaluate(value)))
                }
                ("dictionary_splat", _) => arguments.keywords.push(("**", Value::Unknown)),
                _ => arguments.positional.push(self.evaluate(argument)),
            }
        }
        arguments
    }

    /// A function of this file, or a method of a string, a list or a path.
    fn method(
        &mut self,
        function: Node<'tree>,
        arguments: &Arguments<'tree>,
        call: Node<'tree>,
    ) -> Option<Value> {
        let name = self.written(function).trim_start_matches("self.");
        if let Some(index) = self.functions.iter().rposition(|(defined, _)| *defined == name) {
            return Some(self.call_function(index, Some(&arguments.positional), &arguments.keywords));
        }
        let (object, method) = field_pair(function, "object", "attribute")?;
        match (self.evaluate(object), self.written(method)) {
            (Value::Text(text), "lower") => {
                return Some(Value::Text(Text::new(&text.to_lowercase(), &text.place)));
            }
            (Value::Text(text), "strip" | "resolve" | "expanduser") => return Some(Value::Text(text)),
            (Value::Text(text), "split") if arguments.positional.is_empty() => {
                return Some(split_words(&text));
            }
            (Value::Text(path), "write_text" | "write_bytes") => self.tracer.trace.writes.push(path),
            (Value::Text(path), "open") => self.open(&path, arguments.text(0, "mode")?, call),
            (Value::List(mut items), "append" | "extend" | "insert") => {
                match arguments.positional.first() {
                    Some(Value::List(more)) if items.len() < more.len() + 500 => items.extend(more.clone()),
                    Some(item) if self.written(method) == "append" => items.push(item.clone()),
                    _ => items.push(Value::Unknown),
                }
                items.truncate(500);
                self.names.insert(self.written(object), Value::List(items));
            }
            _ => {}
        }
        None
    }

    fn open(&mut self, path: &Text, mode: &str, call: Node<'_>) {
        if mode.contains(['w', 'a', '+']) {
            self.tracer.trace.writes.push(path.clone().placed(&self.place(call)));
            self.tracer.disk.may_have_more = true;
        }
    }

    fn update_environment(&mut self, call: Node<'tree>, arguments: &Arguments<'tree>) {
        for (name, value) in &arguments.keywords {
            self.set_variable(name, value.clone(), call);
        }
        let literal = call.child_by_field_name("arguments").and_then(|list| children(list).pop());
        if literal.and_then(|literal| self.set_variables(literal)).is_none() {
            self.tracer.state.environment.may_have_more = true;
        }
    }

    /// From a dictionary that is written out, as for `os.environ.update` or Ray's `env_vars`.
    pub(super) fn set_variables(&mut self, literal: Node<'tree>) -> Option<()> {
        for pair in children(Some(literal).filter(|literal| literal.kind() == "dictionary")?) {
            if let Some((key, value)) = field_pair(pair, "key", "value")
                && let (Value::Text(name), value) = (self.evaluate(key), self.evaluate(value))
            {
                self.set_variable(&name, value, pair);
            }
        }
        Some(())
    }

    fn subprocess(&mut self, command: &Value, arguments: &Arguments<'_>, call: Node<'_>) {
        let words = match command {
            Value::List(items) => items.iter().map(|item| self.text(item.clone(), call)).collect(),
            _ => Vec::new(),
        };
        let has = |name: &str| arguments.keyword(name).is_some();
        self.tracer.subshell(|tracer| {
            tracer.state.folder.take_if(|_| has("cwd"));
            // A copy that was changed, whose changes are not followed.
            if has("env") {
                let outer = tracer.state.environment.clone();
                for (name, value) in outer.exported().filter(|(name, _)| self.code.contains(name)) {
                    tracer.state.environment.export(name, Text::unknown(&value.place));
                }
                tracer.state.environment.may_have_more = true;
            }
            match command {
                Value::Text(code) => tracer.start_shell(code, None, Some(&[])),
                _ => tracer.run_program(&words),
            }
        });
    }

    /// An argument that is not given is read from the environment, as under `env://`.
    fn process_group(&mut self, arguments: &Arguments<'_>, call: Node<'_>) {
        let setting = |position: usize, name: &str| match arguments.get(position, name) {
            Some(value) => Some(self.text(value.clone(), call)),
            None if arguments.keyword("**").is_some() => None,
            None => self.tracer.state.environment.get(&name.to_uppercase()).cloned(),
        };
        let (world_size, rank) = (setting(3, "world_size"), setting(4, "rank"));
        let (backend, context) = (arguments.text(0, "backend").cloned(), self.tracer.context.clone());
        let meets_by_variable = arguments
            .get(1, "init_method")
            .is_none_or(|method| matches!(method, Value::Text(url) if url == "env://"));
        let master = self.tracer.state.environment.get("MASTER_ADDR").filter(|_| meets_by_variable).cloned();
        self.tracer.trace.groups.push(ProcessGroup { backend, rank, world_size, master, context });
    }
}
