//! Writes a recipe as a Dockerfile that both BuildKit and the classic builder take.
//!
//! Versions are written out and are not `ARG`s, since a base's own `ENV` wins over an `ARG` of the same name.

use fabrun_fabric::stack::{self, FIRST_WITH_NGC_MODE, Version};
use fabrun_spec::{EfaMode, ImageFabric};

use crate::python::wheel_name;
use crate::recipe::{Efa, Python, Recipe};

const ENVIRONMENT: &str = "/opt/venv";
const AWS_MPI: &str = "/opt/amazon/openmpi";
/// Between the commands of one `RUN`.
const AND: &str = " \\\n && ";
const CLEAN_APT: &str = "rm -rf /var/lib/apt/lists/*";

#[derive(Default)]
struct Writer(String);

impl Writer {
    fn line(&mut self, line: impl AsRef<str>) {
        self.0.extend([line.as_ref(), "\n"]);
    }

    /// Starts a paragraph.
    fn comment(&mut self, text: &str) {
        self.line(format!("\n# {text}"));
    }

    fn run(&mut self, commands: &[impl AsRef<str>]) {
        let commands: Vec<_> =
            commands.iter().map(AsRef::as_ref).filter(|command| !command.is_empty()).collect();
        self.line(format!("RUN {}", commands.join(AND)));
    }

    fn env(&mut self, assignments: &[impl AsRef<str>]) {
        let assignments: Vec<_> = assignments.iter().map(AsRef::as_ref).collect();
        self.line(format!("ENV {}", assignments.join(" \\\n    ")));
    }
}

/// An empty entry in a search path would mean the working folder.
fn prepend(name: &str, folders: &str) -> String {
    format!("{name}={folders}${{{name}:+:${name}}}")
}

fn apt_install(packages: &[&str]) -> String {
    let lines: Vec<_> = packages.chunks(6).map(|some| some.join(" ")).collect();
    format!(
        "apt-get update{AND}apt-get install -y --no-install-recommends \\\n    {}",
        lines.join(" \\\n    ")
    )
}

/// Ends in the unpacked folder.
fn download(url: &str, sha256: &str, folder: &str) -> String {
    let commands = [
        format!("curl -fsSL --retry 3 -o {folder}.tgz {url}"),
        format!("echo '{sha256}  {folder}.tgz' | sha256sum -c -"),
        format!("mkdir -p {folder} && tar -xzf {folder}.tgz -C {folder} --strip-components=1"),
        format!("rm {folder}.tgz && cd {folder}"),
    ];
    commands.join(AND)
}

/// Whatever may be installed, so that a base without it is no error.
fn purge(patterns: &str) -> String {
    format!(
        "dpkg-query -W -f '${{Package}}\\n' {patterns} 2>/dev/null | xargs -r apt-get purge -y --allow-change-held-packages"
    )
}

fn quoted(word: &str) -> String {
    shlex::try_quote(word).map_or(String::new(), Into::into)
}

/// The user's command as one instruction, whatever it holds. Only the plainest is left as it is.
fn user_command(command: &str) -> String {
    let command = command.trim();
    let is_plain = command.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '/')
        && command.chars().all(|next| next == ' ' || (next.is_ascii_graphic() && next != '\\'))
        && !command.contains("<<");
    if is_plain {
        format!("RUN {command}")
    } else {
        format!("RUN {}", serde_json::json!(["/bin/sh", "-ec", command]))
    }
}

impl Recipe {
    pub fn dockerfile(&self) -> String {
        let mut out = Writer::default();
        out.line("# syntax=docker/dockerfile:1.7");
        out.line("# Written by `fabrun image dockerfile`, and needs nothing of fabrun's. Build it in the image file's folder:");
        out.line(format!("#   docker build --platform {} -f THIS_FILE .", self.platform()));
        self.system_stage(&mut out);
        if self.efa.is_some() || self.nccl_tests.is_some() {
            self.tools_stage(&mut out);
        }
        self.final_stage(&mut out);
        out.0
    }

    fn has_aws_mpi(&self) -> bool {
        self.efa.as_ref().is_some_and(|efa| efa.mode == EfaMode::Full)
    }

    fn release(&self, repository: &str, tag: &str, sha256: &str, folder: &str) -> String {
        let github =
            self.file.mirrors.github.as_deref().unwrap_or("https://github.com").trim_end_matches('/');
        download(&format!("{github}/{repository}/archive/refs/tags/{tag}.tar.gz"), sha256, folder)
    }

    fn start_stage(&self, out: &mut Writer, from: &str) {
        out.line(format!("FROM {from}"));
        out.line("ARG DEBIAN_FRONTEND=noninteractive");
        if let Some(index) = &self.file.mirrors.pypi {
            out.line(format!("ARG PIP_INDEX_URL={index}\nARG UV_DEFAULT_INDEX={index}"));
            if let Some(rest) = index.strip_prefix("http://") {
                out.line(format!("ARG PIP_TRUSTED_HOST={}", rest.split('/').next().unwrap_or_default()));
            }
        }
    }

