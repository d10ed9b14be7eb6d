use std::collections::HashMap;

use anyhow::Result;
use fabrun_protocol::check::Cordon;
use fabrun_protocol::placement::HostId;
use serde::{Deserialize, Serialize};
use sqlx::Row;

use super::{Store, from_json, to_json};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeConditions {
    pub cordon: Option<Cordon>,
    /// The findings in its inventory that the user has chosen to live with, by their messages.
    pub accepted: Vec<String>,
    /// Set for a cloud cluster's new node, which takes no runs until then.
    pub awaits_check: bool,
    /// A check that leaves the GPUs and the fabric alone cannot lift its cordon.
    pub was_faulted_with_nccl: bool,
    /// Set for a rented node that a run has left, and that is given back once it is idle.
    pub is_to_be_replaced: bool,
}

impl NodeConditions {
    pub fn lift_cordon(&mut self) {
        (self.cordon, self.was_faulted_with_nccl, self.is_to_be_replaced) = (None, false, false);
    }
}

impl Store {
    /// All of them or none.
    pub async fn save_standings(&self, standings: &[(HostId, NodeConditions)]) -> Result<()> {
        let mut statements = Vec::new();
        for (host, standing) in standings {
            let upsert = "INSERT INTO standings (host, state) VALUES ($1, $2) ON CONFLICT (host) DO UPDATE SET state = excluded.state";
            let statement = match *standing == NodeConditions::default() {
                true => sqlx::query("DELETE FROM standings WHERE host = $1").bind(host.to_string()),
                false => sqlx::query(upsert).bind(host.to_string()).bind(to_json(standing)?),
            };
            statements.push(statement);
        }
        self.write(statements).await.map(drop)
    }

    pub async fn standings(&self) -> Result<HashMap<HostId, NodeConditions>> {
        let rows = sqlx::query("SELECT host, state FROM standings").fetch_all(&self.pool).await?;
        rows.iter()
            .map(|row| Ok((row.try_get::<String, _>("host")?.parse()?, from_json(row, "state")?)))
            .collect()
    }
}
