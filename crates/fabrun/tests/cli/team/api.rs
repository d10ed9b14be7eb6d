//! The API as a script meets it.

use std::io::{Read, Write};
use std::sync::atomic::Ordering;

use serde_json::{Value, json};
use xtask::processes::kill_and_wait;
use xtask::team::{Client, Receiver};
use xtask::{Json, wait_until};

use super::{LOCAL_JOBS, Team, team};

fn fields(items: &[Value], key: &str) -> Vec<String> {
    items.iter().map(|item| item[key].as_str().map_or_else(|| item[key].to_string(), str::to_owned)).collect()
}

/// Every item of every page.
fn paged(client: &Client, path: &str, list: &str) -> Vec<Value> {
    let (mut items, mut cursor) = (Vec::new(), Some(String::new()));
    while let Some(rest) = cursor {
        let page = client.get(&format!("{path}{rest}")).is(200).json();
        assert!(page[list].items().len() <= 2);
        items.extend_from_slice(page[list].items());
        cursor = page["next"].as_str().map(|next| format!("&cursor={next}"));
    }
    items
}

#[test]
fn runs_are_submitted_paged_streamed_and_counted() {
    let Team { server, operator } = &team(LOCAL_JOBS);
    let api = server.client(&server.add("ada", "member").1);
    operator.submit("waits", "commands: [echo started, sleep infinity]");
    for name in ["one", "two", "three"] {
        let task = json!({"name": name, "nodes": 2, "commands": [r"printf '1%%\r2%%\nRank %s\nno end' $DSTACK_NODE_RANK"]});
        api.post("/api/v1/runs", json!({"task": task})).is(200);
        let stream = api.get(&format!("/api/v1/runs/{name}/stream?rank=1")).is(200);
        assert_eq!(fields(&stream.events(Some("line")), "text"), ["2%", "Rank 1", "no end"]);
        assert_eq!(stream.events(Some("run")).last().unwrap()["status"], "done");
        assert_eq!(stream.events(Some("end")).len(), 1);
    }
    let found = api.get("/api/v1/runs/one/stream?search=rANK&tail=1").events(Some("line"));
    assert!(found.len() == 1 && found[0]["text"].text().starts_with("Rank"), "{found:?}");

    assert_eq!(
        fields(&paged(&api, "/api/v1/runs?limit=2", "runs"), "name"),
        ["three", "two", "one", "waits"]
    );
    assert_eq!(fields(&paged(&api, "/api/v1/runs?limit=2&user=admin", "runs"), "name"), ["waits"]);
    assert_eq!(fields(&paged(&api, "/api/v1/runs?limit=1&active=false&name=two", "runs"), "user"), ["ada"]);
    assert_eq!(fields(api.get("/api/v1/runs").json()["runs"].items(), "name"), ["waits"]);

    operator.wait_for_status("waits", "running");
    let mut events = paged(&api, "/api/v1/events?limit=2", "events");
    events.reverse();
    let resumed = api.with("last-event-id", "3").get("/api/v1/events/stream?follow=false").events(None);
    assert!(resumed.len() > 6 && resumed == events[3..]);

    assert_eq!(api.get("/health").is(200).json()["status"], "ok");
    let metrics =
        api.get("/metrics").is(200).holds("fabrun_runs{status=\"running\"} 1").holds("fabrun_database_up 1");
    metrics.holds("fabrun_http_requests_total{route=\"/api/v1/runs/{run}/stream\",status=\"200\"} 4");
    wait_until("a measurement", || {
        api.get("/api/v1/runs/waits/usage").json()["samples"][0]["cpu_percent"].is_number()
    });
}

