//! Repositories and Python environments, which need Git and Python.

use xtask::user::User;

use crate::lab::Lab;

super::tests![
    a_local_repo_arrives_with_its_uncommitted_changes,
    a_folder_that_became_a_link_is_left_whole,
    a_repo_url_is_fetched_at_a_branch_or_a_commit,
    a_virtual_environment_is_cached_and_never_shared,
];

/// Makes `project`, with a commit on `main` and a later one on `next`.
fn make_repo(user: &User) {
    let script = "
        git init -q -b main project; cd project; git config user.name test; git config user.email test@localhost
        echo one >version; echo x >deleted; echo '*.pt' >.gitignore; git add .; git commit -qm first
        git checkout -qb next; echo two >version; git commit -qam second; git checkout -q main
    ";
    user.run_program("sh", &["-ec", script]).exits(0);
}

fn a_local_repo_arrives_with_its_uncommitted_changes(lab: &Lab) {
    let user = lab.user_with(lab.plain_hosts());
    make_repo(&user);
    user.write("project/version", "edited\n");
    user.write("project/new $file", "untracked\n");
    user.write("project/model.pt", "ignored\n");
    std::fs::remove_file(user.path("project/deleted")).unwrap();
    let task = "
        nodes: 2
        repos: ['project:src']
        commands: [cd $DSTACK_REPO_DIR, cat version new*, ls, git status -sb, git log --format=%s]
    ";
    user.task_with(task, &["-n", "repo"]).exits(0).says("with uncommitted changes");
    assert_eq!(
        strip_colours(&user.run(&["logs", "repo", "--job", "1"]).stdout),
        "edited\nuntracked\n'new $file'   version\n## main\n D deleted\n M version\n?? \"new $file\"\nfirst\n"
    );
    user.task("repos: [bin]\ncommands: [ls]").exits(2).says("list a plain folder under `files`");
}

fn a_folder_that_became_a_link_is_left_whole(lab: &Lab) {
    let user = lab.user();
    make_repo(&user);
    let script = r#"cd project; mkdir data; echo labels >data/file; git add .; mv data ../moved; ln -s "$HOME/moved" data"#;
    user.run_program("sh", &["-ec", script]).exits(0);
    user.task("repos: [project]\ncommands: [test -L data]").exits(0);
    assert_eq!(user.read("moved/file"), "labels\n");
}

fn strip_colours(text: &str) -> String {
    let mut pieces = text.split('\x1b');
    pieces.next().unwrap_or("").to_owned()
        + &pieces.filter_map(|piece| Some(piece.split_once('m')?.1)).collect::<String>()
}

fn a_repo_url_is_fetched_at_a_branch_or_a_commit(lab: &Lab) {
    let user = lab.user_with(lab.plain_hosts());
    make_repo(&user);
    let url = serde_json::json!(format!("file://{}", user.path("project").display()));
    let version =
        |keys: &str| user.task(&format!("repos: [{{url: {url}, {keys}}}]\ncommands: [cat version]"));
    version("").exits(0).prints("one");
    version("branch: next").exits(0).prints("two");
    version(&format!("hash: '{}'", &user.read("project/.git/refs/heads/next")[..8])).exits(0).prints("two");
    version("branch: missing").exits(2).says("missing");
    version("path: /usr").exits(125).says("/usr is not empty");

    let history =
        format!("repos: [{url}]\nsingle_branch: false\ncommands: ['git log --format=%s origin/next | cat']");
    user.task(&history).exits(0).prints("second\nfirst\n");
}

fn a_virtual_environment_is_cached_and_never_shared(lab: &Lab) {
    let host = &lab.plain_hosts()[0];
    let version = host.shell("python3 -c 'import sys; print(\"%d.%d\" % sys.version_info[:2])'");
    let user = lab.user();
    let task = format!(
        "type: task\nnodes: 2\npython: {version}commands:\n  - python -m pip --version >/dev/null\n  \
         - test \"$(python -c 'import sys; print(sys.prefix)')\" = \"$DSTACK_VENV_DIR\"\n  \
         - echo x >>\"$VIRTUAL_ENV/uses\"\n  - wc -l <\"$VIRTUAL_ENV/uses\"\n"
    );
    user.write("task.yml", task);
    for uses in 1..=2 {
        let finished = user.run(&["apply", "-y", "-f", "task.yml"]).exits(0);
        assert_eq!(finished.sorted_lines(), [format!("[0] {uses}"), format!("[1] {uses}")]);
        assert_eq!(finished.stderr.contains("creating a Python"), uses == 1);
    }
    let absent = if version.trim() == "3.9" { "3.15" } else { "3.9" };
    user.task(&format!("python: {absent}\ncommands: [date]"))
        .exits(125)
        .says(&format!("cannot create a Python {absent} environment"));
}
