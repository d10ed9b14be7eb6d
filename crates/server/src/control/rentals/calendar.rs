//! When a rental's worker makes each call again.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use fabrun_clouds::{CloudError, DesiredResources, Scope};
use fabrun_protocol::cloud::Resource;

const FIRST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_POLL: Duration = Duration::from_secs(5);
const LONGEST_RETRY: Duration = Duration::from_secs(30);
/// Between looks at a region in which nothing is expected to change.
const ROUTINE: Duration = Duration::from_secs(60);
/// Between the two looks that must both find nothing, since one may be out of date.
const CONFIRMATION: Duration = Duration::from_secs(1);
/// A group or network that has outlasted its instances by this much is held by something else.
const STUCK: Duration = Duration::from_secs(300);
/// These take about three minutes.
const PASSING_FAILURES: u32 = 14;
const LASTING_FAILURES: u32 = 3;

/// One call that is repeated.
#[derive(Default)]
pub struct Repeat {
    /// `None` is at once.
    pub due: Option<Instant>,
    repeats: u32,
    failures: u32,
    pub error: Option<CloudError>,
}

impl Repeat {
    fn back_off(&mut self, longest: Duration) {
        self.due = Some(Instant::now() + longest.min(FIRST_PAUSE * (1 << self.repeats.min(10))));
        self.repeats += 1;
    }

    /// The cloud answered, and is not done yet.
    pub fn poll_again(&mut self) {
        (self.failures, self.error) = (0, None);
        self.back_off(LONGEST_POLL);
    }

    pub fn failed(&mut self, error: CloudError) {
        (self.failures, self.error) = (self.failures + 1, Some(error));
        self.back_off(LONGEST_RETRY);
    }

    /// The error that is being waited out. A cloud that is a moment behind itself is not worth a word.
    pub fn trouble(&self) -> Option<&CloudError> {
        self.error.as_ref().filter(|_| self.failures >= LASTING_FAILURES && self.obstacle().is_none())
    }

    /// The error, once it has come too often to be worth waiting out.
    pub fn obstacle(&self) -> Option<&CloudError> {
        self.error.as_ref().filter(|error| {
            self.failures >= if error.is_passing() { PASSING_FAILURES } else { LASTING_FAILURES }
        })
    }
}

/// The looks at one region, for as long as what the fleet keeps there stays the same.
#[derive(Default)]
pub struct Watch {
    pub keep: DesiredResources,
    pub repeat: Repeat,
    pub looked_at: Option<Instant>,
    /// What the last look found left over, and since when it has been just that.
    found: Option<(Vec<Resource>, Instant)>,
    /// The kept instances that the last look did not find running.
    missing: BTreeSet<String>,
    /// Those that the last look which got an answer found left over.
    pub addresses: Vec<String>,
}

/// What two looks in a row agree on.
pub struct Shown {
    /// Nothing that is billed is left over.
    pub is_vacated: bool,
    pub is_tidy: bool,
    pub lost: BTreeSet<String>,
}

fn is_billed(resource: &Resource) -> bool {
    matches!(resource.kind.as_str(), "instance" | "address")
}

impl Watch {
    pub fn of(keep: DesiredResources) -> Self {
        Self { keep, ..Self::default() }
    }

    pub fn failed(&mut self, error: CloudError) {
        (self.looked_at, self.found) = (Some(Instant::now()), None);
        self.repeat.failed(error);
    }

    pub fn looked(&mut self, found: Vec<Resource>, missing: BTreeSet<String>, is_untidy: bool) -> Shown {
        let (now, last) = (Instant::now(), self.found.take());
        let both = |holds: fn(&[Resource]) -> bool| {
            holds(&found) && last.as_ref().is_some_and(|(last, _)| holds(last))
        };
        let shown = Shown {
            is_vacated: both(|found| !found.iter().any(is_billed)),
            is_tidy: both(<[_]>::is_empty),
            lost: &self.missing & &missing,
        };
        self.addresses = found.iter().filter(|own| own.kind == "address").map(|own| own.id.clone()).collect();
        let since = last.filter(|(last, _)| *last == found).map_or(now, |(_, since)| since);
        match found.first() {
            Some(Resource { kind, id }) if shown.is_vacated && now - since > STUCK => {
                let message = format!("the {kind} {id} cannot be deleted, because something else uses it");
                self.repeat.failed(CloudError::setup(message, "remove what refers to it"));
            }
            Some(_) => self.repeat.poll_again(),
            None => {
                let is_in_doubt = (is_untidy && !shown.is_tidy) || !missing.is_empty();
                self.repeat = Repeat {
                    due: Some(now + if is_in_doubt { CONFIRMATION } else { ROUTINE }),
                    ..Repeat::default()
                };
            }
        }
        // What is given back later must be seen gone twice as well.
        (self.found, self.missing, self.looked_at) =
            ((!shown.is_tidy).then_some((found, since)), missing, Some(now));
        shown
    }
}

#[derive(Default)]
pub struct Calendar {
    pub purchase: Repeat,
    pub watches: BTreeMap<Scope, Watch>,
    /// When its orders were last brought up to date.
    pub revisited_at: Option<Instant>,
    /// Why the server could not be admitted then, and whether the time before failed too.
    pub shut_out: Option<(CloudError, bool)>,
}

impl Calendar {
    pub fn repeats(&self) -> impl Iterator<Item = &Repeat> {
        [&self.purchase].into_iter().chain(self.watches.values().map(|watch| &watch.repeat))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn left(kind: &str) -> Vec<Resource> {
        vec![Resource { kind: kind.into(), id: "x-1".into() }]
    }

    #[test]
    fn only_two_looks_in_a_row_show_anything() {
        let mut watch = Watch::default();
        let looks = [vec![], left("instance"), left("security group"), vec![], vec![]];
        let shown = looks
            .map(|found| watch.looked(found, BTreeSet::new(), true))
            .map(|one| (one.is_vacated, one.is_tidy));
        assert_eq!(shown, [(false, false), (false, false), (false, false), (true, false), (true, true)]);
        let lost = [true, false, true, true].map(|is_missing| {
            watch
                .looked(Vec::new(), is_missing.then(|| "i-1".to_owned()).into_iter().collect(), false)
                .lost
                .len()
        });
        assert_eq!(lost, [0, 0, 0, 1]);
    }

    #[test]
    fn a_group_that_never_goes_is_named() {
        let mut watch =
            Watch { found: Some((left("security group"), Instant::now() - STUCK)), ..Watch::default() };
        for _ in 0..LASTING_FAILURES {
            watch.looked(left("security group"), BTreeSet::new(), true);
        }
        assert!(watch.repeat.obstacle().unwrap().message.contains("security group x-1 cannot be deleted"));
    }
}
