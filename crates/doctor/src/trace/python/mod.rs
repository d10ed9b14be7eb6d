//! Python, as far as a launch goes: variables, ranks, subprocesses, and the files that it writes or removes.

mod calls;
mod expressions;

use std::collections::HashMap;

use tree_sitter::Node;

use super::syntax::{Language, children, field_pair, fields, first_error, written};
use super::{Certainty, Flow, Tracer, Truth};
use crate::source::Place;
use crate::text::{Text, contains_any};

/// A function is followed at its first few calls, and its result is unknown at the others.
const MAX_CALLS: usize = 4;

#[derive(Clone)]
enum Value {
    /// A string, a number, a path or a truth value, as `str` would give it.
    Text(Text),
    List(Vec<Value>),
    Unknown,
}

impl Value {
    fn weight(&self) -> usize {
        match self {
            Self::Text(text) => text.weight(),
            Self::List(items) => items.iter().map(Self::weight).sum(),
            Self::Unknown => size_of::<Self>(),
        }
    }

    fn is_same(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Text(ours), Self::Text(theirs)) => **ours == **theirs,
            (Self::List(ours), Self::List(theirs)) => {
                ours.len() == theirs.len()
                    && ours.iter().zip(theirs).all(|(ours, theirs)| ours.is_same(theirs))
            }
            _ => false,
        }
    }
}

struct Function<'tree> {
    node: Node<'tree>,
    calls: usize,
}

struct Module<'t, 'a, 'tree> {
    tracer: &'t mut Tracer<'a>,
    code: &'tree Text,
    /// By name, or by dotted path for an attribute such as `args.rank`.
    names: HashMap<&'tree str, Value>,
    /// What each imported name stands for.
    imports: HashMap<&'tree str, String>,
    functions: Vec<(&'tree str, Function<'tree>)>,
    /// What the running function may return.
    results: Vec<Value>,
}

impl Tracer<'_> {
    /// `words` are the script's path and its arguments.
    pub fn run_python(&mut self, code: &Text, words: &[Text]) {
        self.files.push(code.place.clone());
        self.trace.modules.push(code.place.clone());
        let commands = self.trace.commands.len();
        self.run_python_snippet(code);
        self.files.pop();
        // A script that only starts others leaves the training to them.
        if self.trace.commands.len() == commands || code.contains("torch") || code.contains("ray") {
            self.workload(words);
        }
    }

    pub(super) fn run_python_snippet(&mut self, code: &Text) {
        self.trace.mentions_cuda |= contains_any(code, &[".cuda", "\"cuda", "'cuda"]);
        let spawners = ["spawn", "lightning", "multiprocessing", "device_map", "jax", "vllm", "llamafactory"];
        self.trace.spawns_ranks |= contains_any(code, &spawners);
        let Some(tree) = self.parse(Language::Python, code.as_bytes(), &code.place) else { return };
        if let Some(error) = first_error(tree.root_node()).filter(|_| code.known().is_some()) {
            self.gap(&code.slice(error.byte_range()).place, "this Python syntax is not understood");
        }
        let mut module = Module {
            tracer: self,
            code,
            names: HashMap::new(),
            imports: HashMap::new(),
            functions: Vec::new(),
            results: Vec::new(),
        };
        module.statement(tree.root_node());
        module.run_callbacks();
    }
}

