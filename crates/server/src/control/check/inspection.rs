//! One check's stages, and the report that they fill.

use std::collections::HashSet;
use std::time::Duration;

use fabrun_control::check::CheckEvent;
use fabrun_control::{Event, State};
use fabrun_plan::Reach;
use fabrun_protocol::check::{CheckReport, CheckRequest, CheckedNode, NodeStatus};
use fabrun_protocol::evidence::{Severity, Verdict};
use fabrun_protocol::inventory::Inventory;
use fabrun_protocol::{HostId, RunId};
use fabrun_spec::Task;

use super::super::Control;
use super::gang::Member;

/// Covers an `nvidia-smi` that hangs, and a connection that has gone silent.
const INVENTORY_TIMEOUT: Duration = Duration::from_secs(45);
const LISTED_PAIRS: usize = 1000;

#[derive(Clone)]
pub struct Inspection {
    pub control: Control,
    pub request: CheckRequest,
    pub is_automatic: bool,
    /// For each of the report's nodes. Elsewhere, a node is its index here.
    pub hosts: Vec<HostId>,
    pub instance_types: Vec<Option<String>>,
    pub is_new: Vec<bool>,
    /// The nodes that are still being tested.
    pub remaining: Vec<usize>,
    pub report: CheckReport,
    /// Between nodes that the report has.
    pub tested_pairs: HashSet<[usize; 2]>,
    /// The run of its gang, while it has one.
    pub gang: Option<RunId>,
    pub has_had_gang: bool,
    /// Set when a job failed to start or its connection was lost. One such event does not fault a node.
    pub was_disturbed: bool,
    /// Set if the check says nothing about any node, so that new nodes still wait for one.
    pub is_void: bool,
    /// Set by a fault that is no single node's own.
    pub has_fleet_fault: bool,
    is_cluster: bool,
}

impl Inspection {
    /// `None` if the check has ended already.
    pub fn new(control: Control, fleet: &str) -> Option<Self> {
        let state = control.snapshot();
        let (check, (nodes, is_cluster)) = (state.running_check(fleet)?, state.check_nodes(fleet));
        let checked = nodes.iter().map(|node| CheckedNode {
            instance: node.number,
            hostname: node.name.to_owned(),
            evidence: node.left_out.iter().cloned().collect(),
            ..CheckedNode::default()
        });
        let instance_types = nodes.iter().map(|node| Some(node.offer?.machine.instance_type.clone()));
        Some(Self {
            control,
            request: (*check.request).clone(),
            is_automatic: !check.newcomers.is_empty(),
            hosts: nodes.iter().map(|node| node.host).collect(),
            instance_types: instance_types.collect(),
            is_new: nodes.iter().map(|node| node.is_new).collect(),
            remaining: (0..nodes.len()).filter(|index| nodes[*index].left_out.is_none()).collect(),
            report: CheckReport { fleet: fleet.into(), nodes: checked.collect(), ..CheckReport::default() },
            tested_pairs: HashSet::new(),
            gang: None,
            has_had_gang: false,
            was_disturbed: false,
            is_void: false,
            has_fleet_fault: false,
            is_cluster,
        })
    }

    pub async fn run(&mut self) {
        let mut start = self.clone();
        self.run_stages().await;
        if self.was_disturbed {
            self.run_again(&start, "the tests ran twice, since a job did not start or was lost".into()).await;
        }
        // A task may turn NVLS off, or have no use for the fabric. That is no reason to keep its nodes out.
        let task = &self.request.task;
        let is_tasks_own = task.image.is_some() || !task.env.0.is_empty() || task.fabric.is_some();
        if self.has_fleet_fault && self.is_automatic && is_tasks_own && self.has_had_gang {
            let problem = &self.report.problems[0];
            let note = format!("this is with the defaults; with the task's image and `env`, {problem}");
            start.request.task = Task::default();
            self.run_again(&start, note).await;
        }
    }

