//! Writes a run's arguments into a command so that they stay text, whatever quotes stand around them.

use fabrun_spec::{Problem, interpolate};
use tree_sitter::Node;

use super::{children, parse, quote};

/// These run the word after `-c`.
const SHELLS: [&str; 10] = ["sh", "bash", "dash", "ash", "zsh", "ksh", "su", "runuser", "flock", "script"];
/// These join their words, and have a shell read them again.
const JOINERS: [&str; 6] = ["eval", "ssh", "pdsh", "clush", "watch", "trap"];
const PREFIXES: [&str; 5] = ["exec", "sudo", "time", "nohup", "command"];

pub fn is_shell(word: &str) -> bool {
    word.rsplit('/').next().is_some_and(|name| SHELLS.contains(&name))
}

/// As `-c` and `-lc`.
pub fn is_script_flag(word: &str) -> bool {
    word.strip_prefix('-')
        .is_some_and(|flags| flags.ends_with('c') && flags.bytes().all(|flag| flag.is_ascii_lowercase()))
}

/// Whether `text` may hand something to a shell to read.
fn runs_a_shell(text: &str) -> bool {
    text.split([' ', '\t', '\n', ';', '|', '&', '('])
        .any(|word| is_shell(word) || JOINERS.contains(&word) || word == "source")
}

/// Replaces each `${{ run.args }}` in `template`, which is one of `commands`.
pub fn fill(template: &str, args: &[String], commands: &[String]) -> Result<String, Problem> {
    let mut prefix = "FABRUNARGS".to_owned();
    while template.contains(&prefix) {
        prefix.push('X');
    }
    let mut marks = Vec::new();
    let marked = interpolate::expand(template, |reference| {
        let mark = (reference.namespace == "run").then(|| format!("{prefix}{}X", marks.len()));
        marks.extend(mark.clone());
        Ok(mark)
    })?;
    let mut texts = marks
        .iter()
        .map(|mark| if args.is_empty() { Some(String::new()) } else { write(&marked, mark, args, commands) });
    let unsafe_place = || {
        Problem::new(
            "where `${{ run.args }}` stands here, these arguments could be run as a command",
            "put `set -- ${{ run.args }}` in a command of its own before it, and write \"$@\" or \"$1\" here",
        )
    };
    interpolate::expand(template, |reference| match reference.namespace {
        "run" => texts.next().flatten().map(Some).ok_or_else(unsafe_place),
        _ => Ok(None),
    })
}

fn words(args: &[String]) -> String {
    args.iter().map(|arg| quote(arg)).collect::<Vec<_>>().join(" ")
}

/// For a place whose rules are not known: only arguments that end no quote and start no expansion.
fn if_harmless(args: &[String], others: &str) -> Option<String> {
    let text = args.join(" ");
    (!text.contains(|letter: char| {
        "'\"\\$`".contains(letter) || letter.is_control() || others.contains(letter)
    }))
    .then_some(text)
}

pub fn backslashed(text: &str, specials: &str) -> String {
    text.chars()
        .flat_map(|letter| specials.contains(letter).then_some('\\').into_iter().chain([letter]))
        .collect()
}

/// What to put in the place of `mark`; `None` if nothing is safe there.
fn write(script: &str, mark: &str, args: &[String], commands: &[String]) -> Option<String> {
    let (tree, at) = (parse(script), script.find(mark)?);
    let inner = tree.root_node().descendant_for_byte_range(at, at + mark.len())?;
    let around: Vec<_> = std::iter::successors(Some(inner), Node::parent).collect();
    let text = |node: &Node<'_>| &script[node.byte_range()];
    let is_obscure = |node: &Node<'_>| {
        node.is_error()
            || children(*node).iter().any(|child| child.has_error() && child.end_byte() <= at)
            || matches!(node.kind(), "arithmetic_expansion" | "subscript" | "ansi_c_string")
            || (node.kind() == "command_substitution" && text(node).trim_start().starts_with('`'))
            || (node.kind() != "program" && text(node).starts_with("(("))
    };
    if around.iter().any(is_obscure) || script[..at].ends_with('\\') {
        let text = words(args);
        return (text == args.join(" ")).then_some(text);
    }
    // Quotes begin anew within a substitution.
    let is_within =
        |node: &&Node<'_>| !matches!(node.kind(), "command_substitution" | "process_substitution");
    let own: Vec<_> = around.iter().take_while(is_within).copied().collect();
    let written = Place { script, mark, args, commands, own: &own, is_substituted: own.len() < around.len() }
        .write()?;
    let ends_document = |body: &Node<'_>| {
        let end = body.next_sibling().map_or("", |end| text(&end).trim());
        written.contains("\n\t") || written.split('\n').any(|line| line.trim() == end)
    };
    (!around.iter().filter(|node| node.kind() == "heredoc_body").any(ends_document)).then_some(written)
}

