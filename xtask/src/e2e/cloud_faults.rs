//! Interrupts or fails each cloud call of a fleet's life in turn. The cluster must be whole or absent.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use xtask::clouds::{Clouds, Fault};

use crate::lab::instances::SharedHost;
use crate::lab::{Host, Lab};

super::tests![each_call_meets_one_fault, each_call_meets_every_fault];

/// A trial mostly waits, so several run at once.
const AT_ONCE: usize = 8;
/// Each takes the server's process id.
const FAULTS: [fn(u32) -> Fault; 4] =
    [Fault::KillBefore, Fault::KillAfter, |_| Fault::Denied, |_| Fault::AnswerLost];

struct Case<'a> {
    lab: &'a Lab,
    host: &'a Host,
    backend: &'a str,
    choice: &'a str,
    whole: Vec<&'a str>,
}

/// The name of a call, how many of that name come before it, and its fault.
type Trial = (String, usize, fn(u32) -> Fault);

struct Life {
    calls: Vec<String>,
    was_hit: bool,
    was_whole: bool,
}

impl Case<'_> {
    /// Applies the fleet and deletes it.
    fn live(&self, trial: Option<Trial>) -> Life {
        let machines = SharedHost::new(self.host);
        let started = machines.started.clone();
        let clouds = Clouds::with(machines);
        clouds.world().shared.page_size = 50;
        let user = clouds.admit(xtask::user::User::new(self.lab.folder.join("fabrun")), self.backend, "");
        user.run(&["fleet"]).exits(0);
        let was_hit = Arc::new(AtomicBool::new(false));
        let trial = trial.map(|(name, earlier, fault)| (name, earlier, fault(user.server_pid())));
        if let Some((name, earlier, fault)) = trial.clone() {
            let (mut seen, was_hit) = (0, was_hit.clone());
            clouds.world().faults = Box::new(move |call| {
                seen += usize::from(call.name == name);
                (seen > earlier && !was_hit.swap(true, Ordering::Relaxed)).then_some(fault)
            });
        }
        let applied =
            user.fleet(&format!("nodes: 2\nplacement: cluster\ncheck: false\n{}", self.choice), &[]);
        let was_whole = applied.code == Some(0);
        let context = format!("{trial:?}\n{}{}", applied.stdout, applied.stderr);
        if was_whole {
            assert_eq!(clouds.made(), self.whole, "{context}");
            assert_eq!(applied.stdout.matches(" idle ").count(), 2, "{context}");
            user.run(&["delete", "-y", "-f", "fleet.yml"]).exits(0);
        } else {
            // Only a refusal may cost the cluster.
            assert!(
                matches!(trial, Some((.., Fault::Denied))) && applied.stderr.contains("was denied"),
                "{context}"
            );
        }
        assert_eq!(clouds.made(), [""; 0], "{context}");
        assert!(started.load(Ordering::Relaxed) <= 2, "{context}");
        let calls = clouds.world().calls.iter().map(|call| call.name.clone()).collect();
        Life { calls, was_hit: was_hit.load(Ordering::Relaxed), was_whole }
    }

    /// If `faults` is fewer than there are, successive calls rotate through them.
    fn try_every_call(&self, faults: usize) {
        let calls = self.live(None).calls;
        let earlier = |index: usize| calls[..index].iter().filter(|name| **name == calls[index]).count();
        let trials = (0..calls.len())
            .flat_map(|index| (index..index + faults).map(move |turn| (index, FAULTS[turn % FAULTS.len()])))
            .map(|(index, fault)| (calls[index].clone(), earlier(index), fault));
        let trials = Mutex::new(trials.collect::<Vec<_>>());
        let [hit, whole] = [0, 0].map(AtomicUsize::new);
        std::thread::scope(|scope| {
            for _ in 0..AT_ONCE {
                scope.spawn(|| {
                    while let Some(trial) = { trials.lock().unwrap().pop() } {
                        let (is_first, life) = (trial.1 == 0, self.live(Some(trial)));
                        // How often a call is polled may differ between two lives.
                        assert!(life.was_hit || !is_first);
                        hit.fetch_add(life.was_hit.into(), Ordering::Relaxed);
                        whole.fetch_add((life.was_hit && life.was_whole).into(), Ordering::Relaxed);
                    }
                });
            }
        });
        let (hit, whole) = (hit.into_inner(), whole.into_inner());
        println!("{} calls, {hit} faults: {whole} whole clusters, {} none", calls.len(), hit - whole);
    }
}

fn each_call_meets_one_fault(lab: &Lab) {
    on_aws(lab, 1);
    on_gcp(lab, 1);
}

fn each_call_meets_every_fault(lab: &Lab) {
    on_aws(lab, FAULTS.len());
    on_gcp(lab, FAULTS.len());
}

fn on_aws(lab: &Lab, faults: usize) {
    let whole = vec!["address", "address", "group", "instance", "instance", "placement"];
    let choice = "regions: [us-east-1]\nresources: {gpu: 'H100:8'}";
    Case { lab, host: &SharedHost::boot(lab), backend: "aws", choice, whole }.try_every_call(faults);
}

fn on_gcp(lab: &Lab, faults: usize) {
    let counts = [("firewall", 4), ("instance", 2), ("network", 2), ("placement", 1), ("subnetwork", 9)];
    let whole = counts.into_iter().flat_map(|(kind, count)| [kind].repeat(count)).collect();
    Case { lab, host: &SharedHost::boot(lab), backend: "gcp", choice: "resources: {gpu: '8:b200'}", whole }
        .try_every_call(faults);
}
