//! Stores one turn of the core, in one transaction.

use std::collections::BTreeMap;

use anyhow::Result;
use fabrun_control::Write;
use fabrun_protocol::job::{JobId, JobState};
use sqlx::{AssertSqlSafe, query};

use super::journal::Entry;
use super::{Statement, Store, to_json};

/// A large gang's jobs are stored this many to a statement, since each is a round trip.
const JOBS_AT_ONCE: usize = 128;

impl Store {
    /// Stores all the writes, or none on an error.
    pub async fn commit(&self, writes: &[&Write]) -> Result<()> {
        self.check_lease()?;
        let (mut statements, mut jobs, mut events, mut placed) =
            (Vec::new(), BTreeMap::new(), Vec::new(), Vec::new());
        let mut allocations = BTreeMap::new();
        for write in writes {
            match write {
                // Each holds the whole grant, which changes once for every pod.
                Write::AllocationChanged(record) => {
                    allocations.insert(record.id, *write);
                    continue;
                }
                Write::Job(job, state) => drop(jobs.insert(*job, &**state)),
                Write::Audit(event) => events.push((**event).clone()),
                Write::RunPlaced(run, attempt) => {
                    placed.push(Entry::Placed { run: *run, attempt: attempt.number })
                }
                _ => {}
            }
            statements.extend(self.statements(write)?);
        }
        for write in allocations.into_values() {
            statements.extend(self.statements(write)?);
        }
        for jobs in Vec::from_iter(jobs).chunks(JOBS_AT_ONCE) {
            statements.push(upsert_jobs(jobs)?);
        }
        self.write_with(statements, &events).await?;
        self.add_to_journal(&[], placed).await;
        Ok(())
    }

