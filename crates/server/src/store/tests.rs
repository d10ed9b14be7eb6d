use fabrun_engines::Deadline;
use fabrun_plan::lifecycle::UserStop;
use fabrun_protocol::api::RunView;
use fabrun_protocol::check::CheckReport;
use fabrun_protocol::inventory::Inventory;
use fabrun_protocol::job::{JobId, JobState, Phase};
use fabrun_protocol::team::Role;
use fabrun_spec::{Backend, Fleet, ServerConfig};
use serde_json::{from_value, json};
use tempfile::TempDir;
use uuid::Uuid;

use fabrun_engines::OnRecord;

use super::*;
use crate::rental::{CloudFleet, Ending};

fn keyring(folder: &TempDir) -> Keyring {
    Keyring::load(&folder.path().join("key"), &ServerConfig::default()).unwrap()
}

/// Runs every statement that the store has.
async fn keeps_what_it_is_given(store: &Store) {
    store.set_secret("token", "old", "ada", false).await.unwrap();
    store.share_secret("token", "ada", true).await.unwrap();
    store.set_secret("token", "it's $new", "bo", false).await.unwrap();
    assert_eq!(store.secret_values().await.unwrap()["token"], "it's $new");
    assert_eq!(store.secrets().await.unwrap()[0].user, "ada");
    store.delete_secret("token", "ada").await.unwrap();
    assert!(store.secrets().await.unwrap().is_empty());
    keeps_a_team(store).await;

    let host = HostRecord { id: Uuid::new_v4(), number: 3, account: "@a:22".into(), inventory: None };
    let mut fleet = FleetRecord {
        name: "lab".into(),
        user: "ada".into(),
        is_confined: true,
        origin: None,
        spec: Fleet::default(),
        created_at: 1,
        hosts: vec![host],
    };
    store.save_fleet(&fleet).await.unwrap();
    fleet.origin = Some("/fleet.yml".into());
    store.save_fleet(&fleet).await.unwrap();
    let id = fleet.hosts[0].id;
    store
        .save_inventories(&[(id, fleet.hosts[0].inventory.insert(Inventory::default().into()).clone())])
        .await
        .unwrap();
    for rounds in [1, 2] {
        store.save_check_report("lab", &CheckReport { rounds, ..CheckReport::default() }).await.unwrap();
        assert_eq!(store.check_report("lab").await.unwrap().unwrap().rounds, rounds);
    }
    assert_eq!(store.fleets().await.unwrap(), [fleet]);
    store.delete_fleet("lab").await.unwrap();
    assert_eq!(store.fleets().await.unwrap(), []);

    for awaits_check in [true, true, false] {
        store
            .save_standings(&[(id, NodeConditions { awaits_check, ..NodeConditions::default() })])
            .await
            .unwrap();
        assert_eq!(store.standings().await.unwrap().contains_key(&id), awaits_check);
    }

    let server = store.server_id().await.unwrap();
    assert_eq!(store.server_id().await.unwrap(), server);
    let mut rentals =
        [CloudFleet::new(server, "gpus".into(), None, from_value(json!({"nodes": 2})).unwrap())];
    store.save_rentals(&rentals, &[], &[]).await.unwrap();
    rentals[0].give_up(Some("no capacity".into()));
    store.save_rentals(&rentals, &[], &[]).await.unwrap();
    assert_eq!(store.rentals().await.unwrap(), rentals);
    rentals[0].end(Ending::Deleted);
    store.save_rentals(&rentals, &[], &[]).await.unwrap();
    assert_eq!(store.rentals().await.unwrap(), []);

    let mut allocation = version_4(&TempDir::new().unwrap()).await.allocations().await.unwrap().remove(0);
    for job in [None, Some("7".to_owned())] {
        allocation.progress.job = job;
        store.save_allocation(&allocation).await.unwrap();
        let [stored] = &store.allocations().await.unwrap()[..] else { panic!() };
        assert!(stored.owner == allocation.owner && stored.progress == allocation.progress);
    }
    store.delete_allocation(allocation.id).await.unwrap();
    assert!(store.allocations().await.unwrap().is_empty());

    let node = json!({"host": id, "name": "a", "hostname": "a", "address": "10.0.0.1", "gpus": [],
                      "host_has_gpus": false, "has_rdma": false, "resources": ""});
    let placement = from_value(json!({"runtime": "process", "nodes": [node, node], "notes": []})).unwrap();
    let jobs = vec![JobState::default(), JobState { phase: Phase::Running, ..JobState::default() }];
    let run = RunRecord {
        id: Uuid::new_v4(),
        name: "train".into(),
        user: "ada".into(),
        backend: Backend::Remote,
        submission: from_value(json!({"task": {"commands": ["true"]}})).unwrap(),
        submitted_at: 1,
        user_stop: Some(UserStop { abort: true, at: 2 }),
        attempt: Some(AttemptRecord { number: 1, placement, peer_key: "key".into(), placed_at: 3, jobs }),
        past: Vec::new(),
        doubt: Some(Doubt::IdledOut),
    };
    let everything =
        RunChanges { submitted: true, placed: true, doubt: true, jobs: [1].into(), events: vec![event()] };
    store.save_run(&run, &everything, None).await.unwrap();
    store.save_stops(&[(run.id, run.user_stop.unwrap())], &[event()]).await.unwrap();
    for (rank, host, record) in
        [(1, id, OnRecord::Placed), (1, Uuid::nil(), OnRecord::Denied), (2, id, OnRecord::Denied)]
    {
        assert_eq!(store.look_up(JobId { run: run.id, attempt: 1, rank }, host).await.unwrap(), record);
    }
    let same_name = RunRecord { id: Uuid::new_v4(), ..run.clone() };
    assert!(store.save_run(&same_name, &everything, None).await.is_err());
    let [stored] = &store.unfinished_runs().await.unwrap()[..] else { panic!() };
    assert!(
        stored.attempt == run.attempt && stored.user_stop == run.user_stop && stored.backend == run.backend
    );
    assert_eq!((&stored.submission.task, stored.doubt), (&run.submission.task, run.doubt));

    let failure = json!({"harm": "loss", "is_interruption": false, "signature": "", "ran_for": 5});
    let past: PastAttempt = from_value(
        json!({"view": {"number": 1}, "failure": failure, "hosts": [id], "blames": [], "not_before": 9}),
    )
    .unwrap();
    store.end_attempt(run.id, &past, event()).await.unwrap();
    let [stored] = &store.unfinished_runs().await.unwrap()[..] else { panic!() };
    assert!(stored.attempt.is_none() && stored.past == [past]);

    let summary: RunView = from_value(json!({
        "id": run.id, "name": "train", "user": "ada", "status": "done", "attempts": 1, "backend": "remote", "resources": "any",
        "priority": 0, "ports": [], "tags": {}, "per_gpu": false, "submitted_at": "2026-01-01T00:00:00Z", "jobs": [],
    }))
    .unwrap();
    store
        .save_run(&run, &RunChanges { jobs: [1].into(), ..RunChanges::default() }, Some(&summary))
        .await
        .unwrap();
    assert!(store.unfinished_runs().await.unwrap().is_empty());
    assert_eq!(store.finished_run("train").await.unwrap().as_ref(), Some(&summary));
    for (before, user, is_listed) in [
        (None, None, true),
        (Some((1, Uuid::max())), Some("ada"), true),
        (Some((1, run.id)), None, false),
        (None, Some("bo"), false),
    ] {
        let listed =
            store.finished_runs(&RunFilter { before, user, name: Some("train"), limit: 5 }).await.unwrap();
        assert_eq!(listed.first(), is_listed.then_some(&summary));
    }
    assert_eq!(store.runs_with_logs(i64::MAX).await.unwrap().len(), 1);
    store.note_logs_removed(&summary, event()).await.unwrap();
    assert!(store.runs_with_logs(i64::MAX).await.unwrap().is_empty());
}

