use anyhow::Result;
use fabrun_engines::schedulers::{Progress, Request};
use fabrun_protocol::allocation::{AllocationId, Eviction};
use sqlx::Row;
use uuid::Uuid;

use super::Store;

#[derive(Clone)]
pub struct AllocationRecord {
    pub id: AllocationId,
    /// The run or the check that it is for.
    pub owner: Uuid,
    pub request: Request,
    pub progress: Progress,
    pub eviction: Option<Eviction>,
}

fn row_name(id: AllocationId) -> String {
    format!("allocation {id}")
}

impl Store {
    /// The request is written only the first time.
    pub async fn save_allocation(&self, record: &AllocationRecord) -> Result<()> {
        let (row, id) = (row_name(record.id), record.id.to_string());
        let progress = self.keyring.seal(&row, &(&record.progress, &record.eviction))?;
        let update = sqlx::query("UPDATE allocations SET sealed_progress = $1 WHERE id = $2");
        if self.write([update.bind(&progress).bind(&id)]).await? == 0 {
            let insert = sqlx::query(
                "INSERT INTO allocations (id, sealed_request, sealed_progress) VALUES ($1, $2, $3)",
            );
            let request = self.keyring.seal(&row, &(record.owner, &record.request))?;
            self.write([insert.bind(&id).bind(request).bind(&progress)]).await?;
        }
        Ok(())
    }

    pub async fn delete_allocation(&self, id: AllocationId) -> Result<()> {
        self.write([sqlx::query("DELETE FROM allocations WHERE id = $1").bind(id.to_string())])
            .await
            .map(drop)
    }

    pub async fn allocations(&self) -> Result<Vec<AllocationRecord>> {
        let rows = sqlx::query("SELECT id, sealed_request, sealed_progress FROM allocations")
            .fetch_all(&self.pool)
            .await?;
        let record = |row: &sqlx::any::AnyRow| {
            let id = row.try_get::<String, _>("id")?.parse()?;
            let (owner, request) =
                self.keyring.open(&row_name(id), &row.try_get::<String, _>("sealed_request")?)?;
            let (progress, eviction) =
                self.keyring.open(&row_name(id), &row.try_get::<String, _>("sealed_progress")?)?;
            Ok(AllocationRecord { id, owner, request, progress, eviction })
        };
        rows.iter().map(record).collect()
    }
}
