//! Moves a server from SQLite to PostgreSQL, so that no fleet is left with nobody to give it back.

use std::path::Path;

use anyhow::Result;
use sqlx::any::AnyRow;
use sqlx::{AssertSqlSafe, Column, Row};

use super::{Statement, Store};

/// Each comes after those that it refers to.
pub const TABLES: [&str; 15] = [
    "allocations",
    "check_reports",
    "events",
    "fleets",
    "hosts",
    "identity",
    "rentals",
    "runs",
    "attempts",
    "jobs",
    "secrets",
    "standings",
    "tokens",
    "users",
    "webhooks",
];

fn insert(table: &str, row: &AnyRow) -> Result<Statement<'static>> {
    enum Value {
        Number(i64),
        Text(String),
    }
    let (mut names, mut values) = (Vec::new(), Vec::new());
    for (index, column) in row.columns().iter().enumerate() {
        let value = match row.try_get::<Option<String>, _>(index) {
            Ok(text) => text.map(Value::Text),
            Err(_) => row.try_get::<Option<i64>, _>(index)?.map(Value::Number),
        };
        names.extend(value.is_some().then(|| column.name()));
        values.extend(value);
    }
    let places: Vec<_> = (1..=names.len()).map(|number| format!("${number}")).collect();
    let (names, places) = (names.join(", "), places.join(", "));
    // The names are the migrations' own.
    let sql =
        AssertSqlSafe(format!("INSERT INTO {table} ({names}) VALUES ({places}) ON CONFLICT DO NOTHING"));
    Ok(values.into_iter().fold(sqlx::query(sql), |statement, value| match value {
        Value::Number(number) => statement.bind(number),
        Value::Text(text) => statement.bind(text),
    }))
}

impl Store {
    /// Copies all of it or nothing, and then renames the file. A database that has been used is left alone.
    pub(super) async fn import(&self, path: &Path) -> Result<()> {
        if self.stored_server_id().await?.is_some() {
            tracing::warn!("{} is not used, since the database has records of its own", path.display());
            return Ok(());
        }
        let (earlier, mut statements) = (Self::open_sqlite(path, self.keyring.clone()).await?, Vec::new());
        for table in TABLES {
            for row in
                sqlx::query(AssertSqlSafe(format!("SELECT * FROM {table}"))).fetch_all(&earlier.pool).await?
            {
                statements.push(insert(table, &row)?);
            }
        }
        // Leaves all of it in the one file.
        sqlx::raw_sql("PRAGMA wal_checkpoint(TRUNCATE)").execute(&earlier.pool).await?;
        earlier.close().await;
        let mut transaction = self.pool.begin().await?;
        for statement in statements {
            statement.execute(&mut *transaction).await?;
        }
        transaction.commit().await?;
        let moved = path.with_extension("db.moved");
        std::fs::rename(path, &moved)?;
        tracing::info!(
            "moved the records of {} into the database; {} is a copy",
            path.display(),
            moved.display()
        );
        Ok(())
    }
}
