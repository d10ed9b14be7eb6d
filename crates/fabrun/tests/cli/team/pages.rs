//! Signing in, and what a stranger's page can make a browser do. `cargo xtask e2e` has a real browser.

use xtask::team::{Answer, Client, Server};
use xtask::{Json, succeed};

use super::{LOCAL_JOBS, Team, team};

fn with_cookie(client: &Client, signed_in: &Answer) -> Client {
    client.with("cookie", signed_in.header("set-cookie").split(';').next().unwrap())
}

#[test]
fn a_link_from_ui_signs_in_once_to_a_server_that_had_no_port() {
    let user = crate::user();
    user.task("name: own\ncommands: [\"echo '<script>alert(1)</script>'\", exit 1]").prints("<script>");
    assert!(user.run(&["server", "status", "--json"]).json()["server"]["url"].is_null());
    let link = user.run(&["ui", "own"]).exits(0).stdout;
    let (url, path) = link.trim().split_at(link.find("/sign-in").unwrap());
    let browser = Client::new(url);
    browser.get("/").is(401).holds("Sign in");
    let signed_in = browser.get(path).is(303);
    browser.get(path).is(401).holds("has been used");
    let page = with_cookie(&browser, &signed_in).get(signed_in.header("location")).is(200);
    assert!(page.header("content-security-policy").starts_with("default-src 'none'"));
    assert!(!page.holds("&lt;script&gt;alert(1)").holds("Diagnosis").text.contains("<script>alert"));
    with_cookie(&browser, &signed_in).get("/runs/%3Cb%3E").is(404).holds("&lt;b&gt;");
}

#[test]
fn a_cookie_changes_nothing_from_another_site_and_ends_with_its_token() {
    let Team { server, operator } = &team(LOCAL_JOBS);
    let (ada, token) = server.add("ada", "member");
    ada.submit("train", "commands: [sleep infinity]");
    let (stranger, form) = (Client::new(&server.url), format!("token={token}&next=//example.com"));
    let same_origin = stranger.with("origin", &server.url);
    same_origin.send("POST", "/sign-in", "token=wrong").is(401).holds("That token is wrong");
    stranger.with("origin", "http://example.com").send("POST", "/sign-in", &*form).is(403);
    let signed_in = same_origin.send("POST", "/sign-in", &*form).is(303);
    let cookie = signed_in.header("set-cookie");
    assert!(cookie.contains("HttpOnly") && cookie.contains("SameSite=Lax") && !cookie.contains(&token));
    // A browser sends a cookie to every port, but only under its path.
    let home = signed_in.header("location");
    assert!(home.starts_with("/s/") && home.len() == 24, "{home}");
    assert!(
        cookie.split("; ").any(|part| part.trim_end_matches('/') == format!("Path={}", &home[..23])),
        "{cookie}"
    );
    assert_ne!(same_origin.send("POST", "/sign-in", &*form).header("location"), home);

    let browser = with_cookie(&stranger, &signed_in);
    browser.get(home).is(200).holds(&format!("href=\"{home}runs/"));
    browser.get("/api/v1/runs").is(401);
    server.client(cookie.split(['=', ';']).nth(1).unwrap()).get("/api/v1/runs").is(401);
    browser.with("host", "rebound.example.com").get("/").is(403);
    server.admin().with("host", "rebound.example.com").get("/api/v1/runs").is(403);
    // Another port of the same machine is where a job's forwarded pages are.
    for foreign in
        [browser.clone(), browser.with("origin", "http://127.0.0.1:6006"), browser.with("origin", "null")]
    {
        foreign.send("POST", "/runs/train/stop", "").is(403);
    }
    assert!(ada.describe("train")["reason"].is_null());

    let second = with_cookie(&same_origin, &same_origin.send("POST", "/sign-in", &*form));
    second.send("POST", "/sign-out", "").is(303);
    second.get("/").is(401);
    let id = ada.run(&["token", "--json"]).json()["tokens"][0]["id"].text().to_owned();
    browser.get("/").is(200);
    operator.run(&["token", "revoke", &id]).exits(0);
    browser.get("/").is(401);
}

#[test]
fn a_server_in_the_foreground_takes_a_commands_place_and_has_safe_cookies_behind_tls() {
    let operator = crate::user();
    operator.submit("going", "commands: [echo started, sleep infinity]");
    let server = Server::start(&operator, &["--public-url", "https://fabrun.example.com"]);
    let proxy = Client::new(&server.url)
        .with("host", "fabrun.example.com")
        .with("origin", "https://fabrun.example.com");
    let signed_in = proxy.send("POST", "/sign-in", format!("token={}", xtask::team::ADMIN_TOKEN)).is(303);
    let cookie = signed_in.header("set-cookie");
    assert!(cookie.starts_with("__Host-") && cookie.contains("Secure"));
    with_cookie(&proxy, &signed_in).get("/runs/going").is(200);

    let newer = operator.path("newer");
    succeed(std::process::Command::new("cp").arg(env!("CARGO_BIN_EXE_fabrun")).arg(&newer));
    assert!(operator.command_with(&newer, &["ps"]).output().unwrap().status.success());
    assert_eq!(operator.server_pid(), server.pid());
}