fn user(role: Role) -> UserRecord {
    UserRecord { role, created_at: 0 }
}

fn event() -> AuditEvent {
    crate::store::audit_event(Some("ada"), "test", "it's a \0 subject", "")
}

async fn keeps_a_team(store: &Store) {
    let (first, twice) = (store.last_event().await.unwrap(), event());
    for role in [Role::Viewer, Role::Member] {
        store.save_user("ada", user(role), twice.clone()).await.unwrap();
    }
    assert!(store.users().await.unwrap().contains(&("ada".into(), user(Role::Member))));
    let view =
        from_value(json!({"id": Uuid::nil(), "user": "ada", "created_at": "2026-01-01T00:00:00Z"})).unwrap();
    let token = TokenRecord { view, is_session: false, parent: None };
    store.add_token("digest", &token, event()).await.unwrap();
    assert_eq!(store.tokens().await.unwrap(), [("digest".into(), token)]);
    store.revoke(&[Uuid::nil()], Some("ada"), event()).await.unwrap();
    assert!(store.tokens().await.unwrap().is_empty() && store.has_had_token("digest").await.unwrap());
    assert_eq!(store.users().await.unwrap(), [("admin".into(), user(Role::Admin))]);

    let events = store.events_after(first).await.unwrap();
    assert_eq!(Vec::from_iter(events.iter().map(|event| event.id - first)), [1, 2, 3]);
    assert_eq!(store.events_before(first + 3, 1).await.unwrap(), events[1..2]);
    for place in [Some(1), Some(2), None] {
        store.set_webhook_place("hook", place).await.unwrap();
        assert_eq!(store.webhook_places().await.unwrap().first().map(|(_, own)| *own), place);
    }
}

