//! Has a command report the lines whose failure the shell would pass over. Exit codes stay as they are.

use fabrun_protocol::job::LINE_FUNCTION;
use tree_sitter::Node;

use super::{children, parse};

/// The whole script must fit in one argument, of 128 kB.
const MAX_ADDED_BYTES: usize = 16 << 10;
const SHOWN_CHARACTERS: usize = 60;
/// Before `&&`, these commands are tests, so their failure is not reported.
const QUESTIONS: [&str; 9] = ["[", "[[", "((", "test ", "command -v", "which ", "type ", "grep ", "! "];
/// A failure report inserted before these would change their values.
const LOOKS_BACK: [&str; 3] = ["PIPESTATUS", "$_", "${_}"];

const STATEMENT_KINDS: [&str; 8] = [
    "command",
    "pipeline",
    "list",
    "redirected_statement",
    "variable_assignment",
    "subshell",
    "test_command",
    "compound_statement",
];

/// What to call each line that reports, by the index that it gives.
#[derive(Default)]
pub struct Lines {
    pub names: Vec<String>,
    added_bytes: usize,
}

struct Walk<'a> {
    script: &'a str,
    number: usize,
    lines: &'a mut Lines,
    additions: Vec<(usize, String)>,
}

impl Lines {
    /// `number` counts the task's commands from 1. No line of `script` moves.
    pub fn watch(&mut self, script: &str, number: usize) -> String {
        let tree = parse(script);
        let mut walk = Walk { script, number, lines: self, additions: Vec::new() };
        if !tree.root_node().has_error() {
            walk.block(tree.root_node());
        }
        walk.additions.sort_by_key(|(at, _)| *at);
        let mut watched = script.to_owned();
        walk.additions.iter().rev().for_each(|(at, text)| watched.insert_str(*at, text));
        watched
    }
}

