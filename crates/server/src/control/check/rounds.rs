//! The all-reduce: between pairs, round by round, and then over all the good nodes together.

use std::cmp::Ordering;

use fabrun_fabric::lines::printable;
use fabrun_fabric::machines::{self, Machine, PASSING_SHARE};
use fabrun_fabric::pairing::{NodeResult, PairTests};
use fabrun_fabric::{bandwidth, bench, diagnosis, size, some_of};
use fabrun_protocol::bench::{BenchResult, BenchRow};
use fabrun_protocol::check::{Method, NodeStatus, PairResult};
use fabrun_protocol::evidence::Diagnosis;
use futures_util::future::join_all;

use super::findings::Observations;
use super::gang::{Gang, Member, Output};
use super::inspection::Inspection;
use super::programs;

/// The share of the better pairs' bandwidth that a pair must reach. NCCL's is steady, and one slow NIC
/// in eight must show. What CPUs and TCP do varies with whatever else the hosts are doing.
const SHARE_WITH_NCCL: f64 = 0.8;
const SHARE_WITHOUT: f64 = 0.4;

struct Trial<'a> {
    gang: &'a Gang,
    method: Method,
    /// Unset without NCCL, since only its results have published figures.
    machine: Option<&'static Machine>,
}

struct Outcome {
    result: Result<BenchResult, String>,
    output: String,
}

impl Outcome {
    /// At the largest size, which a short burst at full speed cannot flatter.
    fn busbw(&self) -> Option<f64> {
        Some(self.result.as_ref().ok()?.rows.last()?.busbw)
    }

    fn diagnosis(&self) -> Option<Diagnosis> {
        let found = self.result.is_err().then(|| diagnosis::of_text("", self.output.as_bytes()));
        found.filter(|found| found.blames.is_some())
    }
}

impl Trial<'_> {
    /// The smallest size that has a published figure, since that takes the least time and memory.
    fn figure(&self, nodes: usize) -> Option<&'static machines::Figure> {
        self.machine?.figures_for("all_reduce", nodes as u32).next()
    }

    async fn run(&self, nodes: &[usize]) -> Outcome {
        let members: Vec<&Member> = nodes.iter().map(|node| &self.gang.members[node]).collect();
        let gpu_bytes = self.figure(nodes.len()).map_or(programs::USUAL_GPU_BYTES, |figure| figure.bytes());
        // The pairs have shown each node's transport, and a large gang would log without end.
        let nccl_level = if nodes.len() > 2 { "WARN" } else { "INFO" };
        let scripts = programs::test(self.method, &members, gpu_bytes, nccl_level);
        let runs = members.iter().zip(&scripts).map(|(member, script)| member.run(script, programs::TIMEOUT));
        let outputs = join_all(runs).await;
        let output = outputs.iter().map(|output| output.text.as_str()).collect::<Vec<_>>().join("\n");
        let ranks = members.iter().map(|member| programs::ranks_on(self.method, member)).sum();
        let result = self.read(&outputs, ranks).map(|result| {
            let mut result = BenchResult {
                ranks: Some(ranks),
                nodes: Some(nodes.len() as u32),
                hosts: members.iter().map(|member| member.placed.name.clone()).collect(),
                machine: self.machine.map(|machine| machine.name.clone()),
                ..result
            };
            result.published = self.machine.and_then(|machine| machine.share(&result));
            result
        });
        let mut outcome = Outcome { result, output };
        if let (Some(found), Err(why)) = (outcome.diagnosis(), &mut outcome.result) {
            *why = format!("{}: {}", found.cause, found.evidence.first().unwrap_or(why));
        }
        outcome
    }

    fn read(&self, outputs: &[Output], ranks: u32) -> Result<BenchResult, String> {
        let result = match self.method {
            Method::Tcp => slower_stream(outputs),
            _ => bench::from_text(&outputs[0].text).into_iter().next(),
        };
        if let Some(wrong) = result.as_ref().and_then(|result| result.wrong).filter(|wrong| *wrong > 0) {
            return Err(format!("{wrong} values of the sum came out wrong"));
        }
        if let Some(Output { text, failure: Some(failure) }) =
            outputs.iter().find(|output| output.failure.is_some())
        {
            let last =
                text.lines().rfind(|line| line.contains(char::is_alphabetic) && !line.contains("NCCL INFO"));
            let after = last.map(|line| format!(", after: {}", printable(line.as_bytes())));
            return Err(format!("{failure}{}", after.unwrap_or_default()));
        }
        match result.ok_or("it printed no result")? {
            // A build without MPI runs each rank alone, and looks very fast.
            BenchResult { ranks: Some(own), .. } if self.method == Method::NcclTests && own != ranks => {
                Err(format!("the world had {own} ranks, and should have had {ranks}"))
            }
            result => Ok(result),
        }
    }
}