    async fn run_again(&mut self, start: &Self, note: String) {
        self.end_gang().await;
        *self = Self { has_had_gang: self.has_had_gang, ..start.clone() };
        self.note(note);
        self.run_stages().await;
    }

    async fn run_stages(&mut self) {
        if self.remaining.is_empty() {
            return self.fail("no host is free to be checked");
        }
        self.inspect_inventories().await;
        let has_partners = self.is_cluster && self.remaining.len() > 1;
        let needs_partner = self.is_cluster && self.hosts.len() > 1;
        let has_gpus_to_join =
            |node: &usize| self.inventory(*node).is_some_and(|inventory| inventory.gpus.len() > 1);
        if !self.is_cluster && self.hosts.len() > 1 {
            self.note("the fleet has no `placement: cluster`, so only each host's inventory was checked");
        } else if (has_partners || self.remaining.iter().any(has_gpus_to_join))
            && let Some(gang) = self.start_gang().await
        {
            self.test_reach(&gang).await;
            self.measure(&gang).await;
            self.was_disturbed |= gang.members.values().any(Member::is_lost);
        }
        for node in std::mem::take(&mut self.remaining).into_iter().filter(|_| !has_partners) {
            if needs_partner {
                let why = "its inventory is sound, but no other node was there to pair it with";
                self.add_evidence(node, why);
            } else if !self.has_fleet_fault {
                self.report.nodes[node].status = NodeStatus::Ok;
            }
        }
    }

    pub fn send(&self, event: CheckEvent) {
        self.control.send(Event::Check { fleet: self.report.fleet.clone(), event });
    }

    pub fn announce(&self, activity: impl Into<String>) {
        self.send(CheckEvent::Testing(activity.into()));
    }

    pub fn node_on(&self, host: HostId) -> Option<usize> {
        self.hosts.iter().position(|checked| *checked == host)
    }

    pub fn inventory(&self, node: usize) -> Option<&Inventory> {
        self.report.nodes[node].inventory.as_ref()
    }

    pub fn note(&mut self, note: impl Into<String>) {
        self.report.notes.push(note.into());
    }

    /// Fails the check for a fault that is no single node's own.
    pub fn fail(&mut self, problem: impl Into<String>) {
        self.has_fleet_fault = true;
        self.report.problems.push(problem.into());
    }

    pub fn name(&self, node: usize) -> &str {
        &self.report.nodes[node].hostname
    }

    pub fn add_evidence(&mut self, node: usize, evidence: impl Into<String>) {
        self.report.nodes[node].evidence.push(evidence.into());
    }

    /// Marks a node as at fault, and stops testing it.
    pub fn single_out(&mut self, node: usize, status: NodeStatus, evidence: String) {
        let checked = &mut self.report.nodes[node];
        (checked.status, checked.is_singled_out) = (status, true);
        checked.evidence.insert(0, evidence);
        self.remaining.retain(|other| *other != node);
    }

    /// Blames the faulty nodes, unless all are faulty: that is reported as a problem of the fleet.
    pub fn blame(&mut self, faults: Vec<(usize, String)>) {
        if let Some((_, fault)) = faults.first().filter(|_| faults.len() == self.remaining.len()) {
            self.fail(format!("on every node, {fault}"));
            faults.into_iter().for_each(|(node, fault)| self.add_evidence(node, fault));
            self.remaining.clear();
        } else {
            faults.into_iter().for_each(|(node, fault)| self.single_out(node, NodeStatus::Failed, fault));
        }
    }