    /// The names that values are sealed under, and those of the tables, are part of the stored format.
    fn statements(&self, write: &Write) -> Result<Vec<Statement<'static>>> {
        let set_doubt = |run: &_, doubt: &Option<_>| {
            anyhow::Ok(
                query("UPDATE runs SET doubt = $1 WHERE id = $2")
                    .bind(to_json(doubt)?)
                    .bind(ToString::to_string(run)),
            )
        };
        let statement = match write {
            Write::Job(..) | Write::Audit(_) => return Ok(Vec::new()),
            Write::RunSubmitted(run) => query("INSERT INTO runs (id, name, backend, sealed_submission, submitted_at, user_name) VALUES ($1, $2, $3, $4, $5, $6)")
                .bind(run.id.to_string()).bind(run.name.clone()).bind(run.backend.to_string()).bind(self.keyring.seal(&format!("run {}", run.id), &run.submission)?).bind(run.submitted_at).bind(run.user.clone()),
            Write::RunPlaced(run, attempt) => query("INSERT INTO attempts (run_id, number, placement, sealed_peer_key, placed_at) VALUES ($1, $2, $3, $4, $5)")
                .bind(run.to_string()).bind(i64::from(attempt.number)).bind(to_json(&attempt.placement)?).bind(self.keyring.seal(&format!("run {run}"), &attempt.peer_key)?).bind(attempt.placed_at),
            Write::RunStopped(run, stop) => query("UPDATE runs SET user_stop = $1 WHERE id = $2").bind(to_json(stop)?).bind(run.to_string()),
            Write::RunDoubt(run, doubt) => set_doubt(run, doubt)?,
            Write::AttemptEnded(run, past) => {
                let update = query("UPDATE attempts SET outcome = $1 WHERE run_id = $2 AND number = $3");
                return Ok(vec![update.bind(to_json(past)?).bind(run.to_string()).bind(i64::from(past.view.number)), set_doubt(run, &None)?]);
            }
            Write::RunFinished(run) => query("UPDATE runs SET finished_at = $1, summary = $2 WHERE id = $3").bind(fabrun_protocol::now()).bind(to_json(run)?).bind(run.id.to_string()),
            Write::UnrecordedRunFinished(run) => {
                let upsert = "INSERT INTO runs (id, name, backend, sealed_submission, submitted_at, user_name, finished_at, summary) \
                    VALUES ($1, $2, $3, '', $4, $5, $6, $7) ON CONFLICT (id) DO UPDATE SET summary = excluded.summary";
                query(upsert).bind(run.id.to_string()).bind(run.name.clone()).bind(run.backend.clone()).bind(run.submitted_at.as_millisecond()).bind(run.user.clone()).bind(fabrun_protocol::now()).bind(to_json(run)?)
            }
            Write::Fleet(fleet) => {
                let upsert = "INSERT INTO fleets (name, origin, sealed_spec, created_at, user_name, is_confined) \
                    VALUES ($1, $2, $3, $4, $5, $6) ON CONFLICT (name) DO UPDATE \
                    SET origin = excluded.origin, sealed_spec = excluded.sealed_spec, is_confined = excluded.is_confined";
                let upsert = query(upsert).bind(fleet.name.clone()).bind(fleet.origin.clone()).bind(self.keyring.seal(&format!("fleet {}", fleet.name), &fleet.spec)?).bind(fleet.created_at).bind(fleet.user.clone()).bind(i64::from(fleet.is_confined));
                let mut statements = vec![upsert, query("DELETE FROM hosts WHERE fleet = $1").bind(fleet.name.clone())];
                for host in &fleet.hosts {
                    let insert = query("INSERT INTO hosts (id, fleet, number, account, inventory) VALUES ($1, $2, $3, $4, $5)");
                    statements.push(insert.bind(host.id.to_string()).bind(fleet.name.clone()).bind(i64::from(host.number)).bind(host.account.clone()).bind(host.inventory.as_ref().map(to_json).transpose()?));
                }
                return Ok(statements);
            }
            Write::FleetDeleted(name) => {
                let deletions = ["DELETE FROM check_reports WHERE fleet = $1", "DELETE FROM hosts WHERE fleet = $1", "DELETE FROM fleets WHERE name = $1"];
                return Ok(deletions.map(|sql| query(sql).bind(name.clone())).into());
            }
            Write::Inventory(host, inventory) => query("UPDATE hosts SET inventory = $1 WHERE id = $2").bind(to_json(inventory)?).bind(host.to_string()),
            Write::NodeConditions(host, conditions) if *conditions == Default::default() => query("DELETE FROM standings WHERE host = $1").bind(host.to_string()),
            Write::NodeConditions(host, conditions) => query("INSERT INTO standings (host, state) VALUES ($1, $2) ON CONFLICT (host) DO UPDATE SET state = excluded.state").bind(host.to_string()).bind(to_json(conditions)?),
            Write::CloudFleet(fleet) if fleet.is_over() => query("DELETE FROM rentals WHERE id = $1").bind(fleet.id().to_string()),
            Write::CloudFleet(fleet) => {
                let upsert = "INSERT INTO rentals (id, name, sealed_state) VALUES ($1, $2, $3) \
                    ON CONFLICT (id) DO UPDATE SET sealed_state = excluded.sealed_state";
                query(upsert).bind(fleet.id().to_string()).bind(fleet.name().to_owned()).bind(self.keyring.seal(&format!("rental {}", fleet.id()), fleet)?)
            }
            Write::CheckReport(report) => query("INSERT INTO check_reports (fleet, report) VALUES ($1, $2) ON CONFLICT (fleet) DO UPDATE SET report = excluded.report").bind(report.fleet.clone()).bind(to_json(report)?),
            Write::AllocationCreated(record) | Write::AllocationChanged(record) => {
                let row = format!("allocation {}", record.id);
                let statement = match write {
                    Write::AllocationCreated(_) => query("INSERT INTO allocations (sealed_request, sealed_progress, id) VALUES ($1, $2, $3)").bind(self.keyring.seal(&row, &(record.owner, &record.request))?),
                    _ => query("UPDATE allocations SET sealed_progress = $1 WHERE id = $2"),
                };
                statement.bind(self.keyring.seal(&row, &(&record.grant, &record.eviction))?).bind(record.id.to_string())
            }
            Write::AllocationDeleted(id) => query("DELETE FROM allocations WHERE id = $1").bind(id.to_string()),
            Write::Secret(name, None) => query("DELETE FROM secrets WHERE name = $1").bind(name.clone()),
            Write::Secret(name, Some(secret)) => {
                // A value that could not be decrypted stays as it is.
                let upsert = "INSERT INTO secrets (name, sealed_value, updated_at, user_name, is_shared) VALUES ($1, $2, $3, $4, $5) \
                    ON CONFLICT (name) DO UPDATE SET sealed_value = COALESCE(NULLIF(excluded.sealed_value, ''), secrets.sealed_value), \
                    updated_at = excluded.updated_at, user_name = excluded.user_name, is_shared = excluded.is_shared";
                let sealed = secret.value.as_ref().map_or(Ok(String::new()), |value| self.keyring.seal(&format!("secret {name}"), value))?;
                query(upsert).bind(name.clone()).bind(sealed).bind(secret.updated_at).bind(secret.user.clone()).bind(i64::from(secret.is_shared))
            }
            Write::OwnerRenamed { old, new } => {
                let updates = ["UPDATE runs SET user_name = $1 WHERE user_name = $2", "UPDATE secrets SET user_name = $1 WHERE user_name = $2", "UPDATE fleets SET user_name = $1 WHERE user_name = $2"];
                return Ok(updates.map(|sql| query(sql).bind(new.clone()).bind(old.clone())).into());
            }
        };
        Ok(vec![statement])
    }
}

fn upsert_jobs(jobs: &[(JobId, &JobState)]) -> Result<Statement<'static>> {
    let rows: Vec<_> = (0..jobs.len())
        .map(|row| format!("(${}, ${}, ${}, ${})", 4 * row + 1, 4 * row + 2, 4 * row + 3, 4 * row + 4))
        .collect();
    let upsert = format!(
        "INSERT INTO jobs (run_id, attempt, node_rank, state) VALUES {} \
        ON CONFLICT (run_id, attempt, node_rank) DO UPDATE SET state = excluded.state",
        rows.join(", ")
    );
    // Cache the prepared statement only for small gangs, which have few distinct sizes.
    let mut statement = query(AssertSqlSafe(upsert)).persistent(jobs.len() <= 8);
    for (job, state) in jobs {
        statement = statement
            .bind(job.run.to_string())
            .bind(i64::from(job.attempt))
            .bind(i64::from(job.rank))
            .bind(to_json(state)?);
    }
    Ok(statement)
}