struct Place<'a> {
    script: &'a str,
    mark: &'a str,
    args: &'a [String],
    commands: &'a [String],
    /// The nodes around the mark, from the innermost.
    own: &'a [Node<'a>],
    is_substituted: bool,
}

impl<'a> Place<'a> {
    fn text(&self, node: Node<'_>) -> &'a str {
        &self.script[node.byte_range()]
    }

    fn within(&self, kind: &str) -> Option<Node<'a>> {
        self.own.iter().copied().find(|node| node.kind() == kind)
    }

    /// From the program's name on.
    fn words_of(&self, command: Node<'a>) -> Vec<Node<'a>> {
        let is_before =
            |node: &Node<'_>| node.kind() == "variable_assignment" || PREFIXES.contains(&self.text(*node));
        children(command).into_iter().skip_while(is_before).collect()
    }

    /// Whether it goes into a variable that a shell may be given as code, as in `eval "train $ARGS"`.
    fn is_read_again(&self) -> bool {
        let name =
            self.within("variable_assignment").and_then(|assignment| assignment.child_by_field_name("name"));
        let uses =
            name.into_iter().flat_map(|name| ["$", "${"].map(|start| format!("{start}{}", self.text(name))));
        uses.into_iter().any(|reference| {
            self.commands.iter().any(|command| command.contains(&reference) && runs_a_shell(command))
        })
    }

    fn write(&self) -> Option<String> {
        if self.within("comment").is_some() {
            return Some(String::new());
        }
        if let Some(body) = self.within("heredoc_body") {
            return self.in_document(body);
        }
        let all = self.within("command").map(|command| self.words_of(command)).unwrap_or_default();
        let position = all.iter().position(|word| self.own.contains(word));
        let earlier: Vec<_> = all[..position.unwrap_or(0)].iter().map(|word| self.text(*word)).collect();
        let (program, word) = (earlier.first().copied().unwrap_or(""), position.map(|index| all[index]));
        let is_script = earlier.last().is_some_and(|flag| is_script_flag(flag))
            && earlier.iter().any(|word| is_shell(word));
        let is_joined = JOINERS.contains(&program);
        let quotes = self.within("string").or(self.within("raw_string"));
        let content = match (word.map(|word| self.text(word)), quotes) {
            (Some(word), None) if is_joined && word == self.mark => {
                return Some(words(&Vec::from_iter(self.args.iter().map(|arg| quote(arg)))));
            }
            (Some(word), _) if is_script || is_joined => {
                write(&shlex::split(word)?.join(" "), self.mark, self.args, self.commands)?
            }
            (word, None) => {
                // The grammar takes all the words after a redirection for its targets.
                let target = self
                    .within("file_redirect")
                    .and_then(|redirect| redirect.child_by_field_name("destination"));
                let is_value = (self.within("variable_assignment").is_some()
                    && self.within("array").is_none())
                    || self.within("herestring_redirect").is_some()
                    || target.is_some_and(|target| self.own.contains(&target))
                    || (program == "env" && word.is_some_and(|word| word.contains('=')));
                if !is_value {
                    return Some(words(self.args));
                }
                if self.is_read_again() { words(self.args) } else { self.args.join(" ") }
            }
            (_, Some(quotes)) => {
                let is_passed_on = self.is_substituted
                    || self.own.iter().any(|node| matches!(node.kind(), "pipeline" | "redirected_statement"));
                let inside = &self.text(quotes)[1..];
                let is_printed = matches!(program, "echo" | "printf");
                let is_command_line = inside.contains(char::is_whitespace)
                    || self.is_read_again()
                    || (is_printed && self.commands.iter().any(|command| runs_a_shell(command)));
                match is_printed && !is_passed_on {
                    true => self.args.join(" "),
                    false => self.in_text(&inside.replace("\\\"", "\""), is_command_line)?,
                }
            }
        };
        match quotes.map(|quotes| quotes.kind()) {
            None => Some(quote(&content)),
            Some("raw_string") => Some(content.replace('\'', r"'\''")),
            _ if self.within("expansion").is_some() => if_harmless(self.args, "}"),
            _ => Some(backslashed(&content, "\\\"$`")),
        }
    }

    /// Quotes for text that another program may read as code. A command line gets shell-quoted words.
    fn in_text(&self, text: &str, is_command_line: bool) -> Option<String> {
        match shlex::split(&text[..text.find(self.mark)?]) {
            None => if_harmless(self.args, ""),
            Some(_) if is_command_line => Some(words(self.args)),
            Some(_) => Some(self.args.join(" ")),
        }
    }

    fn in_document(&self, body: Node<'a>) -> Option<String> {
        let statement = self.within("redirected_statement")?;
        let opening = &self.script[statement.start_byte()..body.start_byte()];
        let content = match opening.split_whitespace().any(|word| is_shell(word) || word == "ssh") {
            true => write(self.text(body), self.mark, self.args, self.commands),
            false => self.in_text(self.text(body), true),
        }?;
        let start = children(body.parent()?).into_iter().find(|node| node.kind() == "heredoc_start")?;
        match self.text(start).contains(['\'', '"', '\\']) {
            true => Some(content),
            false if self.within("expansion").is_some() => if_harmless(self.args, "}"),
            false => Some(backslashed(&content, "\\$`")),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn filled(template: &str, args: &[String]) -> Result<String, Problem> {
        fill(&template.replace('@', "${{ run.args }}"), args, &[template.to_owned()])
    }

    fn output(shell: &str, script: &str) -> String {
        let folder = tempfile::tempdir().unwrap();
        let output = Command::new(shell).args(["-c", script]).current_dir(&folder).output().unwrap();
        assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 0, "{script}");
        String::from_utf8(output.stdout).unwrap()
    }

    fn hostile_arguments() -> impl Strategy<Value = Vec<String>> {
        let pieces =
            ["'", "\"", "\\", " ", "\n", "$(>x)", "`>x`", ";>x;", "$HOME", "*", "#", "}", "a", "é", "${{"];
        let argument =
            prop::collection::vec(prop::sample::select(pieces.to_vec()), 0..5).prop_map(|all| all.concat());
        prop::collection::vec(argument, 1..3)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 24, ..Default::default() })]