impl<'tree> Module<'_, '_, 'tree> {
    fn written(&self, node: Node<'_>) -> &'tree str {
        written(self.code, node)
    }

    fn place(&self, node: Node<'_>) -> Place {
        self.code.slice(node.byte_range()).place
    }

    /// A function that is never called by name may be handed to `mp.spawn`, Ray or a decorator.
    fn run_callbacks(&mut self) {
        self.tracer.state.flow = Flow::Running;
        // From the last, since callers tend to follow what they call.
        while let Some(index) = self.functions.iter().rposition(|(_, function)| function.calls == 0) {
            let (name, Function { node, .. }) = self.functions[index];
            let is_used = self.code.matches(name).nth(1).is_some()
                || node.prev_named_sibling().is_some_and(|before| before.kind() == "decorator");
            let certainty = if is_used { Certainty::Likely } else { Certainty::Doubtful };
            self.branch(Truth::Open(certainty), |module, is_taken| {
                if is_taken {
                    module.call_function(index, None, &[]);
                }
            });
        }
    }

    /// `positional` is `None` if the caller is unknown. Parameters are then unknown, whatever their defaults.
    fn call_function(
        &mut self,
        index: usize,
        positional: Option<&[Value]>,
        keywords: &[(&str, Value)],
    ) -> Value {
        let Function { node, calls } = &mut self.functions[index].1;
        *calls += 1;
        let Some(body) = node.child_by_field_name("body").filter(|_| *calls <= MAX_CALLS) else {
            return Value::Unknown;
        };
        let mut parameters = node.child_by_field_name("parameters").map(children).unwrap_or_default();
        parameters.retain(|parameter| !matches!(self.written(*parameter), "self" | "cls"));
        let certainty = self.tracer.context.certainty;
        let (outer_names, outer_results) = (self.names.clone(), std::mem::take(&mut self.results));
        for (position, parameter) in parameters.into_iter().enumerate() {
            let name = self.written(parameter).split([':', '=']).next().unwrap_or_default().trim();
            let keyword = keywords.iter().find(|(given, _)| *given == name).map(|(_, value)| value);
            let given = keyword.or(positional.and_then(|all| all.get(position)));
            let value = match (given, parameter.child_by_field_name("value")) {
                (Some(value), _) => value.clone(),
                (None, Some(default)) if positional.is_some() => self.evaluate(default),
                _ => Value::Unknown,
            };
            self.names.insert(name, value);
        }
        self.statement(body);
        (self.tracer.state.flow, self.tracer.context.certainty) = (Flow::Running, certainty);
        // Attributes and names that are declared global outlive the call.
        let inner = std::mem::replace(&mut self.names, outer_names);
        let declares = |name: &str| {
            self.written(body).lines().any(|line| line.trim().starts_with("global ") && line.contains(name))
        };
        let lasting: Vec<_> =
            inner.into_iter().filter(|(name, _)| name.contains('.') || declares(name)).collect();
        self.names.extend(lasting);
        let results = std::mem::replace(&mut self.results, outer_results);
        match results.split_first() {
            Some((first, rest)) if rest.iter().all(|other| other.is_same(first)) => first.clone(),
            _ => Value::Unknown,
        }
    }

    fn branch(&mut self, condition: Truth, mut arm: impl FnMut(&mut Self, bool)) {
        let Truth::Open(certainty) = condition else { return arm(self, condition != Truth::False) };
        let (names, state) = (self.names.clone(), self.tracer.state.clone());
        let outer = self.tracer.context.certainty;
        self.tracer.context.certainty = outer.max(certainty);
        arm(self, true);
        let taken_names = std::mem::replace(&mut self.names, names);
        let taken = std::mem::replace(&mut self.tracer.state, state);
        self.tracer.context.certainty = Certainty::Doubtful;
        arm(self, false);
        // What follows an early return depends on the condition too.
        let is_cut_short = [taken.flow, self.tracer.state.flow].contains(&Flow::Returned);
        self.tracer.context.certainty = if is_cut_short { Certainty::Doubtful } else { outer };
        if self.tracer.state.flow != Flow::Running {
            self.names = taken_names;
        } else if taken.flow == Flow::Running {
            self.names
                .retain(|name, value| taken_names.get(name).is_some_and(|theirs| theirs.is_same(value)));
        }
        self.tracer.state.merge(taken);
    }

    fn statement(&mut self, node: Node<'tree>) {
        if self.tracer.state.flow == Flow::Running && self.descend(node) {
            self.dispatch(node);
            self.tracer.depth -= 1;
        }
    }

    /// Goes one level deeper, unless a limit has been reached.
    fn descend(&mut self, node: Node<'_>) -> bool {
        let may = self.tracer.has_room(|| self.code.slice(node.byte_range()).place);
        self.tracer.depth += usize::from(may);
        may
    }

    fn dispatch(&mut self, node: Node<'tree>) {
        let field = |name: &str| node.child_by_field_name(name);
        match node.kind() {
            "import_statement" | "import_from_statement" => self.import(node),
            "function_definition" => {
                let name = field("name").map_or("", |name| self.written(name));
                if !self.functions.iter().any(|(_, known)| known.node == node) {
                    self.functions.push((name, Function { node, calls: 0 }));
                }
            }
            "assignment" | "augmented_assignment" => {
                if let Some((left, right)) = field("left").zip(field("right")) {
                    let value = match field("operator").map(|operator| operator.kind()) {
                        None => self.evaluate(right),
                        Some(operator) => self.combine(left, operator.trim_end_matches('='), right),
                    };
                    self.assign(left, value, node);
                }
            }
            "if_statement" => self.conditional(node, &fields(node, "alternative")),
            "for_statement" | "while_statement" | "except_clause" | "case_clause" | "ERROR" => {
                if let Some((left, right)) = field("left").zip(field("right")) {
                    let items = self.evaluate(right);
                    self.assign(left, expressions::any_of(items), node);
                }
                let is_loop = node.kind().ends_with("statement");
                let certainty = if is_loop { Certainty::Likely } else { Certainty::Doubtful };
                let body = if is_loop { field("body").into_iter().collect() } else { children(node) };
                self.branch(Truth::Open(certainty), |module, is_taken| {
                    if is_taken {
                        body.iter().for_each(|child| module.statement(*child));
                    }
                });
            }
            "return_statement" => {
                let value = children(node).pop().map_or(Value::Unknown, |value| self.evaluate(value));
                self.results.push(value);
                self.tracer.state.flow = Flow::Returned;
            }
            "delete_statement" => {
                children(node).into_iter().for_each(|target| self.assign(target, Value::Unknown, node))
            }
            "module"
            | "block"
            | "expression_statement"
            | "class_definition"
            | "decorated_definition"
            | "try_statement"
            | "else_clause"
            | "finally_clause"
            | "with_statement"
            | "with_clause"
            | "with_item"
            | "match_statement" => {
                children(node).into_iter().for_each(|child| self.statement(child));
            }
            _ => drop(self.evaluate(node)),
        }
    }

    /// An `if` or an `elif`, and the clauses that follow it.
    fn conditional(&mut self, node: Node<'tree>, following: &[Node<'tree>]) {
        let Some((condition, body)) = field_pair(node, "condition", "consequence") else {
            return self.statement(node);
        };
        let truth = self.truth(condition);
        self.branch(truth, |module, is_taken| match following.split_first() {
            _ if is_taken => module.statement(body),
            Some((next, rest)) if module.descend(*next) => {
                match next.kind() {
                    "elif_clause" => module.conditional(*next, rest),
                    _ => module.statement(*next),
                }
                module.tracer.depth -= 1;
            }
            _ => {}
        });
    }