    /// Asks the remaining nodes for new inventories, and gives the nodes that sent none, with why.
    pub async fn refresh_inventories(&mut self) -> Vec<(usize, String)> {
        let hosts: Vec<_> = self.remaining.iter().map(|node| self.hosts[*node]).collect();
        let ask = self.control.request_with_retry(move |step| {
            hosts.iter().for_each(|host| step.connect(*host));
            Ok(State::clone(step))
        });
        let before = match ask.await {
            Ok(before) => before,
            Err(error) => return self.remaining.iter().map(|node| (*node, format!("{error:#}"))).collect(),
        };
        let answer = |state: &State, node: usize| {
            let id = self.hosts[node];
            let Some((host, before)) = state.host(id).zip(before.host(id)) else {
                return Some(Err("it has left the fleet".into()));
            };
            if host.inventory_count > before.inventory_count
                && host.reach(state.now.steady) == Reach::Connected
            {
                return Some(Ok(host.inventory.clone()));
            }
            host.failure().map(|why| Err(format!("the server cannot reach it: {why}")))
        };
        let all_answered = |state: &State| self.remaining.iter().all(|node| answer(state, *node).is_some());
        let state = self.control.wait_until(INVENTORY_TIMEOUT, all_answered).await;
        let mut silent = Vec::new();
        for node in self.remaining.iter().copied() {
            match answer(&state, node).unwrap_or(Err("it does not answer the server".into())) {
                Ok(inventory) => self.report.nodes[node].inventory = inventory.as_deref().cloned(),
                Err(why) => silent.push((node, why)),
            }
        }
        silent
    }

    async fn inspect_inventories(&mut self) {
        let mut silent = self.refresh_inventories().await;
        if !silent.is_empty() {
            silent = self.refresh_inventories().await;
        }
        self.is_void = silent.len() == self.remaining.len();
        self.blame(silent);
        for found in self.control.snapshot().check_nodes(&self.report.fleet).0 {
            if let Some(node) = self.node_on(found.host) {
                self.report.nodes[node].findings = found.findings;
            }
        }
        for node in self.remaining.clone() {
            let findings = &self.report.nodes[node].findings;
            if let Some(error) = findings.iter().find(|finding| finding.severity == Severity::Error) {
                self.single_out(node, NodeStatus::Failed, error.message.clone());
            }
        }
        let hardware = || self.report.nodes.iter().filter_map(|node| node.inventory.as_ref());
        let has_rdma = hardware().any(|inventory| {
            inventory.has_rdma || fabrun_fabric::ports::kind(&inventory.hardware.rdma_ports).is_some()
        });
        let hides_xids =
            hardware().any(|inventory| !inventory.gpus.is_empty() && inventory.hardware.xids.is_none());
        if has_rdma || hardware().next().is_none() {
            self.report.evidence.push("no all-reduce with NCCL has run between nodes".into());
        } else {
            (self.report.fabric, self.report.evidence) = fabrun_fabric::verdict::judge(None, &[]);
        }
        if hides_xids {
            self.note("the kernel's log cannot be read on every node, so hardware Xids may go unseen");
        }
    }

    /// Ends the check unfinished, so that nothing it saw counts for or against a node.
    pub fn abandon(&mut self, why: &str) {
        for node in &mut self.report.nodes {
            (node.status, node.is_singled_out) = (NodeStatus::Unknown, false);
        }
        self.report.problems.clear();
        self.fail(why);
    }

    /// Completes the report, and hands it to the core.
    pub fn finish(mut self) {
        let count = self.hosts.len();
        let pairs = (0..count).flat_map(|first| (first + 1..count).map(move |second| [first, second]));
        let untested = pairs.filter(|pair| !self.tested_pairs.contains(pair)).take(LISTED_PAIRS);
        self.report.untested_pairs =
            untested.map(|pair| pair.map(|node| self.name(node).to_owned())).collect();
        let report = &mut self.report;
        report.untested_pair_count = (count * count.saturating_sub(1) / 2 - self.tested_pairs.len()) as u64;
        let is_bad = |node: &CheckedNode| matches!(node.status, NodeStatus::Slow | NodeStatus::Failed);
        report.passed =
            !self.has_fleet_fault && report.fabric != Verdict::Failed && !report.nodes.iter().any(is_bad);
        let fleet = report.fleet.clone();
        let event =
            CheckEvent::Finished { hosts: self.hosts, report: self.report.into(), is_void: self.is_void };
        self.control.send(Event::Check { fleet, event });
    }
}