/// Runs a test on a new SQLite file, and on a new schema of the database at `FABRUN_TEST_POSTGRES`.
macro_rules! on_both {
    ($($test:ident),*) => {$(
        mod $test {
            #[tokio::test]
            async fn sqlite() {
                let folder = tempfile::TempDir::new().unwrap();
                super::$test(&format!("sqlite://{}/new.db?mode=rwc", folder.path().display()), &folder).await;
            }

            #[tokio::test]
            #[ignore = "needs a database at FABRUN_TEST_POSTGRES"]
            async fn postgres() {
                let folder = tempfile::TempDir::new().unwrap();
                super::$test(&super::new_schema(&folder).await, &folder).await;
            }
        }
    )*};
}
on_both!(every_statement, one_server_at_a_time, a_failed_migration, moving_in);

async fn new_schema(folder: &TempDir) -> String {
    let (url, name) =
        (std::env::var("FABRUN_TEST_POSTGRES").unwrap(), format!("test_{}", Uuid::new_v4().simple()));
    let pool = Store::connect(&url, keyring(folder)).await.unwrap().pool;
    sqlx::raw_sql(sqlx::AssertSqlSafe(format!("CREATE SCHEMA {name}"))).execute(&pool).await.unwrap();
    format!("{url}{}options[search_path]={name}", if url.contains('?') { '&' } else { '?' })
}

async fn candidate(
    url: &str,
    folder: &TempDir,
    on_rival: impl FnMut(Rival<'_>) -> Result<()>,
) -> Result<Arc<Store>> {
    let earlier_database = Some(folder.path().join("old.db")).filter(|path| path.exists());
    let own = Candidacy {
        name: "a test".into(),
        log_folder: "logs".into(),
        earlier_database,
        known_server: None,
        defers: false,
    };
    let mut store = Store::connect(url, keyring(folder)).await?;
    store.take_over(&own, on_rival).await?;
    // As a server would believe that has frozen, and has a clock that stood still with it.
    store.lease.extend(Deadline::after(Duration::from_secs(3600)));
    Ok(Arc::new(store))
}

async fn active(url: &str, folder: &TempDir) -> Arc<Store> {
    candidate(url, folder, |_| Ok(())).await.unwrap()
}

async fn every_statement(url: &str, folder: &TempDir) {
    keeps_what_it_is_given(&*active(url, folder).await).await;
}

async fn one_server_at_a_time(url: &str, folder: &TempDir) {
    let first = active(url, folder).await;
    let give_up = |rival: Rival<'_>| if rival.is_alive { anyhow::bail!("it is alive") } else { Ok(()) };
    let with_another_key = TempDir::new().unwrap();
    for (folder, expected) in [(folder, "it is alive"), (&with_another_key, "secrets.key")] {
        tokio::select! {
            error = first.hold_lease() => panic!("{error}"),
            second = candidate(url, folder, give_up) => assert!(format!("{:#}", second.err().unwrap()).contains(expected)),
        }
    }
    first.lease.extend(Deadline::after(Duration::from_secs(3600)));
    first.set_secret("kept", "1", "ada", false).await.unwrap();
    let last_write = *first.last_write.lock().await;
    assert!(first.has_committed(last_write).await && !first.has_committed(last_write + 1).await);

    let second = active(url, folder).await;
    assert!(second.lease.claim.unwrap().epoch > first.lease.claim.unwrap().epoch);
    assert!(
        first.set_secret("late", "1", "ada", false).await.unwrap_err().to_string().contains("taken over")
    );
    assert_eq!(Vec::from_iter(second.secret_values().await.unwrap().into_keys()), ["kept"]);
    first.hold_lease().await;
    assert!(!first.lease.is_held());

    second.close().await;
    candidate(url, folder, |_| anyhow::bail!("it has not resigned")).await.unwrap();
}

async fn a_failed_migration(url: &str, folder: &TempDir) {
    let (store, with) = (active(url, folder).await, |next| [migrations::ALL, &[next]].concat());
    assert!(migrations::apply(&store.pool, &with("CREATE TABLE later (a BIGINT); NOT SQL")).await.is_err());
    migrations::apply(&store.pool, &with("CREATE TABLE later (a BIGINT)")).await.unwrap();
    assert!(
        format!("{:#}", candidate(url, folder, |_| Ok(())).await.err().unwrap()).contains("upgrade fabrun")
    );
}

async fn moving_in(url: &str, folder: &TempDir) {
    let (key, rows) =
        (include_str!("../../fixtures/version-2.key"), include_str!("../../fixtures/version-2.sql"));
    let old = upgraded(folder, 2, key, rows).await;
    let tables = "SELECT COUNT(*) FROM sqlite_master WHERE type = 'table' AND name NOT IN ('migrations', 'leadership')";
    assert_eq!(
        sqlx::query_scalar::<_, i64>(tables).fetch_one(&old.pool).await.unwrap(),
        import::TABLES.len() as i64
    );
    old.set_secret("token", "value", "ada", false).await.unwrap();
    let contents = async |store: &Store| {
        let mut rentals = store.rentals().await.unwrap();
        rentals.sort_by_key(CloudFleet::id);
        let runs = Vec::from_iter(
            store.unfinished_runs().await.unwrap().into_iter().map(|run| (run.user, run.attempt)),
        );
        (
            store.server_id().await.unwrap(),
            rentals,
            runs,
            store.secret_values().await.unwrap(),
            store.events_after(0).await.unwrap(),
        )
    };
    let before = contents(&old).await;
    old.close().await;
    assert!(contents(&*active(url, folder).await).await == before && before.2[0].0 == "admin");
    assert!(!folder.path().join("old.db").exists() && folder.path().join("old.db.moved").exists());
}

#[tokio::test]
async fn a_file_of_any_name_is_used_with_no_takeover() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("a name?with#symbols%20.db");
    keeps_what_it_is_given(&Store::open_sqlite(&path, keyring(&folder)).await.unwrap()).await;
    assert!(path.exists());
}