    fn import(&mut self, node: Node<'tree>) {
        let package = node.child_by_field_name("module_name").map(|name| format!("{}.", self.written(name)));
        for item in fields(node, "name") {
            let part = |name: &str| self.written(item.child_by_field_name(name).unwrap_or(item));
            self.imports
                .insert(part("alias"), format!("{}{}", package.as_deref().unwrap_or_default(), part("name")));
        }
    }

    /// A dotted name with its first part spelled out, as in `torch.distributed.barrier` for `dist.barrier`.
    fn qualified(&self, node: Node<'_>) -> String {
        let name = self.written(node);
        let (first, rest) = name.split_at(name.find('.').unwrap_or(name.len()));
        self.imports.get(first).map_or(name.to_owned(), |full| format!("{full}{rest}"))
    }

    fn assign(&mut self, target: Node<'tree>, value: Value, statement: Node<'tree>) {
        match (target.kind(), value) {
            ("identifier" | "attribute", value) => drop(self.names.insert(self.written(target), value)),
            ("subscript", value) => {
                if let Some(name) = self.variable_name(target) {
                    self.set_variable(&name, value, statement);
                }
            }
            (_, value) => {
                let items = if let Value::List(items) = value { items } else { Vec::new() };
                for (index, part) in children(target).into_iter().enumerate().take(16) {
                    if matches!(part.kind(), "identifier" | "attribute") {
                        self.assign(part, items.get(index).cloned().unwrap_or(Value::Unknown), statement);
                    }
                }
            }
        }
    }

    fn set_variable(&mut self, name: &str, value: Value, statement: Node<'_>) {
        let value = self.text(value, statement).placed(&self.place(statement));
        self.tracer.state.environment.export(name, value);
    }

    fn text(&self, value: Value, node: Node<'_>) -> Text {
        match value {
            Value::Text(text) => text,
            _ => Text::unknown(&self.place(node)),
        }
    }
}
