use crate::rules::prelude::*;

pub static RULE: Rule = Rule {
    name: "runtime-pip-install",
    severity: Note,
    finds: "An entry point installs packages",
    why: "Every start then waits for the package index with its GPUs idle, and two nodes may get \
        different versions.",
    fix: "install them in the image",
    silent: "Every package is pinned, the install is offline or only of the project itself, or it is a task \
        with no image, whose environment is cached.",
    example: r#"
==> entrypoint.sh
 #!/bin/bash
-pip install transformers
 exec "$@"
"#,
    check,
};

fn check(job: &Job, report: &mut Report) {
    for command in job.trace.commands.iter().filter(|_| job.is_entry_point()) {
        let arguments = match (command.program(), &command.words[1..]) {
            ("pip" | "pip3", [install, rest @ ..]) if install == "install" => rest,
            ("uv", [pip, install, rest @ ..]) if pip == "pip" && install == "install" => rest,
            _ => continue,
        };
        let is_offline = ["--no-index", "--offline", "--require-hashes"].iter().any(|flag| command.has(flag));
        let with_value = "-c -f -i -t --extra-index-url --find-links --index-url --prefix --python --target";
        let mut packages = arguments.iter().enumerate().filter(|(index, word)| {
            !word.starts_with('-') && (*index == 0 || !is_among(with_value, &arguments[index - 1]))
        });
        let is_fixed = |package: &Text| {
            package.contains("==")
                || package.ends_with(".whl")
                || package.starts_with(['.', '/']) && !package.ends_with(".txt")
        };
        let is_cached = job.kind == Kind::Task && !command.context.is_in_container;
        if !is_offline && !is_cached && !packages.all(|(_, package)| is_fixed(package)) {
            report.add(&command.place(), "this installs packages each time that the job starts");
        }
    }
}
