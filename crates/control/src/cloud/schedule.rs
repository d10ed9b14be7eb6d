//! Retry and polling schedules for cloud calls.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use fabrun_protocol::Millis;
use fabrun_protocol::cloud::{Resource, ResourceKind};
use fabrun_protocol::purchase::{CloudError, DesiredResources, Scope};

use crate::Instant;

/// Jitter can up to double each of these delays.
const FIRST_DELAY: Duration = Duration::from_millis(130);
const LONGEST_POLL: Duration = Duration::from_secs(3);
const LONGEST_RETRY: Duration = Duration::from_secs(20);
/// Between polls of a region in which nothing is expected to change.
const ROUTINE_POLL: Millis = 60_000;
/// Between the two polls that must both find nothing, since one may be out of date.
const CONFIRMING_POLL: Millis = 1000;
/// A group or network still there this long after its instances went is in use by something else.
const STUCK: Millis = 300_000;
/// This many retries take about three minutes.
const MAX_TRANSIENT_FAILURES: u32 = 14;
const MAX_LASTING_FAILURES: u32 = 3;

/// The time, and a random number for jitter.
#[derive(Clone, Copy)]
pub struct Moment {
    pub now: Instant,
    pub seed: u64,
}

/// The retry state of one call.
#[derive(Clone, Default)]
pub struct Retry {
    /// When the next try is due; `None` means now.
    pub due: Option<Instant>,
    repeats: usize,
    failures: u32,
    pub error: Option<CloudError>,
}

impl Retry {
    fn back_off(&mut self, longest: Duration, Moment { now, seed }: Moment) {
        let mut delays = ExponentialBuilder::new()
            .with_min_delay(FIRST_DELAY)
            .with_max_delay(longest)
            .without_max_times()
            .with_jitter()
            .with_jitter_seed(seed)
            .build();
        self.due = Some(now + delays.nth(self.repeats.min(10)).unwrap_or(longest).as_millis() as Millis);
        self.repeats += 1;
    }

    /// The cloud answered, and is not done yet.
    pub fn poll_again(&mut self, moment: Moment) {
        self.failures = 0;
        self.error = None;
        self.back_off(LONGEST_POLL, moment);
    }

    pub fn failed(&mut self, error: CloudError, moment: Moment) {
        self.failures += 1;
        self.error = Some(error);
        self.back_off(LONGEST_RETRY, moment);
    }

    /// The error being retried, for display. One or two failures are not worth showing.
    pub fn trouble(&self) -> Option<&CloudError> {
        self.error.as_ref().filter(|_| self.failures >= MAX_LASTING_FAILURES && self.obstacle().is_none())
    }

    /// The error, once it has repeated too often to keep retrying.
    pub fn obstacle(&self) -> Option<&CloudError> {
        self.error.as_ref().filter(|error| {
            self.failures >= if error.is_transient() { MAX_TRANSIENT_FAILURES } else { MAX_LASTING_FAILURES }
        })
    }
}

/// The polls of one region, for as long as what the fleet wants there stays the same.
#[derive(Clone, Default)]
pub struct RegionPoll {
    pub desired: DesiredResources,
    pub retry: Retry,
    pub polled_at: Option<Instant>,
    /// The garbage that the last poll found, and since when that list has been unchanged.
    found: Option<(Vec<Resource>, Instant)>,
    /// The wanted instances that the last poll did not find running.
    missing: BTreeSet<String>,
    /// The addresses among the garbage, as of the last answer.
    pub addresses: Vec<String>,
}

/// What two polls in a row agree on.
pub struct ConfirmedObservation {
    /// No garbage that is billed is left.
    pub is_vacated: bool,
    pub is_clean: bool,
    pub lost: BTreeSet<String>,
}

impl RegionPoll {
    pub fn of(desired: DesiredResources) -> Self {
        Self { desired, ..Self::default() }
    }