fn slower_stream(outputs: &[Output]) -> Option<BenchResult> {
    let row = |output: &Output| {
        let (bytes, microseconds) = output.text.lines().last()?.split_once(' ')?;
        let (bytes, microseconds): (u64, f64) = (bytes.parse().ok()?, microseconds.parse().ok()?);
        let rate = bytes as f64 / microseconds / 1000.0;
        // A stream has no message size, so the row is for a gigabyte at that rate.
        let microseconds = f64::from(1 << 30) / rate.max(1e-9) / 1000.0;
        Some(BenchRow { bytes: 1 << 30, microseconds, algbw: rate, busbw: rate, in_place_busbw: None })
    };
    let rows: Vec<_> = outputs.iter().map(row).collect::<Option<_>>()?;
    let row = rows.into_iter().min_by(|first, second| first.busbw.total_cmp(&second.busbw))?;
    Some(BenchResult {
        collective: "tcp".into(),
        peak_busbw: row.busbw,
        rows: vec![row],
        ..Default::default()
    })
}

impl Inspection {
    pub async fn measure(&mut self, gang: &Gang) {
        let Some(method) = self.choose_method(gang).await else { return };
        let trial = Trial { gang, method, machine: self.machine(gang).filter(|_| method.uses_nccl()) };
        self.report.method = Some(method);
        let mut observed = Observations::new(self);
        if self.remaining.len() > 1 {
            self.test_pairs(&trial, &mut observed).await;
        }
        let mut good = self.remaining.clone();
        good.retain(|node| self.report.nodes[*node].status != NodeStatus::Slow);
        let has_more_to_show = match good.len() {
            0 | 2 => false,
            1 => method.uses_nccl(),
            _ => method != Method::Tcp,
        };
        if has_more_to_show && !self.has_fleet_fault {
            self.test_together(&trial, &good).await;
        }
        if method.uses_nccl() {
            self.judge_transports(gang, trial.machine, observed).await;
        } else {
            self.look_for_verbs(gang).await;
        }
    }

    /// The best method that every node has.
    async fn choose_method(&mut self, gang: &Gang) -> Option<Method> {
        let members: Vec<_> = self.remaining.iter().map(|node| (*node, &gang.members[node])).collect();
        let asked = self.request.method;
        let has_gpus = members.iter().all(|(_, member)| !member.placed.gpus.is_empty());
        if members.is_empty() || asked == Some(Method::Tcp) {
            return asked.filter(|_| members.len() > 1);
        }
        self.announce("which libraries the nodes have");
        let script = programs::detect();
        let outputs =
            join_all(members.iter().map(|(_, member)| member.run(&script, programs::TIMEOUT))).await;
        let has = |output: &Output, method: Method| {
            method == Method::Tcp || output.text.lines().any(|line| line == format!("method {method}"))
        };
        let lacking = |method| {
            let tested = members.iter().zip(&outputs);
            tested.filter(move |(_, output)| !has(output, method)).map(|((node, _), _)| *node)
        };
        // The same PyTorch works on other nodes, so it is this node's GPUs that do not.
        let is_broken = |output: &Output| output.text.lines().any(|line| line == "no-cuda");
        if has_gpus
            && asked.is_none_or(Method::uses_nccl)
            && outputs.iter().any(|output| has(output, Method::Pytorch))
        {
            for ((node, _), _) in members.iter().zip(&outputs).filter(|(_, output)| is_broken(output)) {
                let fault = "PyTorch cannot use its GPUs, as it can on other nodes";
                self.single_out(*node, NodeStatus::Failed, fault.into());
            }
        }
        let is_usable = |method: &Method| {
            (has_gpus || !method.uses_nccl()) && lacking(*method).all(|node| !self.remaining.contains(&node))
        };
        let is_allowed = |method: &Method| asked.is_none_or(|asked| asked == *method);
        let method = Method::ALL.into_iter().filter(is_allowed).find(is_usable);
        if let (None, Some(asked)) = (method, asked) {
            let lacks = if has_gpus || !asked.uses_nccl() {
                some_of(lacking(asked).map(|node| self.name(node)))
            } else {
                "hosts with no GPU".into()
            };
            let fix = "name an image or a task that has it";
            self.fail(format!("the method `{asked}` cannot run on {lacks}; {fix}"));
        } else if has_gpus && asked.is_none() && method.is_some_and(|method| !method.uses_nccl()) {
            let why = if outputs.iter().any(is_broken) {
                "PyTorch cannot use them"
            } else {
                "neither PyTorch with CUDA nor nccl-tests is on every node"
            };
            let fix = "name training's image with --image, or its task with -f";
            self.note(format!("the GPUs were not tested, because {why}; {fix}"));
        }
        method.filter(|method| method.uses_nccl() || self.remaining.len() > 1)
    }

