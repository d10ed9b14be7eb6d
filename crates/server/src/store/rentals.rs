use anyhow::Result;
use sqlx::Row;
use uuid::Uuid;

use super::{Doubt, NewEvent, Store};
use crate::rental::CloudFleet;

const IDENTITY_MIGRATION: usize = 2;

fn row_name(id: impl std::fmt::Display) -> String {
    format!("rental {id}")
}

impl Store {
    pub async fn server_id(&self) -> Result<Uuid> {
        let insert = "INSERT INTO identity (only_row, server_id) VALUES (1, $1) ON CONFLICT DO NOTHING";
        sqlx::query(insert).bind(Uuid::new_v4().to_string()).execute(&self.pool).await?;
        let id: String = sqlx::query_scalar("SELECT server_id FROM identity").fetch_one(&self.pool).await?;
        Ok(id.parse()?)
    }

    /// `None` for a database that no server has used.
    pub(super) async fn stored_server_id(&self) -> Result<Option<Uuid>> {
        if super::migrations::version(&self.pool, usize::MAX).await? < IDENTITY_MIGRATION {
            return Ok(None);
        }
        let id: Option<String> =
            sqlx::query_scalar("SELECT server_id FROM identity").fetch_optional(&self.pool).await?;
        Ok(id.map(|id| id.parse()).transpose()?)
    }

    /// All of them or none, with the runs that the loss of their nodes puts in doubt. One that is over is deleted.
    pub async fn save_rentals(
        &self,
        rentals: &[CloudFleet],
        idled_out: &[Uuid],
        events: &[NewEvent],
    ) -> Result<()> {
        let doubts = idled_out.iter().map(|run| super::runs::set_doubt(*run, Some(Doubt::IdledOut)));
        let mut statements = doubts.collect::<Result<Vec<_>>>()?;
        for rental in rentals {
            let id = rental.id().to_string();
            let statement = match rental.is_over() {
                true => sqlx::query("DELETE FROM rentals WHERE id = $1").bind(&id),
                false => sqlx::query(
                    "INSERT INTO rentals (id, name, sealed_state) VALUES ($1, $2, $3)
                     ON CONFLICT (id) DO UPDATE SET sealed_state = excluded.sealed_state",
                )
                .bind(&id)
                .bind(rental.name())
                .bind(self.keyring.seal(&row_name(&id), rental)?),
            };
            statements.push(statement);
        }
        self.write_with(statements, events).await
    }

    pub async fn rentals(&self) -> Result<Vec<CloudFleet>> {
        let rows = sqlx::query("SELECT id, sealed_state FROM rentals").fetch_all(&self.pool).await?;
        let open = |row: &sqlx::any::AnyRow| {
            self.keyring
                .open(&row_name(row.try_get::<String, _>("id")?), &row.try_get::<String, _>("sealed_state")?)
        };
        rows.iter().map(open).collect()
    }
}