    fn system_stage(&self, out: &mut Writer) {
        out.comment("The system, the fabric and NCCL, which seldom change.");
        self.start_stage(out, &format!("{} AS system", self.base));
        out.line("USER root");
        let mut packages = vec!["ca-certificates", "curl", "git"];
        if self.python != Python::OfBase {
            packages.extend(["python3", "python3-venv"]);
            // Triton compiles against Python's headers as it runs.
            packages
                .extend(self.file.base.as_deref().is_none_or(|base| base == "cuda").then_some("python3-dev"));
        }
        // NGC's images have both, in builds that their PyTorch is linked to.
        if !self.is_ngc {
            packages.extend((!self.has_aws_mpi()).then_some("openmpi-bin"));
            if matches!(self.fabric, ImageFabric::Infiniband | ImageFabric::Roce | ImageFabric::Gib) {
                packages.extend(["libibverbs1", "ibverbs-providers", "ibverbs-utils", "librdmacm1"]);
            }
        }
        out.run(&[apt_install(&packages), CLEAN_APT.into()]);
        if matches!(self.fabric, ImageFabric::Efa | ImageFabric::Gib) {
            out.comment("A plugin that came with the base could be found before the right one.");
            let find = r"find / -xdev \( -name 'libnccl-net*.so*' -o -name 'libnccl*tuner*.so*' \) -delete";
            out.run(&[
                &*purge("'libnccl-ofi*'"),
                "rm -rf /opt/amazon/aws-ofi-nccl /opt/amazon/ofi-nccl /opt/aws-ofi-nccl",
                find,
                "ldconfig",
            ]);
        }
        if let Some(efa) = &self.efa {
            self.install_efa(out, efa);
        }
        if self.fabric == ImageFabric::Gib {
            out.comment("The host mounts Google's plugin at /usr/local/gib.");
            let path = prepend("LD_LIBRARY_PATH", "/usr/local/gib/lib64:/usr/local/nvidia/lib64");
            out.env(&[
                &*path,
                "NCCL_NET_PLUGIN=libnccl-net.so",
                "NCCL_TUNER_PLUGIN=\"\"",
                "AWS_OFI_NCCL_VERSION=\"\"",
            ]);
        }
        self.install_python(out);
    }

    fn install_efa(&self, out: &mut Writer, efa: &Efa) {
        let Efa { installer, plugin, mode, .. } = *efa;
        let mut flags = vec!["-y --skip-kmod --skip-limit-conf --no-verify"];
        // Older installers skip MPI only in NGC mode, so there it is installed and left off the PATH.
        let skips_mpi = mode == EfaMode::Minimal && installer >= Version(1, 49, 0);
        flags.push(if skips_mpi { "--skip-mpi" } else { "--mpi openmpi4" });
        flags.extend(self.file.efa.debug.then_some("--debug-packages"));
        // NGC mode would install another plugin, under other names. 1.49 dropped the second flag.
        flags.extend((installer >= FIRST_WITH_NGC_MODE).then_some("--disable-ngc"));
        flags.extend((installer.minor() == FIRST_WITH_NGC_MODE.minor()).then_some("--disable-build-ngc"));
        let mirror = self.file.mirrors.efa_installer.as_deref();
        let server = mirror.unwrap_or("https://efa-installer.amazonaws.com").trim_end_matches('/');
        let folder = stack::plugin_folder(installer, if self.is_arm { "aarch64" } else { "x86_64" });
        let with_mpi = if mode == EfaMode::Full { ", with AWS's Open MPI" } else { "" };
        out.comment(&format!("libfabric, and the NCCL plugin that the installer ships{with_mpi}."));
        // NGC's shell start-up may choose the plugin by the name that its own had.
        let aliases = format!(
            "ln -sf libnccl-net.so {folder}/libnccl-net-aws-ofi.so && ln -sf libnccl-ofi-tuner.so {folder}/libnccl-tuner-aws-ofi.so"
        );
        out.run(&[
            download(&format!("{server}/aws-efa-installer-{installer}.tar.gz"), &efa.sha256, "/tmp/efa"),
            "apt-get update".into(),
            format!("./efa_installer.sh {}", flags.join(" ")),
            format!("test -e {folder}/libnccl-net.so"),
            if self.is_ngc { aliases } else { String::new() },
            format!("ldconfig && cd / && rm -rf /tmp/efa && {CLEAN_APT}"),
        ]);
        let mpi =
            |part: &str| if mode == EfaMode::Full { format!(":{AWS_MPI}/{part}") } else { String::new() };
        let has_since = |minor| plugin.is_none_or(|plugin| plugin >= Version(1, minor, 0));
        let mut variables = vec![
            prepend("PATH", &format!("/opt/amazon/efa/bin{}", mpi("bin"))),
            prepend("LD_LIBRARY_PATH", &format!("{folder}:/opt/amazon/efa/lib{}", mpi("lib"))),
            format!("NCCL_NET_PLUGIN={}", if has_since(15) { "ofi" } else { "libnccl-net.so" }),
            format!("NCCL_TUNER_PLUGIN={}", if has_since(16) { "ofi" } else { "libnccl-ofi-tuner.so" }),
            format!("EFA_INSTALLER_VERSION={installer}"),
            format!("AWS_OFI_NCCL_VERSION={}", plugin.map_or("\"\"".into(), |plugin| plugin.to_string())),
        ];
        variables.extend((mode == EfaMode::Full).then(|| format!("OPAL_PREFIX={AWS_MPI}")));
        out.env(&variables);
    }

