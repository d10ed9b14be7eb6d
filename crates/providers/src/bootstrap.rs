//! Turns a `sh` on a host into an agent, over its standard streams alone. The binary is copied once
//! for each version, with no root and no download.

use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use fabrun_host::openssh::{self, ConnectError};
use fabrun_protocol::agent::{GREETING, VERSION};
use fabrun_protocol::allocation::{SAVED_PRELOAD, START_FOLDER, STARTER};
use fabrun_protocol::frame::CHUNK_BYTES;
use fabrun_protocol::node::BOOT_STATUS;
use kube::api::AttachedProcess;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::process::Command;

use crate::agent_binary::AgentBinary;
use crate::exit::Exit;

/// The limit for each step. It covers a slow login, or one piece of the binary.
const STEP_TIMEOUT: Duration = Duration::from_secs(60);
/// Far more than any login script prints.
const MAX_PREAMBLE_BYTES: u64 = 1024 * 1024;
/// Frames are larger than this, and so are read past the buffer.
const LINE_BYTES: usize = 512;
pub const BINARY_SETTING: &str =
    "set `agent_binaries` in the server's config.yml to a fabrun built for that host";

pub type Input = Box<dyn AsyncWrite + Send + Sync + Unpin>;
type Output = Box<dyn AsyncRead + Send + Sync + Unpin>;

pub struct AgentProcess {
    pub input: Input,
    pub output: BufReader<Output>,
    pub exit: Exit,
    /// The last line that was not an answer. An account that may not log in says so there.
    chatter: String,
}

/// Quotes text for the shell. All user input must go through this.
pub fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

impl AgentProcess {
    /// Starts `shell`, and gives what `uname` calls the host's system and architecture.
    pub(crate) async fn open_shell(shell: Command) -> Result<(Self, String, String), ConnectError> {
        let (stream, exit) = Exit::of_child(shell)
            .map_err(|error| ConnectError::transient(format!("cannot start a shell: {error}")))?;
        let (output, input) = stream.into_split();
        Self::greet(Box::new(input), Box::new(output), exit).await
    }

    pub(crate) async fn in_pod(mut shell: AttachedProcess) -> Result<(Self, String, String), ConnectError> {
        let ((input, output), stderr) =
            shell.stdin().zip(shell.stdout()).zip(shell.stderr()).expect("all three were asked for");
        Self::greet(Box::new(input), Box::new(output), Exit::of_pod(shell, stderr)).await
    }

    async fn greet(input: Input, output: Output, exit: Exit) -> Result<(Self, String, String), ConnectError> {
        let output = BufReader::with_capacity(LINE_BYTES, output);
        let mut process = Self { input, output, exit, chatter: String::new() };
        let script = r#"printf '\nfabrun-host %s %s\n' "$(uname -s)" "$(uname -m)""#;
        let Some(answer) = process.ask(script, "fabrun-host ").await else {
            let said = process.chatter.trim().to_owned();
            let refusal = ConnectError::lasting(format!("the account gives no shell; it says: {said}"));
            return Err(process.failure(|_| (!said.is_empty()).then_some(refusal)).await);
        };
        let (system, arch) = answer.split_once(' ').unwrap_or((&answer, ""));
        Ok((process, system.to_owned(), arch.to_owned()))
    }

    /// Why a step got no answer. Login output counts as the host's error only if the remote shell exited by
    /// itself, since a connection can be cut at any point.
    async fn failure(&mut self, on_host: impl FnOnce(&str) -> Option<ConnectError>) -> ConnectError {
        let errors = self.exit.final_errors().await;
        let from_host = if self.exit.has_exited() { on_host(&errors) } else { None };
        from_host.unwrap_or_else(|| openssh::explain(&errors))
    }