    fn machine(&self, gang: &Gang) -> Option<&'static Machine> {
        let node = self.remaining.first()?;
        let machine = machines::of_host(self.inventory(*node)?, self.instance_types[*node].as_deref());
        // A figure is for the whole machine, with all its NICs.
        machine.filter(|machine| {
            gang.placement.fabric.filter(|kind| kind.is_rdma()) == machine.fabric
                && gang.members[node].placed.rdma_devices.len() >= machine.nics as usize
        })
    }

    async fn test_pairs(&mut self, trial: &Trial<'_>, observed: &mut Observations) {
        let nodes = self.remaining.clone();
        let kind = |node: &usize| {
            trial.gang.members[node].placed.gpus.iter().map(|gpu| &gpu.name).collect::<Vec<_>>()
        };
        let share = if !trial.method.uses_nccl() {
            SHARE_WITHOUT
        } else if nodes.iter().all(|node| kind(node) == kind(&nodes[0])) {
            SHARE_WITH_NCCL
        } else {
            self.note("the nodes have different GPUs, so their bandwidths were not compared");
            0.0
        };
        let floor = trial.figure(2).map_or(0.0, |figure| figure.busbw * PASSING_SHARE);
        let (mut tests, mut outcomes) = (PairTests::new(nodes.len(), floor, share), Vec::new());
        while let pairs @ [_, ..] = &tests.next_round()[..] {
            let round = tests.rounds;
            self.announce(format!("pairs with {}: round {round}, {} at once", trial.method, pairs.len()));
            let measurements =
                pairs.iter().map(|pair| async { trial.run(&pair.map(|position| nodes[position])).await });
            for (positions, mut outcome) in pairs.iter().zip(join_all(measurements).await) {
                let pair = positions.map(|position| nodes[position]);
                observed.read_nccl_log(trial.gang, &pair, &outcome.output);
                tests.record(*positions, outcome.busbw());
                self.tested_pairs.insert(pair);
                let hosts = pair.map(|node| self.name(node).to_owned());
                let error = outcome.result.clone().err();
                let instances = pair.map(|node| self.report.nodes[node].instance);
                self.report.pairs.push(PairResult { round, hosts, instances, busbw: outcome.busbw(), error });
                self.report.diagnosis = self.report.diagnosis.take().or_else(|| outcome.diagnosis());
                outcome.output.clear();
                outcomes.push((pair, outcome));
            }
        }
        self.report.rounds = tests.rounds;
        self.judge_pairs(trial, &nodes, &tests, outcomes);
    }

    fn judge_pairs(
        &mut self,
        trial: &Trial<'_>,
        nodes: &[usize],
        tests: &PairTests,
        outcomes: Vec<([usize; 2], Outcome)>,
    ) {
        let (results, bar) = (tests.results(), tests.bar());
        let has_good_nodes = results.contains(&NodeResult::Good);
        let baseline = match (trial.figure(2), tests.usual()) {
            (Some(figure), _) if figure.busbw * PASSING_SHARE >= bar => {
                format!("the published figure at {} is {}", size(figure.bytes()), bandwidth(figure.busbw))
            }
            (_, usual) => format!("good pairs reach {}", bandwidth(usual.unwrap_or(0.0))),
        };
        let tell = |outcome: &Outcome, partner: &str| match (&outcome.result, outcome.busbw()) {
            (Err(why), _) => format!("with {partner}, {why}"),
            (_, busbw) => format!("{} with {partner}", bandwidth(busbw.unwrap_or(0.0))),
        };
        for (node, judged) in nodes.iter().copied().zip(&results) {
            let own: Vec<_> = outcomes.iter().filter(|(pair, _)| pair.contains(&node)).collect();
            let best = own.iter().filter_map(|(_, outcome)| outcome.busbw()).reduce(f64::max);
            let mut told = Vec::new();
            for (pair, outcome) in &own {
                // A pair may meet twice, and the same result is told once.
                let result = tell(outcome, self.name(if pair[0] == node { pair[1] } else { pair[0] }));
                told.retain(|earlier| *earlier != result);
                told.push(result);
            }
            let (status, evidence) = match best {
                Some(_) if *judged == NodeResult::Good => (NodeStatus::Ok, told.join("; ")),
                Some(_) => (NodeStatus::Slow, format!("{}, where {baseline}", told.join("; "))),
                None => (NodeStatus::Failed, told.last().cloned().unwrap_or_default()),
            };
            self.report.nodes[node].busbw = best;
            match judged {
                NodeResult::SingledOut => self.single_out(node, status, evidence),
                NodeResult::Untested => {}
                // With good nodes in the fleet, it was only never paired with one.
                NodeResult::Suspect if has_good_nodes => {
                    let doubt = "too few good nodes were there to tell whose fault that is";
                    self.add_evidence(node, format!("{evidence}; {doubt}"));
                    self.remaining.retain(|other| *other != node);
                }
                NodeResult::Good | NodeResult::Suspect => {
                    self.report.nodes[node].status = status;
                    self.add_evidence(node, evidence);
                }
            }
        }
        if !has_good_nodes {
            let example =
                format!("{}: {}", self.name(nodes[0]), self.report.nodes[nodes[0]].evidence.join("; "));
            self.fail(format!("no pair passed, so no node can be singled out. {example}"));
        }
        let is_between_good =
            |pair: &[usize; 2]| pair.iter().all(|node| self.report.nodes[*node].status == NodeStatus::Ok);
        let failed =
            outcomes.iter().filter(|(pair, outcome)| outcome.result.is_err() && is_between_good(pair));
        let failed: Vec<_> = failed
            .map(|(pair, outcome)| format!("{} {}", self.name(pair[0]), tell(outcome, self.name(pair[1]))))
            .collect();
        if !failed.is_empty() {
            self.note(format!("a test failed between nodes that passed others: {}", some_of(failed)));
        }
        // The middle of the good pairs stands for the fleet, or of the slow ones if there are no others.
        let least = if has_good_nodes { bar } else { 0.0 };
        let mut measured = Vec::from_iter(outcomes.into_iter().map(|(_, outcome)| outcome));
        measured.retain(|outcome| outcome.busbw() >= Some(least));
        measured
            .sort_by(|first, second| first.busbw().partial_cmp(&second.busbw()).unwrap_or(Ordering::Equal));
        let middle = measured.get(measured.len() / 2);
        self.report.results.extend(middle.and_then(|outcome| outcome.result.clone().ok()));
    }

    async fn test_together(&mut self, trial: &Trial<'_>, nodes: &[usize]) {
        let gang = fabrun_plan::count(nodes.len(), "node");
        self.announce(format!("{gang} together with {}", trial.method));
        let outcome = trial.run(nodes).await;
        self.report.rounds += 1;
        self.report.diagnosis = outcome.diagnosis().or(self.report.diagnosis.take());
        match outcome.result {
            Ok(result) => {
                if let Some(share) = result.published.as_ref().filter(|share| share.share < PASSING_SHARE) {
                    let (own, published) = (bandwidth(share.busbw), bandwidth(share.published_busbw));
                    self.fail(format!(
                        "{gang} together reach {own}, and the published figure is {published}"
                    ));
                }
                self.report.results.push(result);
            }
            Err(why) => self.fail(format!("the all-reduce over {gang} failed: {why}")),
        }
    }
}
