use std::sync::Arc;

use anyhow::Result;
use fabrun_protocol::Millis;
use fabrun_protocol::check::CheckReport;
use fabrun_protocol::inventory::Inventory;
use fabrun_protocol::placement::HostId;
use fabrun_spec::Fleet;
use sqlx::Row;

use super::{Store, from_json, to_json};

#[derive(Debug, Clone, PartialEq)]
pub struct FleetRecord {
    pub name: String,
    pub user: String,
    /// Whether a member applied it, so that nothing of the server's account is used to reach its hosts.
    pub is_confined: bool,
    pub origin: Option<String>,
    pub spec: Fleet,
    pub created_at: Millis,
    pub hosts: Vec<HostRecord>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct HostRecord {
    pub id: HostId,
    pub number: u32,
    pub account: String,
    /// Unset until it has joined.
    pub inventory: Option<Arc<Inventory>>,
}

fn row_name(name: &str) -> String {
    format!("fleet {name}")
}

impl Store {
    pub async fn save_fleet(&self, fleet: &FleetRecord) -> Result<()> {
        let upsert = "INSERT INTO fleets (name, origin, sealed_spec, created_at, user_name, is_confined) \
                      VALUES ($1, $2, $3, $4, $5, $6) ON CONFLICT (name) DO UPDATE \
                      SET origin = excluded.origin, sealed_spec = excluded.sealed_spec, is_confined = excluded.is_confined";
        let spec = self.keyring.seal(&row_name(&fleet.name), &fleet.spec)?;
        let upsert =
            sqlx::query(upsert).bind(&fleet.name).bind(&fleet.origin).bind(spec).bind(fleet.created_at);
        let mut statements = vec![
            upsert.bind(&fleet.user).bind(i64::from(fleet.is_confined)),
            sqlx::query("DELETE FROM hosts WHERE fleet = $1").bind(&fleet.name),
        ];
        for host in &fleet.hosts {
            let insert =
                "INSERT INTO hosts (id, fleet, number, account, inventory) VALUES ($1, $2, $3, $4, $5)";
            let insert =
                sqlx::query(insert).bind(host.id.to_string()).bind(&fleet.name).bind(i64::from(host.number));
            statements
                .push(insert.bind(&host.account).bind(host.inventory.as_ref().map(to_json).transpose()?));
        }
        self.write(statements).await.map(drop)
    }

    pub async fn save_inventories(&self, inventories: &[(HostId, Arc<Inventory>)]) -> Result<()> {
        let update = |(host, inventory): &(HostId, _)| {
            let update = sqlx::query("UPDATE hosts SET inventory = $1 WHERE id = $2");
            Ok(update.bind(to_json(inventory)?).bind(host.to_string()))
        };
        self.write(inventories.iter().map(update).collect::<Result<Vec<_>>>()?).await.map(drop)
    }

    pub async fn delete_fleet(&self, name: &str) -> Result<()> {
        let deletions = [
            "DELETE FROM check_reports WHERE fleet = $1",
            "DELETE FROM hosts WHERE fleet = $1",
            "DELETE FROM fleets WHERE name = $1",
        ];
        self.write(deletions.map(|sql| sqlx::query(sql).bind(name))).await.map(drop)
    }

    pub async fn save_check_report(&self, fleet: &str, report: &CheckReport) -> Result<()> {
        let upsert = "INSERT INTO check_reports (fleet, report) VALUES ($1, $2) \
                      ON CONFLICT (fleet) DO UPDATE SET report = excluded.report";
        self.write([sqlx::query(upsert).bind(fleet).bind(to_json(report)?)]).await.map(drop)
    }

    /// It may be of an earlier fleet with this name.
    pub async fn check_report(&self, fleet: &str) -> Result<Option<CheckReport>> {
        let select = sqlx::query("SELECT report FROM check_reports WHERE fleet = $1").bind(fleet);
        let row = select.fetch_optional(&self.pool).await?;
        row.map(|row| from_json(&row, "report").map(with_numbered_pairs)).transpose()
    }

    pub async fn fleets(&self) -> Result<Vec<FleetRecord>> {
        let mut fleets = Vec::new();
        for row in
            sqlx::query("SELECT name, origin, sealed_spec, created_at, user_name, is_confined FROM fleets")
                .fetch_all(&self.pool)
                .await?
        {
            let name: String = row.try_get("name")?;
            let hosts = sqlx::query(
                "SELECT id, number, account, inventory FROM hosts WHERE fleet = $1 ORDER BY number",
            );
            let hosts = hosts.bind(&name).fetch_all(&self.pool).await?.into_iter().map(|host| {
                Ok(HostRecord {
                    id: host.try_get::<String, _>("id")?.parse()?,
                    number: host.try_get::<i64, _>("number")?.try_into()?,
                    account: host.try_get("account")?,
                    inventory: from_json(&host, "inventory")?,
                })
            });
            fleets.push(FleetRecord {
                user: row.try_get("user_name")?,
                is_confined: row.try_get::<i64, _>("is_confined")? != 0,
                origin: row.try_get("origin")?,
                spec: self.keyring.open(&row_name(&name), &row.try_get::<String, _>("sealed_spec")?)?,
                created_at: row.try_get("created_at")?,
                hosts: hosts.collect::<Result<_>>()?,
                name,
            });
        }
        Ok(fleets)
    }
}

/// A stored pair may give only its hosts' names.
fn with_numbered_pairs(mut report: CheckReport) -> CheckReport {
    let number = |name: &String| Some(report.nodes.iter().find(|node| node.hostname == *name)?.instance);
    for pair in report.pairs.iter_mut().filter(|pair| pair.instances[0] == pair.instances[1]) {
        if let [Some(one), Some(other)] = pair.hosts.each_ref().map(number) {
            pair.instances = [one, other];
        }
    }
    report
}
