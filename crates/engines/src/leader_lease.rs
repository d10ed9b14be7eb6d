//! The leader lease: whether this server is sure to be the only active one on its database.

use std::pin::pin;
use std::task::Poll;
use std::time::{Duration, Instant, SystemTime};

use fabrun_protocol::agent::LeaderEpoch;
use tokio::sync::watch;

/// Kept on two clocks, since the monotonic one stops while the machine sleeps.
#[derive(Clone, Copy)]
pub struct Deadline(Instant, SystemTime);

impl Deadline {
    pub fn after(span: Duration) -> Self {
        Self(Instant::now() + span, SystemTime::now() + span)
    }

    fn is_ahead(self) -> bool {
        Instant::now() < self.0 && SystemTime::now() < self.1
    }
}

/// By default it never lapses, as for a database that no other server can open.
#[derive(Default)]
pub struct LeaderLease {
    pub claim: Option<LeaderEpoch>,
    deadline: watch::Sender<Option<Deadline>>,
}

impl LeaderLease {
    pub fn until(claim: LeaderEpoch, deadline: Deadline) -> Self {
        Self { claim: Some(claim), deadline: watch::Sender::new(Some(deadline)) }
    }

    pub fn extend(&self, deadline: Deadline) {
        self.deadline.send_replace(Some(deadline));
    }

    pub fn is_held(&self) -> bool {
        self.deadline.borrow().is_none_or(Deadline::is_ahead)
    }

    /// Polls `work` only while the lease is held. A lease is extended only if no other server has taken over,
    /// so paused work can safely resume.
    pub async fn while_held<T>(&self, work: impl Future<Output = T>) -> T {
        let (mut work, mut deadlines) = (pin!(work), self.deadline.subscribe());
        loop {
            let _ = deadlines.wait_for(|deadline| deadline.is_none_or(Deadline::is_ahead)).await;
            let advance = |context: &mut std::task::Context<'_>| {
                if self.is_held() { work.as_mut().poll(context).map(Some) } else { Poll::Ready(None) }
            };
            if let Some(result) = std::future::poll_fn(advance).await {
                return result;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn work_stands_still_while_the_lease_has_lapsed() {
        let hour = Duration::from_secs(3600);
        let lease =
            LeaderLease::until(LeaderEpoch { server: uuid::Uuid::nil(), epoch: 1 }, Deadline::after(hour));
        let (sender, receiver) = tokio::sync::oneshot::channel();
        let mut work = pin!(lease.while_held(receiver));
        assert!(work.as_mut().now_or_never().is_none());
        lease.extend(Deadline::after(Duration::ZERO));
        sender.send(7).unwrap();
        assert!(work.as_mut().now_or_never().is_none());
        lease.extend(Deadline::after(hour));
        assert_eq!(work.await, Ok(7));
    }
}