    fn install_python(&self, out: &mut Writer) {
        let uv = self.uv;
        let Python::Environment(version) = &self.python else {
            out.comment("uv, beside the base's own Python, PyTorch and NCCL.");
            out.run(&[
                format!("python3 -m pip install --no-cache-dir --target /opt/uv uv=={uv}"),
                "ln -sf /opt/uv/bin/uv /opt/uv/bin/uvx /usr/local/bin/".into(),
            ]);
            return out.env(&[
                prepend("PATH", "/opt/uv/bin"),
                "UV_SYSTEM_PYTHON=1".into(),
                "UV_BREAK_SYSTEM_PACKAGES=1".into(),
            ]);
        };
        out.comment("uv, and a virtual environment that is always active.");
        out.run(&[
            "/usr/bin/python3 -m venv /opt/uv".into(),
            format!("/opt/uv/bin/pip install --no-cache-dir uv=={uv}"),
            "ln -sf /opt/uv/bin/uv /opt/uv/bin/uvx /usr/local/bin/".into(),
            format!("UV_PYTHON_INSTALL_DIR=/opt/python /opt/uv/bin/uv venv --no-project --python {} {ENVIRONMENT}", version.as_deref().unwrap_or("/usr/bin/python3")),
            format!("{ENVIRONMENT}/bin/python -m ensurepip --default-pip"),
        ]);
        out.env(&[
            format!("VIRTUAL_ENV={ENVIRONMENT}"),
            format!("UV_PROJECT_ENVIRONMENT={ENVIRONMENT}"),
            prepend("PATH", &format!("{ENVIRONMENT}/bin")),
        ]);
        let Some(nccl) = &self.nccl else { return };
        out.comment("The one NCCL, for PyTorch and nccl-tests alike, in place of the system's.");
        out.run(&[
            purge("libnccl2 libnccl-dev"),
            format!("uv pip install --no-cache {}=={}", wheel_name(nccl.cuda), nccl.version),
            format!(
                "rm -rf /opt/nccl && ln -s {ENVIRONMENT}/lib/python3*/site-packages/nvidia/nccl /opt/nccl"
            ),
        ]);
        out.env(&[prepend("LD_LIBRARY_PATH", "/opt/nccl/lib"), format!("NCCL_VERSION={}", nccl.version)]);
    }

    fn tools_stage(&self, out: &mut Writer) {
        out.comment("What is compiled. Only the results go into the image.");
        self.start_stage(out, "system AS tools");
        let has_own_mpi = self.has_aws_mpi() || self.is_ngc;
        let headers = (self.nccl_tests.is_some() && !has_own_mpi).then_some("libopenmpi-dev");
        out.run(&[apt_install(&["make"].into_iter().chain(headers).collect::<Vec<_>>())]);
        if let Some(Efa { gdrcopy, .. }) = &self.efa {
            // Its tags leave a last zero out.
            let tag = format!("v{}", gdrcopy.version);
            let tag = tag.strip_suffix(".0").unwrap_or(&tag);
            let source = self.release("NVIDIA/gdrcopy", tag, &gdrcopy.sha256, "/tmp/gdrcopy");
            out.run(&[&*source, "make prefix=/opt/gdrcopy lib_install"]);
        }
        let Some(tests) = &self.nccl_tests else { return };
        let mpi = if self.has_aws_mpi() {
            AWS_MPI
        } else if self.is_ngc {
            "/usr/local/mpi"
        } else {
            "/usr/lib/$(uname -m)-linux-gnu/openmpi"
        };
        let make = format!("make -j \"$(nproc)\" MPI=1 MPI_HOME={mpi}");
        let tag = format!("v{}", tests.version);
        let mut commands = vec![self.release("NVIDIA/nccl-tests", &tag, &tests.sha256, "/opt/nccl-tests")];
        if self.nccl.is_some() {
            // With an RPATH, no launch's LD_LIBRARY_PATH can give the tests another NCCL than training has.
            let rpath = "NVCC_APPEND_FLAGS='-Xlinker=--disable-new-dtags -Xlinker=-rpath=/opt/nccl/lib'";
            commands.push("ln -sf libnccl.so.2 /opt/nccl/lib/libnccl.so".into());
            commands.push(format!("{rpath} \\\n    {make} NCCL_HOME=/opt/nccl"));
        } else {
            commands.push(make);
        }
        commands.push("find build -name '*.o' -delete".into());
        out.run(&commands);
    }

