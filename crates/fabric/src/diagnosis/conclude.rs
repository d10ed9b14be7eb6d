//! Ranks the signs that were found, and names one cause.

use fabrun_protocol::evidence::{Culprit, Diagnosis, Verdict};

use super::catalogue::{self, Cause, RULES, Role, Sign, Weight};
use super::quote::Quote;
use super::scanner::Scanner;
use super::{HEALTHY, UNKNOWN};
use crate::nccl;

/// An exception often only wraps what a library says in the next few lines.
const WRAPPING_LINES: u64 = 25;
const MAX_EVIDENCE: usize = 8;
const MAX_ALTERNATIVES: usize = 4;

struct Candidate<'a> {
    cause: &'static Cause,
    sign: &'static Sign,
    /// The first is the sign's own. There is at least one.
    quotes: &'a [Quote],
}

impl Candidate<'_> {
    /// Whether this cause came first, or if that is unknown, has the higher weight.
    fn precedes(&self, other: &Self) -> bool {
        let (ours, theirs) = (&self.quotes[0], &other.quotes[0]);
        let wraps = |outer: &Self, inner: &Self| {
            let (first, second) = (&outer.quotes[0], &inner.quotes[0]);
            (outer.sign.weight, inner.sign.weight) == (Weight::Exception, Weight::Fault)
                && first.log == second.log
                && second.line <= first.line + WRAPPING_LINES
                && first.labelled_rank().zip(second.labelled_rank()).is_none_or(|(one, other)| one == other)
        };
        let trails = |late: &Self, other: &Self| {
            late.sign.is_late && (other.sign.weight == Weight::Fault || other.quotes[0].is_uncaught())
        };
        let is_same_line = (ours.log, ours.line) == (theirs.log, theirs.line) && ours.text == theirs.text;
        let by_time = if wraps(self, other) || wraps(other, self) {
            None
        } else if trails(self, other) || trails(other, self) {
            ours.order_in_time(theirs)
        } else {
            ours.order(theirs).filter(|_| !is_same_line)
        };
        by_time.unwrap_or(self.sign.weight.cmp(&other.sign.weight)).then(ours.log.cmp(&theirs.log)).is_lt()
    }
}

fn first_of<'a, 'b>(candidates: &'a [Candidate<'b>], weights: &[Weight]) -> Option<&'a Candidate<'b>> {
    let among = candidates.iter().filter(|candidate| weights.contains(&candidate.sign.weight));
    among.reduce(|first, next| if next.precedes(first) { next } else { first })
}

/// What ends a job comes before what only slows it. A setting that is wrong explains a symptom.
fn choose<'a, 'b>(candidates: &'a [Candidate<'b>]) -> Option<&'a Candidate<'b>> {
    let listed_first = |weight| candidates.iter().find(|candidate| candidate.sign.weight == weight);
    let ending = first_of(candidates, &[Weight::Fault, Weight::Exception, Weight::Symptom]);
    let fault = ending.filter(|first| first.sign.weight != Weight::Symptom);
    let explained = || fault.or_else(|| listed_first(Weight::Setting)).or(ending);
    listed_first(Weight::Certain)
        .or_else(explained)
        .or_else(|| listed_first(Weight::Slowdown))
        .or_else(|| listed_first(Weight::Hint))
}

impl Scanner {
    pub fn conclude(mut self) -> Diagnosis {
        let fabric = self.work_out_marks();
        if self.marks.contains_key("failed") {
            for (rule, quote) in std::mem::take(&mut self.outlived) {
                self.hits.entry(rule).or_insert(quote);
            }
        }
        let has = |mark: &String| self.marks.contains_key(mark.as_str());
        let (mut shown, half_shown): (Vec<_>, Vec<_>) = self
            .candidates()
            .into_iter()
            .filter(|one| !one.sign.unless.iter().any(has))
            .partition(|one| one.sign.needs.iter().all(has));
        if self.marks.contains_key("succeeded") {
            // The job recovered from whatever else it logged, but it may have been slow.
            let least = if fabric == Verdict::Failed { Weight::Setting } else { Weight::Slowdown };
            shown.retain(|one| one.sign.weight >= least && one.sign.weight != Weight::Symptom);
        }
        let chosen = choose(&shown);
        let cause = chosen.map_or_else(|| catalogue::cause(UNKNOWN), |chosen| chosen.cause);
        let is_named = cause.blames.is_some();

        let mut quotes: Vec<&Quote> = chosen.iter().flat_map(|chosen| chosen.quotes).collect();
        let needs = chosen.iter().flat_map(|chosen| &chosen.sign.needs).map(String::as_str);
        let context = match cause.name.as_str() {
            HEALTHY => &["rdma-between-nodes"][..],
            UNKNOWN if self.readings.is_empty() => &["failed", "cut-short"],
            _ => &["tcp-between-nodes", "consequence"],
        };
        let is_strong = |other: &&Candidate<'_>| other.sign.weight != Weight::Hint;
        let agreeing =
            shown.iter().filter(is_strong).filter(|other| is_named && other.cause.name == cause.name);
        quotes.extend(agreeing.flat_map(|other| other.quotes));
        quotes.extend(needs.chain(context.iter().copied()).filter_map(|mark| self.marks.get(mark)).flatten());
        quotes.extend(self.readings.iter().filter(|_| !is_named));

        let others =
            shown.iter().chain(half_shown.iter().filter(|_| cause.name == UNKNOWN)).filter(is_strong);
        let alternatives =
            chosen.iter().flat_map(|chosen| &chosen.sign.or).chain(others.map(|other| &other.cause.name));
        let alternatives =
            alternatives.filter(|name| **name != cause.name && !catalogue::cause(name).tell.is_empty());
        let alternatives = distinct(alternatives.cloned(), MAX_ALTERNATIVES);
        let (host, rank) = chosen.filter(|_| is_named).map(|chosen| self.culprit(chosen)).unwrap_or_default();
        let with_tell = |name: &String| (name.clone(), catalogue::cause(name).tell.clone());
        Diagnosis {
            cause: fabrun_protocol::Cause::new(&cause.name),
            summary: cause.summary.clone(),
            blames: cause.blames,
            host,
            rank,
            evidence: distinct(quotes.into_iter().map(|quote| self.cite(quote)), MAX_EVIDENCE),
            fix: cause.fix.clone(),
            to_tell_apart: alternatives.iter().map(with_tell).collect(),
            alternatives,
            fabric,
            nodes: Vec::new(),
        }
    }

