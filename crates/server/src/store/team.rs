//! Users and their tokens. Each change is written together with the event that tells of it.

use anyhow::Result;
use fabrun_protocol::team::{Role, TokenView};
use serde::{Deserialize, Serialize};
use sqlx::Row;
use uuid::Uuid;

use super::{AuditEvent, Store, from_json, to_json};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TokenRecord {
    pub view: TokenView,
    /// A browser's, which opens only the pages.
    pub is_session: bool,
    /// The token that a session was opened with, and ends with.
    pub parent: Option<Uuid>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct UserRecord {
    pub role: Role,
    /// Distinguishes this user from a deleted user of the same name. 0 if it was not recorded.
    pub created_at: fabrun_protocol::Millis,
}

impl Store {
    pub async fn users(&self) -> Result<Vec<(String, UserRecord)>> {
        let rows: Vec<(String, String, i64)> =
            sqlx::query_as("SELECT name, role, created_at FROM users").fetch_all(&self.pool).await?;
        let user = |(name, role, created_at): (_, String, _)| {
            Ok((name, UserRecord { role: serde_json::from_value(role.into())?, created_at }))
        };
        rows.into_iter().map(user).collect()
    }

    pub async fn save_user(&self, name: &str, user: UserRecord, event: AuditEvent) -> Result<()> {
        let upsert = "INSERT INTO users (name, role, created_at) VALUES ($1, $2, $3) ON CONFLICT (name) DO UPDATE SET role = excluded.role";
        let upsert = sqlx::query(upsert).bind(name).bind(user.role.to_string()).bind(user.created_at);
        self.write_with(vec![upsert], &[event]).await
    }

    pub async fn update_tokens(&self, tokens: &[TokenRecord], event: AuditEvent) -> Result<()> {
        let update = |token: &TokenRecord| {
            let update = sqlx::query("UPDATE tokens SET state = $1 WHERE id = $2");
            Ok(update.bind(to_json(token)?).bind(token.view.id.to_string()))
        };
        self.write_with(tokens.iter().map(update).collect::<Result<_>>()?, &[event]).await
    }

    /// Those that are not revoked, by their digests.
    pub async fn tokens(&self) -> Result<Vec<(String, TokenRecord)>> {
        let select = sqlx::query("SELECT digest, state FROM tokens WHERE revoked_at IS NULL");
        let rows = select.fetch_all(&self.pool).await?;
        rows.iter().map(|row| Ok((row.try_get("digest")?, from_json(row, "state")?))).collect()
    }

    /// Revoked or not.
    pub async fn has_had_token(&self, digest: &str) -> Result<bool> {
        let select = sqlx::query("SELECT id FROM tokens WHERE digest = $1").bind(digest);
        Ok(select.fetch_optional(&self.pool).await?.is_some())
    }

    /// Also clears away those that have expired.
    pub async fn add_token(&self, digest: &str, token: &TokenRecord, event: AuditEvent) -> Result<()> {
        let insert =
            sqlx::query("INSERT INTO tokens (id, digest, state, expires_at) VALUES ($1, $2, $3, $4)");
        let expires_at = token.view.expires_at.map(|time| time.as_millisecond());
        let insert =
            insert.bind(token.view.id.to_string()).bind(digest).bind(to_json(token)?).bind(expires_at);
        let clear = sqlx::query("DELETE FROM tokens WHERE expires_at < $1").bind(fabrun_protocol::now());
        self.write_with(vec![clear, insert], &[event]).await
    }

    /// Deletes `user` as well, if one is named.
    pub async fn revoke(&self, tokens: &[Uuid], user: Option<&str>, event: AuditEvent) -> Result<()> {
        let revoke = |id: &Uuid| {
            let update = sqlx::query("UPDATE tokens SET revoked_at = $1 WHERE id = $2");
            update.bind(fabrun_protocol::now()).bind(id.to_string())
        };
        let delete = user.map(|name| sqlx::query("DELETE FROM users WHERE name = $1").bind(name));
        self.write_with(tokens.iter().map(revoke).chain(delete).collect(), &[event]).await
    }
}
