//! Leader election among a database's servers. The leader increments a heartbeat counter, and a standby that
//! sees the counter stop takes over with a higher epoch. Each side uses its own clock.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use fabrun_engines::{Deadline, LeaderLease};
use fabrun_protocol::agent::LeaderEpoch;
use serde::{Deserialize, Serialize};
use sqlx::AnyConnection;

use super::{Store, migrations, to_json, within};
use fabrun_control::refusal::unavailable;

const HEARTBEAT: Duration = Duration::from_secs(1);
/// How long a heartbeat extends the leader lease, counted from before it was sent.
const LEASE: Duration = Duration::from_secs(4);
/// For how long a standby must have seen no heartbeat, with the database answering throughout.
const SILENCE: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_millis(200);
const PROBE: &str = "the active server's probe";

pub struct Candidacy {
    /// A name for people to read.
    pub name: String,
    /// Tells one log folder from another.
    pub log_folder: String,
    /// A SQLite file whose records are moved into this database, if that has none.
    pub earlier_database: Option<std::path::PathBuf>,
    /// The id in the database that its home has used before.
    pub known_server: Option<uuid::Uuid>,
    /// Whether to give a standby the first turn.
    pub defers: bool,
}

#[derive(Serialize, Deserialize)]
struct Holder {
    name: String,
    log_folder: String,
    /// Lets a standby check that it has the encryption key now, instead of at takeover.
    sealed_probe: String,
}

/// The active server that a candidate is waiting on.
pub struct CurrentLeader<'a> {
    pub name: &'a str,
    /// False if the server may have died.
    pub is_alive: bool,
}

#[derive(PartialEq)]
struct Row {
    epoch: i64,
    beat: i64,
    /// Unset if it has resigned.
    holder: Option<String>,
    last_holder: Option<String>,
}