    /// In the order of the file.
    fn candidates(&self) -> Vec<Candidate<'_>> {
        let candidate = |(cause, sign): (&'static Cause, &'static Sign)| {
            let is_own =
                |rule: usize| matches!(RULES[rule].role, Role::Sign(other) if std::ptr::eq(other, sign));
            let quotes = match &sign.mark {
                Some(mark) => self.marks.get(mark.as_str())?,
                None => std::slice::from_ref(self.hits.iter().find(|(rule, _)| is_own(**rule))?.1),
            };
            (!quotes.is_empty()).then_some(Candidate { cause, sign, quotes })
        };
        catalogue::signs().filter_map(candidate).collect()
    }

    fn culprit(&self, chosen: &Candidate<'_>) -> (Option<String>, Option<u32>) {
        let failures = &self.summaries.failures;
        let host_of = |rank| {
            let is_its =
                |process: &&nccl::Process<Quote>| process.rank.is_some_and(|(known, _)| known == rank);
            let of_nccl = self.transports.processes.iter().find(is_its).map(|process| process.host.clone());
            let of_torchrun = || failures.iter().find(|failure| failure.rank == Some(rank))?.host.clone();
            let of_origin = || self.origins.iter().find(|origin| origin.rank == Some(rank))?.host.clone();
            of_nccl.filter(|host| !host.is_empty()).or_else(of_torchrun).or_else(of_origin)
        };
        match chosen.sign.mark.as_deref() {
            Some("one-rank-silent") => {
                let rank = self.watchdog.silent_rank(self.world_size());
                return (rank.and_then(host_of), rank);
            }
            // When two hosts differ, either may be the wrong one.
            Some("collectives-differ") => return (None, None),
            _ => {}
        }
        let quote = &chosen.quotes[0];
        let origin = &self.origins[quote.log];
        let process =
            nccl::Line::parse(quote.text.as_bytes()).and_then(|line| self.transports.process_of(&line));
        let exited: Vec<_> = failures.iter().filter(|failure| failure.has_exited).collect();
        let is_jobs_own = chosen.cause.blames == Some(Culprit::Job) && chosen.sign.weight != Weight::Certain;
        let of_torchrun =
            exited.first().filter(|_| exited.len() == 1 && is_jobs_own).and_then(|only| only.rank);
        let rank = quote
            .torch_rank()
            .or_else(|| Some(process?.rank?.0))
            .or(of_torchrun)
            .or_else(|| quote.labelled_rank())
            .or(origin.rank);
        // Under mpirun, one node's output holds every node's lines.
        let host = match (&origin.host, quote.labelled_host()) {
            (Some(full), Some(labelled)) if process.is_none() || full.starts_with(&labelled) => {
                Some(full.clone())
            }
            (full, labelled) => labelled.or_else(|| full.clone()).or_else(|| host_of(rank?)),
        };
        (host, rank)
    }

    fn cite(&self, quote: &Quote) -> String {
        match &self.origins[quote.log] {
            origin if origin.name.is_empty() => quote.text.clone(),
            origin if origin.is_file && quote.line > 0 => {
                format!("{}:{}: {}", origin.name, quote.line, quote.text)
            }
            origin => format!("{}: {}", origin.name, quote.text),
        }
    }
}

fn distinct(items: impl Iterator<Item = String>, most: usize) -> Vec<String> {
    items.fold(Vec::new(), |mut kept, item| {
        kept.extend((kept.len() < most && !kept.contains(&item)).then_some(item));
        kept
    })
}
