//! Looks at a Linux machine.

use std::time::Duration;

use fabrun_fabric::{findings, machines, ports};
use fabrun_host::inventory::{self, pci, rdma, verbs};

use super::Host;
use crate::job::{Job, Kind};
use crate::source::{Place, SourceFile};
use crate::target::Target;
use crate::text::Text;
use crate::trace::Tracer;

/// How long the ports' error counters are watched.
const WATCH: Duration = Duration::from_secs(1);

/// The host, with this process's own variables as a job's.
pub fn job(target: &Target) -> std::io::Result<Job> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let mut inventory = runtime.block_on(inventory::collect("/".as_ref(), &[]));
    // A hung `nvidia-smi` must not hold up the exit.
    runtime.shutdown_background();
    inventory.hardware.product = target.name.clone().or(inventory.hardware.product);
    let before = &inventory.hardware.rdma_ports;
    if !before.is_empty() {
        std::thread::sleep(WATCH);
    }
    let mut target = match machines::of_host(&inventory, None) {
        Some(machine) => Target::named(&machine.name).unwrap_or_default(),
        None => Target { fabric: ports::kind(before), lacks_rdma: before.is_empty(), ..target.clone() },
    };
    target.has_nvls.take_if(|_| inventory.gpus.is_empty());
    let host = Host {
        findings: findings::of_fleet(&[findings::Host { inventory: &inventory, offer: None }]).concat(),
        rising_errors: ports::new_errors(before, &rdma::ports()),
        missing_verbs: ports::kind(before).and_then(|_| verbs::missing()),
        bridges_with_acs: if inventory.gpus.is_empty() { Vec::new() } else { pci::bridges_with_acs() },
        inventory,
    };
    let place = Place::named("host");
    let mut tracer = Tracer::default();
    for (name, value) in std::env::vars_os() {
        tracer.state.environment.export(&name.to_string_lossy(), Text::new(&value.to_string_lossy(), &place));
    }
    if let Ok(file) = SourceFile::open("/etc/nccl.conf".into(), "/etc/nccl.conf".as_ref()) {
        tracer.state.environment.add_nccl_conf(&Text::of_file(&file));
    }
    tracer.run_job(|_| {});
    Ok(Job { host: Some(host), ..Job::new(Kind::Host, place, tracer.trace, &target) })
}