#[test]
fn malformed_and_oversized_requests_get_a_clear_refusal() {
    let Team { server, operator } = &team(LOCAL_JOBS);
    let api = server.admin();
    let deep = format!("{{\"task\": {{\"x\": {}", "[".repeat(100_000));
    let refuses = |method: &str, path: &str, body: &str, status: u16, text: &str| {
        assert!(api.send(method, path, body).is(status).holds(text).json()["fix"].is_string());
    };
    for (body, status, text) in [
        ("{", 400, "not JSON"),
        ("[]", 400, "not a JSON object"),
        (&deep, 400, "not JSON"),
        ("{}", 422, "missing field `task`"),
        (r#"{"task": {"resources": {"memory": "lots"}}}"#, 422, "task.resources.memory"),
        (r#"{"task": {"commands": ["date"], "name": "<b>"}}"#, 422, "cannot be a name"),
        (r#"{"task": {"max_duraton": "1h"}}"#, 422, "`max_duration`"),
        (r#"{"task": {"type": "service"}}"#, 422, "task.type"),
        (
            r#"{"task": {"commands": ["date"], "of_a_later_release": null, "env": ["BARE"]}}"#,
            422,
            "has no value",
        ),
        (r#"{"task": {"commands": ["date"], "files": ["a"]}}"#, 422, "cannot fetch"),
    ] {
        refuses("POST", "/api/v1/runs", body, status, text);
    }
    for (method, path, body, status, text) in [
        ("GET", "/api/v1/runs?limit=0", "", 400, "1 to 1000"),
        ("GET", "/api/v1/runs?limit=many", "", 400, "limit"),
        ("GET", "/api/v1/runs?cursor=x", "", 400, "not a cursor"),
        ("GET", "/api/v1/runs/a%00", "", 400, "NUL"),
        ("GET", "/api/v1/runs/%ff", "", 400, "UTF-8"),
        ("GET", "/api/v1/runs/absent", "", 404, "no run"),
        ("GET", "/api/v1/nothing", "", 404, "openapi.json"),
        ("PATCH", "/api/v1/runs", "", 405, "does not take"),
        ("PUT", "/api/v1/users/%3Cb%3E", r#"{"role": "viewer"}"#, 422, "user's name"),
    ] {
        refuses(method, path, body, status, text);
    }
    let answer = |mut stream: std::net::TcpStream| {
        let mut text = Vec::new();
        // The server closes on what it has not read.
        let _ = stream.read_to_end(&mut text);
        String::from_utf8_lossy(&text).into_owned()
    };
    for (path, bytes, limit) in
        [("/api/v1/runs", (16 << 20) + 1, "16 MiB"), ("/api/v1/uploads", (1 << 30) + 1, "1 GiB")]
    {
        let text = answer(api.with("content-length", &bytes.to_string()).open("POST", path));
        assert!(text.starts_with("HTTP/1.1 413") && text.contains(limit), "{text}");
    }
    let mut unannounced = api.with("transfer-encoding", "chunked").open("POST", "/api/v1/runs");
    write!(unannounced, "1000001\r\n{}", " ".repeat(0x100_0001)).unwrap();
    assert!(answer(unannounced).starts_with("HTTP/1.1 413"));
    let mut cut = api.with("content-length", "100").open("POST", "/api/v1/uploads");
    cut.write_all(b"part").and_then(|()| cut.shutdown(std::net::Shutdown::Write)).unwrap();
    answer(cut);
    wait_until("the part to go", || {
        std::fs::read_dir(operator.home().join("server/uploads")).unwrap().count() == 0
    });
}

#[test]
fn an_archive_cannot_write_outside_its_folder() {
    let Team { server, operator } = &team(LOCAL_JOBS);
    let outside = tempfile::tempdir().unwrap();
    let escaped = outside.path().join("escaped");
    let entry = |archive: &mut tar::Builder<Vec<u8>>, name: &str, link: Option<tar::EntryType>| {
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_entry_type(link.unwrap_or(tar::EntryType::Regular));
        header.set_link_name(outside.path()).unwrap();
        header.set_size(0);
        header.set_cksum();
        archive.append(&header, &[][..]).unwrap();
    };
    let climbing = format!("content{}{}", "/..".repeat(14), escaped.display());
    for name in [&climbing, escaped.to_str().unwrap(), "content/link/escaped"] {
        let mut archive = tar::Builder::new(Vec::new());
        entry(&mut archive, "content/link", Some(tar::EntryType::Symlink));
        entry(&mut archive, name, None);
        let archive = archive.into_inner().unwrap();
        let digest = fabrun_host::digest::of_bytes(&archive);
        let upload = server.admin().send("POST", "/api/v1/uploads", archive).is(200).json()["id"].clone();
        let inputs = json!([{"upload": upload, "digest": digest, "path": "code", "kind": "files"}]);
        let submission = json!({"task": {"name": "unpack", "commands": ["ls code"]}, "inputs": inputs});
        server.admin().post("/api/v1/runs", submission).is(200);
        let attached = operator.run(&["attach", "unpack"]);
        assert!(
            !escaped.exists() && (attached.stdout == "link\n") != name.ends_with("link/escaped"),
            "{attached:?}"
        );
    }
}

#[test]
fn a_webhook_hears_of_restarts_and_ends_through_its_own_outage_and_the_servers() {
    let (user, receiver) = (crate::user(), Receiver::start());
    user.task("name: earlier\ncommands: [date]").exits(0);
    // The dispatcher has seen that end by the time that another server runs.
    user.run(&["server", "stop"]).exits(0);
    user.write_config(&receiver.setting);
    receiver.inbox.is_down.store(true, Ordering::SeqCst);
    user.task("name: train\nmax_restarts: 1\ncommands: ['[ $FABRUN_ATTEMPT = 2 ]']").exits(0);
    wait_until("a try", || receiver.inbox.tries.load(Ordering::SeqCst) > 0);
    kill_and_wait(user.server_pid());
    receiver.inbox.is_down.store(false, Ordering::SeqCst);
    user.run(&["ps"]).exits(0);

    let deliveries = receiver.wait_for(2);
    assert_eq!(fields(&deliveries, "action"), ["run.restarting", "run.finished"]);
    assert_eq!(deliveries[1]["text"], "train has ended (done)");
    assert!(deliveries[0]["run"]["status"] == "pending" && deliveries[1]["run"]["attempts"] == 2);
    assert!(!user.read("home/server/server.log").contains("/hook"));
}
