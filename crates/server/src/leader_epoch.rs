//! Lets a server that has lost the database learn that another has taken over. The servers share one log
//! folder, in which each new active server writes its epoch.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use fabrun_engines::LeaderLease;
use fabrun_host::private;

use crate::home::Home;

const POLL: Duration = Duration::from_millis(250);

fn epoch_file(home: &Home) -> PathBuf {
    home.logs().join("epoch")
}

/// A full disk is no reason not to take over, since the database and the agents refuse the older server
/// anyway. So this keeps trying beside the server's work.
pub async fn announce(home: Home, lease: Arc<LeaderLease>) {
    let Some(own) = lease.claim else { return };
    loop {
        let path = epoch_file(&home);
        let write = move || private::write(&path, own.epoch.to_string().as_bytes());
        if lease.is_held() && tokio::task::spawn_blocking(write).await.is_ok_and(|written| written.is_ok()) {
            return;
        }
        tokio::time::sleep(POLL).await;
    }
}

pub async fn wait_for_successor(home: &Home, lease: &LeaderLease) {
    let Some(own) = lease.claim else { return std::future::pending().await };
    let latest = async || tokio::fs::read_to_string(epoch_file(home)).await.ok()?.parse::<i64>().ok();
    while lease.is_held() || latest().await <= Some(own.epoch) {
        tokio::time::sleep(POLL).await;
    }
}