    pub fn failed(&mut self, error: CloudError, moment: Moment) {
        self.polled_at = Some(moment.now);
        self.found = None;
        self.retry.failed(error, moment);
    }

    pub fn answered(
        &mut self,
        found: Vec<Resource>,
        missing: BTreeSet<String>,
        has_garbage: bool,
        moment: Moment,
    ) -> ConfirmedObservation {
        let (now, last) = (moment.now, self.found.take());
        let both = |holds: fn(&[Resource]) -> bool| {
            holds(&found) && last.as_ref().is_some_and(|(last, _)| holds(last))
        };
        let confirmed = ConfirmedObservation {
            is_vacated: both(|found| !found.iter().any(|resource| resource.kind.is_billed())),
            is_clean: both(<[_]>::is_empty),
            lost: &self.missing & &missing,
        };
        let addresses = found.iter().filter(|resource| resource.kind == ResourceKind::Address);
        self.addresses = addresses.map(|address| address.id.clone()).collect();
        let since = last.filter(|(last, _)| *last == found).map_or(now, |(_, since)| since);
        match found.first() {
            Some(Resource { kind, id }) if confirmed.is_vacated && now - since > STUCK => {
                let message = format!("the {kind} {id} cannot be deleted, because something else uses it");
                self.retry.failed(CloudError::setup(message, "remove what refers to it"), moment);
            }
            Some(_) => self.retry.poll_again(moment),
            None => {
                let is_unconfirmed = (has_garbage && !confirmed.is_clean) || !missing.is_empty();
                let interval = if is_unconfirmed { CONFIRMING_POLL } else { ROUTINE_POLL };
                self.retry = Retry { due: Some(now + interval), ..Retry::default() };
            }
        }
        // Resources released later must also be seen gone by two polls.
        self.found = (!confirmed.is_clean).then_some((found, since));
        self.missing = missing;
        self.polled_at = Some(now);
        confirmed
    }
}

#[derive(Clone, Default)]
pub struct RetrySchedule {
    pub purchase: Retry,
    pub polls: BTreeMap<Scope, RegionPoll>,
    /// When the fleet's firewall rules and reservation end times were last refreshed.
    pub refreshed_at: Option<Instant>,
    /// Why updating the firewall failed, and whether the previous try failed too.
    pub firewall_error: Option<(CloudError, bool)>,
}

impl RetrySchedule {
    pub fn retries(&self) -> impl Iterator<Item = &Retry> {
        [&self.purchase].into_iter().chain(self.polls.values().map(|poll| &poll.retry))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: Moment = Moment { now: Instant(0), seed: 0 };

    fn left(kind: ResourceKind) -> Vec<Resource> {
        vec![Resource { kind, id: "x-1".into() }]
    }

    #[test]
    fn only_two_polls_in_a_row_confirm_anything() {
        let mut poll = RegionPoll::default();
        let answers =
            [vec![], left(ResourceKind::Instance), left(ResourceKind::SecurityGroup), vec![], vec![]];
        let confirmed = answers
            .map(|found| poll.answered(found, BTreeSet::new(), true, START))
            .map(|seen| (seen.is_vacated, seen.is_clean));
        assert_eq!(confirmed, [(false, false), (false, false), (false, false), (true, false), (true, true)]);
        let lost = [true, false, true, true].map(|is_missing| {
            let missing = BTreeSet::from_iter(is_missing.then(|| "i-1".to_owned()));
            poll.answered(Vec::new(), missing, false, START).lost.len()
        });
        assert_eq!(lost, [0, 0, 0, 1]);
    }

    #[test]
    fn a_group_that_never_goes_is_named() {
        let mut poll = RegionPoll::default();
        for now in [0, STUCK + 1, STUCK + 2, STUCK + 3].map(Instant) {
            poll.answered(left(ResourceKind::SecurityGroup), BTreeSet::new(), true, Moment { now, seed: 0 });
        }
        assert!(poll.retry.obstacle().unwrap().message.contains("security group x-1 cannot be deleted"));
    }
}
