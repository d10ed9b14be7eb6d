//! RPM's SQLite database, whose rows are packages' headers.

use anyhow::{Context, Result};
use fabrun_doctor::Image;
use sqlx::Connection;
use sqlx::sqlite::{SqliteConnectOptions, SqliteConnection};

use crate::packages::Package;

const NAME: u32 = 1000;
const VERSION: u32 = 1001;
const RELEASE: u32 = 1002;
const EPOCH: u32 = 1003;
const ARCHITECTURE: u32 = 1022;

pub async fn packages(image: &Image, path: &str) -> Result<Vec<Package>> {
    let folder = tempfile::tempdir()?;
    let copy = folder.path().join("rpm");
    std::fs::write(&copy, image.content(path).context("their database is too large")?)?;
    std::fs::write(folder.path().join("rpm-wal"), image.content(&format!("{path}-wal")).unwrap_or_default())?;
    let mut database = SqliteConnection::connect_with(&SqliteConnectOptions::new().filename(copy)).await?;
    // A view in the table's place could be made to run for ever.
    let table = "SELECT name FROM sqlite_master WHERE type = 'table' AND name = 'Packages'";
    let _: String =
        sqlx::query_scalar(table).fetch_one(&mut database).await.context("their database is damaged")?;
    let headers: Vec<Vec<u8>> =
        sqlx::query_scalar("SELECT blob FROM Packages").fetch_all(&mut database).await?;
    let packages = headers.iter().filter_map(|header| package(header));
    Ok(packages.filter(|package| package.name != "gpg-pubkey").collect())
}

/// A header is a count, a length, 16 bytes for each tag, and then the values.
fn package(header: &[u8]) -> Option<Package> {
    let number = |bytes: &[u8], at: usize| Some(u32::from_be_bytes(*bytes.get(at..)?.first_chunk()?));
    let (tags, values) = header.get(8..)?.split_at_checked(16 * number(header, 0)? as usize)?;
    let value = |tag: u32| {
        values.get(number(tags.chunks(16).find(|entry| number(entry, 0) == Some(tag))?, 8)? as usize..)
    };
    let text =
        |tag: u32| Some(String::from_utf8_lossy(value(tag)?.split(|byte| *byte == 0).next()?).into_owned());
    let epoch =
        value(EPOCH).and_then(|bytes| number(bytes, 0)).map(|epoch| format!("{epoch}:")).unwrap_or_default();
    let version = format!("{epoch}{}-{}", text(VERSION)?, text(RELEASE)?);
    Some(Package { architecture: text(ARCHITECTURE), ..Package::new("rpm", "", &text(NAME)?, &version) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_header_is_read_whole_or_not_at_all() {
        let tags = [(EPOCH, 0), (NAME, 4), (VERSION, 9), (RELEASE, 13)].map(|(tag, at)| [tag, 6, at, 1]);
        let numbers = [4, 19].iter().chain(tags.as_flattened()).flat_map(|number| number.to_be_bytes());
        let header: Vec<u8> = numbers.chain(*b"\0\0\0\x02bash\x005.2\x001.el9\0").collect();
        let found = package(&header).unwrap();
        assert_eq!((&*found.name, &*found.version), ("bash", "2:5.2-1.el9"));
        assert!((0..8 + 64 + 13).all(|length| package(&header[..length]).is_none()));
    }
}