impl<'a> Walk<'a> {
    fn text(&self, node: Node<'_>) -> &'a str {
        &self.script[node.byte_range()]
    }

    fn first_word(&self, node: Node<'_>) -> &'a str {
        self.text(node).split_whitespace().next().unwrap_or_default()
    }

    /// Shell that reports the exit code of `node` and leaves it in `$?`, unseen by `set -x` and `set -e`.
    fn report(&mut self, node: Node<'_>, what: &str) -> Option<String> {
        let report = format!("{{ {LINE_FUNCTION} $? {} && :; }} 2>/dev/null; ", self.lines.names.len());
        self.lines.added_bytes += report.len();
        let shown: String = self.text(node).lines().next()?.trim().chars().take(SHOWN_CHARACTERS).collect();
        let more = if shown.len() < self.text(node).trim().len() { "..." } else { "" };
        let (row, number) = (node.start_position().row + 1, self.number);
        (self.lines.added_bytes <= MAX_ADDED_BYTES).then(|| {
            self.lines.names.push(format!("{what}line {row} of command {number} (`{shown}{more}`)"));
            report
        })
    }

    /// Skips conditions and a function's last line, whose non-zero exits are results and not errors.
    fn block(&mut self, block: Node<'_>) {
        let all = children(block);
        let body = all.iter().position(|node| node.kind() == "then").unwrap_or(0);
        for (index, node) in all.iter().copied().enumerate().skip(body) {
            self.enter(node);
            if STATEMENT_KINDS.contains(&node.kind()) {
                let next = all[index + 1..].iter().find(|next| !matches!(next.kind(), "comment" | ";"));
                let outer = || std::iter::successors(Some(block), Node::parent).find_map(next_of);
                let next = next.copied().or_else(outer).filter(|next| !matches!(next.kind(), "}" | ")"));
                self.statement(node, next);
            }
        }
    }

    /// Walks the blocks within a statement.
    fn enter(&mut self, node: Node<'_>) {
        match (node.kind(), node.child_by_field_name("body")) {
            ("for_statement" | "c_style_for_statement" | "while_statement", Some(body)) => self.block(body),
            ("redirected_statement" | "function_definition", Some(body)) => self.enter(body),
            ("pipeline" | "list", _) => children(node).into_iter().for_each(|part| self.enter(part)),
            ("if_statement" | "elif_clause" | "else_clause", _) => self.block(node),
            ("case_statement" | "case_item" | "subshell", _) => self.block(node),
            ("compound_statement", _) if self.text(node).starts_with('{') => self.block(node),
            _ => {}
        }
    }

    fn statement(&mut self, node: Node<'_>, next: Option<Node<'_>>) {
        let following = next.map_or("", |next| self.text(next));
        let is_examined = following.lines().take(1).any(|line| line.contains("$?") || line.contains("${?}"));
        if is_examined || LOOKS_BACK.iter().any(|word| following.contains(word)) {
            return;
        }
        self.before_tee(node);
        let first = self.first_word(node);
        let is_question = QUESTIONS.iter().any(|start| self.text(node).starts_with(start))
            && self.text(node).contains("&&");
        let last_row = node.start_position().row + self.text(node).trim_end().matches('\n').count();
        let next = next.filter(|next| next.start_position().row > last_row);
        if let Some(next) =
            next.filter(|_| !is_question && !first.starts_with("((") && !matches!(first, "let" | "!"))
            && let Some(report) = self.report(node, "")
        {
            self.additions.push((next.start_byte(), report));
        }
    }

    /// `train | tee log` has the exit code of `tee`.
    fn before_tee(&mut self, statement: Node<'_>) -> Option<()> {
        let mut pipeline = statement;
        while pipeline.kind() != "pipeline" {
            pipeline = match pipeline.kind() {
                "list" => children(pipeline).pop()?,
                "redirected_statement" => pipeline.child_by_field_name("body")?,
                _ => return None,
            };
        }
        let [stage, _, tee] = children(pipeline)[..] else { return None };
        // The grammar has a redirection take in the whole list before it.
        let body = stage.child_by_field_name("body").filter(|_| stage.kind() == "redirected_statement");
        let mut command = body.unwrap_or(stage);
        if command.kind() == "list" {
            command = children(command).pop()?;
        }
        let is_plain = command.kind() == "command"
            && self.first_word(command) != "time"
            && !self.text(stage).contains("<<");
        (is_plain && self.first_word(tee) == "tee").then_some(())?;
        let report = self.report(command, "before `tee`, ")?;
        self.additions
            .extend([(command.start_byte(), "{ ".into()), (stage.end_byte(), format!("; {report}}}"))]);
        Some(())
    }
}

fn next_of(node: Node<'_>) -> Option<Node<'_>> {
    std::iter::successors(node.next_sibling(), Node::next_sibling).find(|next| next.kind() != "comment")
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// The exit code, the output, and the reports.
    fn run(shell: &str, script: &str) -> (Option<i32>, String, String) {
        let prelude =
            format!(r#"exec 3>&2 2>&1; {LINE_FUNCTION}() {{ [ $1 = 0 ] || echo $2 >&3; return $1; }}; "#);
        let output = Command::new(shell).args(["-c", &(prelude + script)]).output().unwrap();
        let [said, reports] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        (output.status.code(), said, reports)
    }

    fn failed(script: &str) -> Vec<String> {
        let mut lines = Lines::default();
        let reports = run("bash", &lines.watch(script, 2)).2;
        reports.lines().map(|index| lines.names[index.parse::<usize>().unwrap()].clone()).collect()
    }

    #[test]
    fn a_failure_that_nothing_looks_at_is_named() {
        assert_eq!(failed("true\nls /none # why\n\necho"), ["line 2 of command 2 (`ls /none`)"]);
        assert_eq!(failed("if true; then\n  false\nelse\n  :\nfi\n:"), ["line 2 of command 2 (`false`)"]);
        assert_eq!(failed("cd / && false 2>&1 | tee"), ["before `tee`, line 1 of command 2 (`false`)"]);
        for script in [
            "{\nfalse\n:\n} >/dev/null 2>&1",
            "main() {\nfalse\n:\n}\nmain",
            "echo | while read x; do\nfalse\n:\ndone | cat",
            "cd / && (\nfalse\n:\n)",
            ":\nfalse\nif :; then\necho $?\nfi",
        ] {
            assert_eq!(failed(script), ["line 2 of command 2 (`false`)"], "{script}");
        }
        for handled in [
            "is_set() {\nfalse\n}\nis_set || :\n:",
            "false || :\n:",
            "false\necho $?",
            "[ -e /none ] && false\n:",
            "if false\nthen :; fi\n:",
            "false",
        ] {
            assert_eq!(failed(handled), [""; 0], "{handled}");
        }
    }

    const STATEMENTS: [&str; 23] = [
        "false",
        "echo a # b",
        "set -e",
        "trap 'echo $?' EXIT",
        "(exit 3)",
        "false && true",
        "x=$(false)",
        "echo $? $x",
        "cat <<END\nfalse\nEND",
        "echo a \\\n b",
        "cd / && pwd 2>&1 | tee",
        "false | tee",
        "pwd",
        "true &",
        "! true;",
        "for i in 1 2; do\nfalse\ndone",
        "case a in\na) false\n;;\nb) :\nesac",
        "if false\nthen :\nelse\nfalse\nfi",
        "f() {\nfalse\n}\nf",
        "g() {\nfalse\nreturn\n}\ng",
        "{\nfalse\npwd\n} | tee",
        "(\nfalse\nfalse\n) 2>&1",
        "cat <<END | tee\na\nEND",
    ];

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_watched_script_does_what_it_did(all in prop::collection::vec(prop::sample::select(&STATEMENTS[..]), 1..6), shell in "sh|bash") {
            let script = all.join("\n");
            let watched = Lines::default().watch(&script, 1);
            let (plain, with_reports) = (run(&shell, &script), run(&shell, &watched));
            prop_assert_eq!((plain.0, plain.1), (with_reports.0, with_reports.1), "{}", watched);
        }
    }
}