        #[test]
        fn arguments_arrive_as_they_were_given(args in hostile_arguments(), shell in "sh|bash") {
            let apart: String = args.iter().map(|arg| format!("[{arg}]")).collect();
            for template in [
                "printf [%s] @",
                "echo x >/dev/null; printf %s \"$(printf [%s] @)\" # @",
                "sh -c 'printf [%s] @'",
                "env bash -ec \"printf [%s] @\"",
                "sh -c \"sh -c 'printf [%s] @'\"",
                "sh -c 'printf [%s] \"$1\"; shift; for a; do printf [%s] \"$a\"; done' _ @",
                "eval printf [%s] @",
                "printf [%s] 2>&1 @",
                "all=\"@\"; sh -c \"printf [%s] $all\"",
                "all=@; eval \"printf [%s] ${all}\"",
                "printf 'printf [%%s] %s' \"@\" | sh",
                "line=\"printf [%s] @\"; eval \"$line\"",
                "echo() { printf %s \"$1\"; }; echo 'printf [%s] @' | sh",
                "sh <<END\nprintf [%s] @\nEND",
                "sh <<'END'\nprintf [%s] @\nEND",
            ] {
                prop_assert_eq!(output(&shell, &filled(template, &args).unwrap()), &*apart, "{}", template);
            }
            for template in [
                "printf [%s] \"@\"",
                "printf [%s] '@'",
                "printf %s \"[@]\"",
                "all=@; printf [%s] \"$all\"",
                "export all=\"@\"; printf [%s] \"$all\"",
                "sh -c 'printf [%s] \"@\"'",
                "sh -c \"printf [%s] \\\"@\\\"\"",
            ] {
                prop_assert_eq!(output(&shell, &filled(template, &args).unwrap()), format!("[{}]", args.join(" ")), "{}", template);
            }
        }

        #[test]
        fn where_they_cannot_they_are_refused_or_run_nothing(args in hostile_arguments()) {
            for template in [
                "echo `echo @`", "echo \"`echo @`\"", "echo $(( @ ))", "(( @ ))", "echo $'@'", "echo \"${NONE:-@}\"",
                "echo ${NONE:-@}", "echo \\@", "cat <<END\n'@'\nEND", "cat <<END\n`echo @`\nEND", "cat <<< @",
                "echo \"echo '@'\" | sh", "cat <<END | sh\necho \"@\"\nEND", "case @ in *) ;; esac",
            ] {
                if let Ok(script) = filled(template, &args) {
                    output("bash", &script);
                }
            }
        }
    }

    #[test]
    fn an_argument_cannot_end_a_here_document() {
        assert!(filled("cat <<END\n@\nEND", &["a\nEND\nreboot".into()]).is_err());
        assert!(filled("python -c \"print('@')\"", &["');exit('".into()]).is_err());
        assert_eq!(
            filled("python -c \"print('@')\"", &["a b".into()]).unwrap(),
            "python -c \"print('a b')\""
        );
        assert_eq!(
            filled("echo $(( @ ))", &["1".into(), "+".into(), "2".into()]).unwrap(),
            "echo $(( 1 + 2 ))"
        );
    }
}