    /// Succeeds only if a rented node's boot script has finished, and otherwise says where it is.
    pub(crate) async fn check_boot(&mut self) -> Result<(), ConnectError> {
        let script = format!(r#"printf 'fabrun-boot %s\n' "$(cat {BOOT_STATUS} 2>/dev/null)""#);
        let Some(status) = self.ask(&script, "fabrun-boot ").await else {
            return Err(ConnectError::transient(openssh::explain(&self.exit.final_errors().await).message));
        };
        match status.split_once(": ") {
            _ if status == "ready" => Ok(()),
            Some(("failed", cause)) => Err(ConnectError::lasting(cause)),
            Some((_, step)) => Err(ConnectError::transient(step)),
            None => Err(ConnectError::transient("its boot script has not started")),
        }
    }

    /// Makes sure that the host has `binary` under `root`, which may be relative to its home folder.
    pub(crate) async fn install(&mut self, binary: &AgentBinary, root: &str) -> Result<(), ConnectError> {
        let folder = match root.strip_prefix("~/").unwrap_or(root) {
            absolute if absolute.starts_with('/') => quote(absolute),
            relative => format!("\"$HOME\"/{}", quote(relative)),
        };
        let version = format!(r#"root={folder}; version="$root/bin/{}"; agent="$version/fabrun""#, binary.id);
        self.copy(&format!(r#"{version}; file="$agent""#), binary, root).await
    }

    /// Puts the binary's own loader and libraries beside it, and from now on starts it through them.
    pub(crate) async fn install_starter(
        &mut self,
        libraries: &[(String, Arc<AgentBinary>)],
        root: &str,
    ) -> Result<(), ConnectError> {
        let look = format!(r#"agent="$version/{STARTER}"; [ -x "$agent" ]; echo fabrun-starter $?"#);
        if self.ask(&look, "fabrun-starter ").await.as_deref() == Some("0") {
            return Ok(());
        }
        for (name, library) in libraries {
            self.copy(&format!(r#"file="$version/lib/"{}"#, quote(name)), library, root).await?;
        }
        let loader = libraries.iter().find(|(name, _)| name.starts_with("ld-"));
        let loader = loader
            .map(|(name, _)| format!(r#""${{0%/*}}/lib/"{} --library-path "${{0%/*}}/lib" "#, quote(name)));
        let starter = format!(
            "#!/bin/sh\n{START_FOLDER}=$PWD {SAVED_PRELOAD}=$LD_PRELOAD LD_PRELOAD= exec {}\"${{0%/*}}/fabrun\" \"$@\"\n",
            loader.unwrap_or_default()
        );
        // A pod starts the script as soon as it exists, so write it under another name first.
        let part = format!(r#""$agent.{}""#, uuid::Uuid::new_v4().simple());
        let write = format!(
            r#"printf %s {} >{part} && chmod 755 {part} && mv {part} "$agent" && echo fabrun-starter 0 || exit 1"#,
            quote(&starter)
        );
        match self.ask(&write, "fabrun-starter ").await {
            Some(_) => Ok(()),
            None => Err(openssh::explain(&self.exit.final_errors().await)),
        }
    }

    /// Copies `binary` to the `$file` that the `preamble` sets, unless it is there.
    async fn copy(&mut self, preamble: &str, binary: &AgentBinary, root: &str) -> Result<(), ConnectError> {
        let (size, unique) = (binary.size, uuid::Uuid::new_v4().simple());
        // One compound command, so that the shell has read all of it before the binary follows. On a
        // failure it exits, so that the rest of the binary is never taken for commands. `ln` never
        // replaces a copy that a host with the same folder has just begun to run.
        let receive = receive(size);
        let script = format!(
            r#"{preamble}; part="$file.{unique}"; if [ -f "$file" ]; then
                touch "$version"; echo fabrun-binary present
            elif (umask 077; mkdir -p "${{file%/*}}") && echo fabrun-binary wanted && {receive} > "$part" &&
                [ $(stat -c %s "$part" 2>/dev/null || wc -c < "$part") -eq {size} ] && chmod 755 "$part" &&
                {{ ln "$part" "$file" 2>/dev/null || [ -f "$file" ] || mv "$part" "$file"; }}; then
                rm -f "$part"; echo fabrun-binary present
            else rm -f "$part"; exit 1; fi"#
        );
        let mut answer = self.ask(&script, "fabrun-binary ").await;
        if answer.as_deref() == Some("wanted") {
            answer = match self.upload(binary).await {
                Some(()) => self.expect("fabrun-binary ").await,
                None => None,
            };
        }
        if answer.is_some() {
            return Ok(());
        }
        let explain = |errors: &str| {
            let tools = ["mkdir", "dd", "head", "mv", "chmod", "sh:"];
            let line = errors.lines().rfind(|line| tools.iter().any(|tool| line.starts_with(tool)))?;
            Some(ConnectError::lasting(format!(
                "cannot copy the agent to {root} ({line}); make room there, or set `agent_dir` in the server's config.yml"
            )))
        };
        Err(self.failure(explain).await)
    }

    /// Replaces the shell with the installed binary in `role`, or with a `launcher` that starts it.
    pub(crate) async fn become_agent(
        &mut self,
        launcher: &[String],
        role: &str,
        arguments: &[String],
    ) -> Result<(), ConnectError> {
        let [launcher, arguments] = [launcher, arguments]
            .map(|words| words.iter().map(|word| quote(word)).collect::<Vec<_>>().join(" "));
        let script = format!(r#"exec {launcher} "$agent" agent {role} "$root" {arguments}"#);
        match self.ask(&script, GREETING).await {
            Some(version) if version == VERSION.to_string() => Ok(()),
            Some(version) => Err(ConnectError::lasting(format!(
                "its agent speaks protocol {version} and this server speaks {VERSION}; {BINARY_SETTING}"
            ))),
            None => Err(self.failure(|errors| Some(explain_exec(errors))).await),
        }
    }

    async fn upload(&mut self, binary: &AgentBinary) -> Option<()> {
        let mut chunk = Vec::new();
        for offset in (0..binary.size).step_by(CHUNK_BYTES) {
            chunk.resize(CHUNK_BYTES.min((binary.size - offset) as usize), 0);
            binary.file.read_exact_at(&mut chunk, offset).ok()?;
            tokio::time::timeout(STEP_TIMEOUT, self.input.write_all(&chunk)).await.ok()?.ok()?;
        }
        Some(())
    }

    async fn ask(&mut self, script: &str, prefix: &str) -> Option<String> {
        // If the other end has gone, what it said first is still worth reading.
        let _ = self.input.write_all(format!("{script}\n").as_bytes()).await;
        self.expect(prefix).await
    }

    /// The rest of the next line that starts with `prefix`. Login scripts may print others first.
    async fn expect(&mut self, prefix: &str) -> Option<String> {
        let mut output = (&mut self.output).take(MAX_PREAMBLE_BYTES);
        let find = async {
            loop {
                let mut line = Vec::new();
                output.read_until(b'\n', &mut line).await.ok()?;
                // Ignore a line that was cut off.
                let line = String::from_utf8_lossy(line.strip_suffix(b"\n")?).into_owned();
                match line.strip_prefix(prefix) {
                    Some(rest) => return Some(rest.trim().to_owned()),
                    None => self.chatter = line,
                }
            }
        };
        tokio::time::timeout(STEP_TIMEOUT, find).await.ok()?
    }
}

/// Shell that passes on `size` bytes. Busybox's `head`, like its `wc`, takes them one at a time, which
/// delays a pod's start; but not every `dd` can count bytes.
fn receive(size: u64) -> String {
    let dd = format!("dd bs=65536 count={size} iflag=count_bytes,fullblock status=none");
    format!("if {dd} </dev/null 2>/dev/null; then {dd}; else head -c {size}; fi")
}

fn explain_exec(stderr: &str) -> ConnectError {
    let line_with = |text: &str| stderr.lines().find(|line| line.contains(text));
    if let Some(error) = stderr.lines().find_map(|line| line.strip_prefix("error: ")) {
        return ConnectError::transient(error);
    }
    let why = if let Some(line) = line_with("GLIBC_") {
        let version =
            line.split(['`', '\'']).find(|part| part.starts_with("GLIBC_")).unwrap_or("a newer one");
        format!("its C library is too old (the binary needs {version})")
    } else if line_with("Exec format error").or(line_with("cannot execute binary")).is_some() {
        "the binary is for another kind of machine".into()
    } else if let Some(line) = line_with("error while loading shared libraries") {
        format!("it lacks a library ({})", line.rsplit("libraries: ").next().unwrap_or(line))
    } else if line_with("not found").or(line_with("No such file")).is_some() {
        "it lacks the binary's loader, so it has another C library, such as musl".into()
    } else if line_with("Permission denied").is_some() {
        let fix = "set `agent_dir` in the server's config.yml to a folder that allows it";
        return ConnectError::lasting(format!(
            "programs may not run from the agent's folder (mounted noexec?); {fix}"
        ));
    } else {
        return openssh::explain(stderr);
    };
    let fix = "use the release archive, whose binaries are static";
    ConnectError::lasting(format!("it cannot run this fabrun binary: {why}; {fix}, or {BINARY_SETTING}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_binary_that_cannot_start_is_explained() {
        for (stderr, expected) in [
            (
                "/a/fabrun: /lib64/libc.so.6: version `GLIBC_2.34' not found (required by /a/fabrun)",
                "needs GLIBC_2.34",
            ),
            ("sh: 9: exec: /a/fabrun: not found", "musl"),
            (
                "sh: line 9: /a/fabrun: cannot execute binary file: Exec format error",
                "another kind of machine",
            ),
            ("sh: 9: exec: /a/fabrun: Permission denied", "agent_dir"),
        ] {
            let failure = explain_exec(stderr);
            assert!(failure.message.contains(expected) && !failure.transient, "{failure}");
        }
    }
}