impl Store {
    /// Waits until no other server is active, and becomes the active one. An error from `on_leader` ends the wait.
    pub async fn take_over(
        &mut self,
        own: &Candidacy,
        mut on_leader: impl FnMut(CurrentLeader<'_>) -> Result<()>,
    ) -> Result<()> {
        migrations::applied(&self.pool, migrations::ALL).await?;
        self.check_records(own).await?;
        let insert = "INSERT INTO leadership (only_row, epoch, beat) VALUES (1, 0, 0) ON CONFLICT DO NOTHING";
        sqlx::query(insert).execute(&self.pool).await?;
        let (name, log_folder) = (own.name.clone(), own.log_folder.clone());
        let holder = to_json(&Holder { name, log_folder, sealed_probe: self.keyring.seal(PROBE, &())? })?;
        let mut watched: Option<(Row, Instant)> = None;
        let mut was_read = true;
        let epoch = loop {
            let select = sqlx::query_as("SELECT epoch, beat, holder, last_holder FROM leadership");
            let answer = within(HEARTBEAT * 2, select.fetch_one(&self.pool)).await;
            let answer =
                answer.map(|(epoch, beat, holder, last_holder)| Row { epoch, beat, holder, last_holder });
            if let (true, Err(error)) = (std::mem::replace(&mut was_read, answer.is_ok()), &answer) {
                tracing::warn!("waiting for the database, which does not say who is active: {error:#}");
            }
            let Ok(row) = answer else {
                // With the database down, the leader could not send heartbeats either, so restart the wait.
                watched = None;
                tokio::time::sleep(POLL).await;
                continue;
            };
            if let Some(last) = &row.last_holder {
                self.check_same_home(own, &serde_json::from_str(last)?)?;
            }
            let is_alive = watched.as_ref().is_some_and(|(known, _)| *known != row);
            let since = watched.filter(|_| !is_alive).map_or_else(Instant::now, |(_, since)| since);
            let defers = own.defers && row.epoch > 0;
            let waited = since.elapsed().saturating_sub(if defers { POLL * 5 } else { Duration::ZERO });
            match row.holder.as_deref().filter(|_| waited < SILENCE) {
                Some(leader) => {
                    let leader: Holder = serde_json::from_str(leader)?;
                    on_leader(CurrentLeader { name: &leader.name, is_alive })?;
                }
                None if defers && waited.is_zero() => {}
                None => {
                    if let Some(epoch) = self.replace(&row, &holder).await {
                        break epoch;
                    }
                }
            }
            watched = Some((row, since));
            tokio::time::sleep(POLL).await;
        };
        // The lease starts lapsed, and is first extended by `hold_lease`.
        self.lease =
            Arc::new(LeaderLease::until(self.prepare(epoch, own).await?, Deadline::after(Duration::ZERO)));
        Ok(())
    }

    /// Refuses a database that would leave the records of the candidate's home with no server.
    async fn check_records(&self, own: &Candidacy) -> Result<()> {
        let stored = self.stored_server_id().await?;
        let fix = "check the URL; or, to start anew there, use another FABRUN_HOME";
        ensure!(
            own.known_server.is_none_or(|id| stored == Some(id)),
            "it is not the database that this home has used; {fix}"
        );
        if let (Some(path), Some(_), None) = (&own.earlier_database, stored, own.known_server) {
            let earlier = Self::open_sqlite(path, self.keyring.clone()).await?.server_id().await?;
            let fix = "use an empty one; or move that file away, if nothing in it is needed";
            ensure!(
                stored == Some(earlier),
                "it has another server's records, and cannot take those of {}; {fix}",
                path.display()
            );
        }
        Ok(())
    }

    fn check_same_home(&self, own: &Candidacy, leader: &Holder) -> Result<()> {
        let cannot =
            || format!("this server cannot take over from {}; give it the same FABRUN_HOME", leader.name);
        self.keyring.open::<()>(PROBE, &leader.sealed_probe).with_context(cannot)?;
        ensure!(
            own.log_folder == leader.log_folder,
            "{}: its log folder is another; if that is lost, write {} into server/logs/folder-id",
            cannot(),
            leader.log_folder
        );
        Ok(())
    }

    /// The new epoch, unless the row has changed since it was read.
    async fn replace(&self, Row { epoch, beat, .. }: &Row, holder: &str) -> Option<i64> {
        // At least the current time, so that agents accept a server whose database is an old backup.
        let next = fabrun_protocol::now().max(epoch + 1);
        let update = sqlx::query(
            "UPDATE leadership SET epoch = $1, holder = $2, last_holder = $2, last_write = NULL WHERE epoch = $3 AND beat = $4",
        );
        let changed = update.bind(next).bind(holder).bind(epoch).bind(beat).execute(&self.pool).await;
        changed.is_ok_and(|changed| changed.rows_affected() == 1).then_some(next)
    }

    /// Migrates the database, sending heartbeats meanwhile.
    async fn prepare(&self, epoch: i64, own: &Candidacy) -> Result<LeaderEpoch> {
        let migrate = async {
            migrations::apply(&self.pool, migrations::ALL).await?;
            if let Some(path) = &own.earlier_database {
                self.import(path).await.with_context(|| format!("cannot move {} in", path.display()))?;
            }
            Ok(LeaderEpoch { server: self.server_id().await?, epoch })
        };
        tokio::select! {
            claim = migrate => claim,
            () = self.send_heartbeats(epoch, |_| ()) => Err(superseded()),
        }
    }

    async fn send_heartbeats(&self, epoch: i64, extend: impl Fn(Deadline)) {
        let mut was_answered = true;
        loop {
            let deadline = Deadline::after(LEASE);
            let beat =
                sqlx::query("UPDATE leadership SET beat = beat + 1 WHERE epoch = $1 AND holder IS NOT NULL");
            let answer = within(LEASE, beat.bind(epoch).execute(&self.pool)).await;
            match &answer {
                Ok(changed) if changed.rows_affected() == 0 => return,
                Ok(_) => extend(deadline),
                Err(error) if was_answered => {
                    tracing::error!("the database is out of reach; jobs go on: {error}")
                }
                Err(_) => {}
            }
            if answer.is_ok() && !was_answered {
                tracing::info!("the database is back");
            }
            was_answered = answer.is_ok();
            tokio::time::sleep(if was_answered { HEARTBEAT } else { POLL }).await;
        }
    }

    /// Ends only when another server has taken over.
    pub async fn hold_lease(&self) -> anyhow::Error {
        match self.lease.claim {
            Some(claim) => self.send_heartbeats(claim.epoch, |deadline| self.lease.extend(deadline)).await,
            None => std::future::pending().await,
        }
        self.lease.extend(Deadline::after(Duration::ZERO));
        superseded()
    }

    /// Locks the row until the transaction ends, so a takeover comes wholly before it or wholly after.
    pub(super) async fn fence(&self, transaction: &mut AnyConnection, write: i64) -> Result<()> {
        let Some(claim) = self.lease.claim else { return Ok(()) };
        let update =
            "UPDATE leadership SET beat = beat + 1, last_write = $2 WHERE epoch = $1 AND holder IS NOT NULL";
        let changed = sqlx::query(update).bind(claim.epoch).bind(write).execute(transaction).await?;
        (changed.rows_affected() == 1).then_some(()).ok_or_else(superseded)
    }

    /// Whether a commit whose answer was lost took effect. It waits until the database is back: a wrong guess
    /// would make memory and the records differ, and could leave a cloud fleet with no record.
    pub(super) async fn has_committed(&self, write: i64) -> bool {
        let Some(claim) = self.lease.claim else { return false };
        loop {
            // An update waits for a commit that is still under way, which a select would not.
            let update =
                "UPDATE leadership SET beat = beat + 1 WHERE epoch = $1 RETURNING COALESCE(last_write, 0)";
            let update = sqlx::query_scalar::<_, i64>(update).bind(claim.epoch).fetch_optional(&self.pool);
            match within(LEASE, update).await {
                Ok(last) => return last == Some(write),
                Err(_) => tokio::time::sleep(POLL).await,
            }
        }
    }

    /// Call once [`Store::hold_lease`] has been dropped.
    pub(super) async fn resign(&self) {
        let Some(claim) = self.lease.claim else { return };
        self.lease.extend(Deadline::after(Duration::ZERO));
        let update = sqlx::query("UPDATE leadership SET holder = NULL WHERE epoch = $1");
        let _ = update.bind(claim.epoch).execute(&self.pool).await;
    }
}

pub fn superseded() -> anyhow::Error {
    unavailable("another server has taken over", "use that one; this one stands by if it is started again")
}