/// Opens a database that an earlier version has filled with `rows`.
async fn upgraded(folder: &TempDir, version: usize, key: &str, rows: &'static str) -> Store {
    std::fs::write(folder.path().join("key"), key).unwrap();
    let path = folder.path().join("old.db");
    let old =
        Store::connect(&format!("sqlite://{}?mode=rwc", path.display()), keyring(folder)).await.unwrap();
    migrations::apply(&old.pool, &migrations::ALL[..version]).await.unwrap();
    sqlx::raw_sql(rows).execute(&old.pool).await.unwrap();
    old.close().await;
    Store::open_sqlite(&path, keyring(folder)).await.unwrap()
}

#[tokio::test]
async fn what_version_1_stored_still_opens() {
    let (key, rows) =
        (include_str!("../../fixtures/version-1.key"), include_str!("../../fixtures/version-1.sql"));
    let folder = TempDir::new().unwrap();
    let store = upgraded(&folder, 1, key, rows).await;
    assert_eq!(store.secret_values().await.unwrap()["token"], "value");
    let [fleet] = &store.fleets().await.unwrap()[..] else { panic!() };
    assert_eq!(fleet.spec.ssh_config.as_ref().unwrap().hosts[1].fields().port, Some(22));
    assert_eq!(fleet.hosts[1].inventory.as_ref().unwrap().gpus.len(), 8);
    assert_eq!(store.finished_run("failed").await.unwrap().unwrap().exit_code, Some(1));

    let mut runs = store.unfinished_runs().await.unwrap();
    runs.sort_by_key(|run| run.submitted_at);
    let [running, queued] = &runs[..] else { panic!() };
    let attempt = running.attempt.as_ref().unwrap();
    assert!(attempt.placement.nodes[1].name == "node2" && attempt.jobs[1].ports.is_some());
    assert!(queued.attempt.is_none() && queued.submission.args == ["true"]);
    assert_eq!(queued.submission.task.resources.to_string(), "gpu=H100:1");
}