    fn final_stage(&self, out: &mut Writer) {
        out.comment("The image.");
        self.start_stage(out, "system");
        if let Some(efa) = &self.efa {
            out.line("COPY --from=tools /opt/gdrcopy /opt/gdrcopy");
            out.env(&[
                prepend("LD_LIBRARY_PATH", "/opt/gdrcopy/lib"),
                format!("GDRCOPY_VERSION={}", efa.gdrcopy.version),
            ]);
        }
        if self.nccl_tests.is_some() {
            out.line("COPY --from=tools /opt/nccl-tests/build /opt/nccl-tests/build");
        }
        if !self.file.apt.is_empty() {
            let packages: Vec<_> = self.file.apt.iter().map(String::as_str).collect();
            out.run(&[apt_install(&packages), CLEAN_APT.into()]);
        }
        out.line("WORKDIR /workspace");
        match &self.file.project {
            Some(project) => self.install_project(out, project),
            None if self.file.packages.is_empty() => {}
            None => self.install_packages(out),
        }
        if !self.file.commands.is_empty() {
            out.comment("The image file's own commands.");
            self.file.commands.iter().for_each(|command| out.line(user_command(command)));
        }
        if let Some(source) = self.source() {
            out.comment("The source comes last, so that an edit rebuilds only this layer.");
            out.env(&[prepend("PYTHONPATH", "/workspace:/workspace/src")]);
            out.line(format!("COPY {}", serde_json::json!([source, "/workspace/"])));
            if self.has_local_packages && self.python != Python::OfBase {
                out.comment("The project's own packages, which point to that source.");
                out.run(&[self.sync("--frozen --no-dev --no-cache")]);
            }
        }
    }

    fn install_packages(&self, out: &mut Writer) {
        let packages: String =
            self.file.packages.iter().map(|package| format!(" \\\n    {}", quoted(package))).collect();
        match &self.nccl {
            // uv would not count the base's PyTorch, and would fetch another.
            _ if self.python == Python::OfBase => {
                out.run(&[format!("python3 -m pip install --no-cache-dir{packages}")])
            }
            None => out.run(&[format!("uv pip install --no-cache{packages}")]),
            Some(nccl) => {
                let (comment, flag) = if nccl.overrides {
                    ("PyTorch gets the image's NCCL, whichever it asks for.", "--overrides")
                } else {
                    ("No package may bring another NCCL.", "--constraints")
                };
                out.comment(comment);
                let wanted = format!("{}=={}", wheel_name(nccl.cuda), nccl.version);
                let others = (11..=13).filter(|cuda| *cuda != nccl.cuda);
                let others: Vec<_> = others.map(|cuda| format!("'{}<0'", wheel_name(cuda))).collect();
                out.run(&[
                    format!("printf '%s\\n' {wanted} {} >/tmp/nccl.txt", others.join(" ")),
                    format!("uv pip install --no-cache {flag} /tmp/nccl.txt{packages}"),
                ]);
            }
        }
    }

    fn install_project(&self, out: &mut Writer, project: &str) {
        let project = project.trim_end_matches('/');
        out.comment("The project's dependencies, as they are locked.");
        let paths = [format!("{project}/pyproject.toml"), format!("{project}/uv.lock"), "/workspace/".into()];
        out.line(format!("COPY {}", serde_json::json!(paths)));
        let locked = "--frozen --no-dev --no-cache";
        if self.python == Python::OfBase {
            let export = format!(
                "uv export {locked} --quiet --no-hashes --no-emit-local --prune torch --prune torchvision -o /tmp/locked.txt"
            );
            return out
                .run(&[&*export, "python3 -m pip install --no-cache-dir --no-deps -r /tmp/locked.txt"]);
        }
        out.run(&[self.sync(&format!("{locked} --no-install-local"))]);
    }

    fn sync(&self, flags: &str) -> String {
        let keep = |cuda| format!(" \\\n    --no-install-package {}", wheel_name(cuda));
        let kept = if self.nccl.is_some() { [12, 13].map(keep).concat() } else { String::new() };
        format!("uv sync {flags} --inexact --python {ENVIRONMENT}{kept}")
    }
}