#[tokio::test]
async fn what_version_2_stored_still_opens() {
    let (key, rows) =
        (include_str!("../../fixtures/version-2.key"), include_str!("../../fixtures/version-2.sql"));
    let folder = TempDir::new().unwrap();
    let store = upgraded(&folder, 2, key, rows).await;
    let mut rentals = store.rentals().await.unwrap();
    rentals.sort_by_key(|rental| rental.created_at);
    let [aws, gcp] = &rentals[..] else { panic!() };
    assert_eq!(aws.owner.server, store.server_id().await.unwrap());
    assert_eq!(
        (aws.size(), aws.hourly_price(), aws.keep(&aws.footprints[0].scope).addresses.len()),
        (2, Some(110.0), 2)
    );
    assert_eq!(gcp.purchase.as_ref().unwrap().order().unwrap().request.offer.machine.interfaces.len(), 10);
    let [run] = &store.unfinished_runs().await.unwrap()[..] else { panic!() };
    assert_eq!(run.attempt.as_ref().unwrap().placement.backend(), Some(Backend::Aws));
}

#[tokio::test]
async fn what_version_3_stored_still_opens() {
    let (key, rows) =
        (include_str!("../../fixtures/version-2.key"), include_str!("../../fixtures/version-3.sql"));
    let folder = TempDir::new().unwrap();
    let mut standings = Vec::from_iter(upgraded(&folder, 3, key, rows).await.standings().await.unwrap());
    standings.sort_by_key(|(host, _)| *host);
    let [(_, cordoned), (_, new)] = &standings[..] else { panic!() };
    assert!(
        cordoned.cordon.as_ref().unwrap().by_check
            && cordoned.accepted == ["shows 7 GPUs"]
            && new.awaits_check
    );
}

async fn version_4(folder: &TempDir) -> Store {
    let (key, rows) =
        (include_str!("../../fixtures/version-4.key"), include_str!("../../fixtures/version-4.sql"));
    upgraded(folder, 4, key, rows).await
}

#[tokio::test]
async fn what_version_4_stored_still_opens() {
    let folder = TempDir::new().unwrap();
    let store = version_4(&folder).await;
    let (mut runs, allocations) =
        (store.unfinished_runs().await.unwrap(), store.allocations().await.unwrap());
    runs.sort_by_key(|run| run.submitted_at);
    let facts = |run: &RunRecord| {
        let own = allocations.iter().find(|allocation| allocation.owner == run.id).unwrap();
        (run.backend, run.attempt.is_some(), own.progress.job.is_some())
    };
    assert_eq!(
        Vec::from_iter(runs.iter().map(facts)),
        [(Backend::Slurm, true, true), (Backend::Slurm, false, true), (Backend::Kubernetes, true, true)]
    );
}

#[tokio::test]
async fn what_version_5_stored_still_opens() {
    let (key, rows) =
        (include_str!("../../fixtures/version-4.key"), include_str!("../../fixtures/version-5.sql"));
    let folder = TempDir::new().unwrap();
    let [run] = &upgraded(&folder, 5, key, rows).await.unfinished_runs().await.unwrap()[..] else { panic!() };
    let last = run.past.last().unwrap();
    assert!(run.attempt.is_none() && run.past.len() == last.view.number as usize);
    assert_eq!((last.view.cause.as_deref(), last.failure.highest_step), (Some("user-error"), Some(1)));
}

#[tokio::test]
async fn what_version_6_stored_still_opens() {
    let (key, rows) =
        (include_str!("../../fixtures/version-4.key"), include_str!("../../fixtures/version-6.sql"));
    let folder = TempDir::new().unwrap();
    let store = upgraded(&folder, 6, key, rows).await;
    assert!(store.users().await.unwrap().contains(&("grafana".into(), user(Role::Viewer))));
    let [(_, unrevoked)] = &store.tokens().await.unwrap()[..] else { panic!() };
    assert_eq!(unrevoked.view.user, "ada");
    assert_eq!(store.secret_values().await.unwrap()["hf"], "value");
    assert!(store.secrets().await.unwrap()[0].shared);
    let [fleet] = &store.fleets().await.unwrap()[..] else { panic!() };
    assert!(fleet.user == "ada" && fleet.is_confined);
    let pair = &store.check_report("lab").await.unwrap().unwrap().pairs[0];
    assert_eq!((&pair.hosts, pair.instances), (&["gpu1".into(), "gpu2".into()], [0, 1]));
    assert_eq!(store.finished_run("hello").await.unwrap().unwrap().user, "ada");
    let events = store.events_after(0).await.unwrap();
    assert_eq!((events.len(), events[11].run.as_ref().unwrap().exit_code), (12, Some(0)));
    assert_eq!(store.webhook_places().await.unwrap().len(), 1);
}
