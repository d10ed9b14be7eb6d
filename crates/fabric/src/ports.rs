//! Which of a host's RDMA ports are its fabric. Others may serve storage or management, or be unplugged.

use fabrun_protocol::cloud::Fabric;
use fabrun_protocol::hardware::RdmaPort;

pub fn kind(ports: &[RdmaPort]) -> Option<Fabric> {
    on_fabric(ports).first().map(|port| port.kind)
}

/// Of the active ports, those of one kind and rate that carry the most together. There are none if the
/// fabric is [`down`], whatever else is up.
pub fn on_fabric(ports: &[RdmaPort]) -> Vec<&RdmaPort> {
    if down(ports).is_empty() { best_active(ports) } else { Vec::new() }
}

/// EFA always wins, and InfiniBand counts double, since a host may have Ethernet ports that were never
/// set up for RoCE.
fn best_active(ports: &[RdmaPort]) -> Vec<&RdmaPort> {
    let active = || ports.iter().filter(|port| port.is_active && !port.is_management);
    let like = |one: &RdmaPort| -> Vec<_> {
        active()
            .filter(|port| port.kind == one.kind && (port.gbps.is_none() || port.gbps == one.gbps))
            .collect()
    };
    let capacity = |group: &Vec<&RdmaPort>| {
        let gbps: u64 = group.iter().map(|port| port.gbps.map_or(1, |rate| rate as u64)).sum();
        let (kind, fastest) = (group[0].kind, group[0].gbps.map(|rate| rate as u64));
        let is_infiniband = kind == Fabric::Infiniband;
        (kind == Fabric::Efa, gbps << u8::from(is_infiniband), is_infiniband, fastest)
    };
    let mut kinds = Vec::from_iter(active());
    kinds.dedup_by_key(|port| (port.kind, port.gbps));
    kinds.into_iter().map(like).max_by_key(capacity).unwrap_or_default()
}

/// The inactive ports that would outweigh the active ones, which then serve management or storage. They go
/// by their number, since a port that is down has no rate. A card's unplugged second port is not enough.
pub fn down(ports: &[RdmaPort]) -> Vec<&RdmaPort> {
    let up = best_active(ports);
    let Some(up_kind) = up.first().map(|port| port.kind).filter(|kind| *kind != Fabric::Efa) else {
        return Vec::new();
    };
    let of_kind = |kind| -> Vec<_> {
        let idle = ports.iter().filter(|port| !port.is_active && !port.is_management && !port.is_virtual);
        idle.filter(|port| port.kind == kind).collect()
    };
    let outweighs = |idle: &Vec<&RdmaPort>| match idle[..] {
        [] => false,
        [only] if only.state.contains("Disabled") => false,
        // Ordinary hosts have up to a handful of Ethernet ports to spare.
        [first, ..] if first.kind == Fabric::Roce => idle.len() >= 8.max(2 * up.len()),
        _ if up_kind == Fabric::Roce => idle.len() > up.len() || up.len() == 1,
        _ => idle.len() >= 4.max(2 * up.len()),
    };
    let kinds = [Fabric::Efa, Fabric::Infiniband, Fabric::Roce];
    kinds.into_iter().map(of_kind).find(outweighs).unwrap_or_default()
}

/// Most Ethernet cards from NVIDIA show as RoCE, whether or not the network was built for it.
pub fn may_be_plain_ethernet(ports: &[RdmaPort]) -> bool {
    matches!(on_fabric(ports)[..], [only] if only.kind == Fabric::Roce)
}

/// Such as `8 x InfiniBand at 400 Gb/s`.
pub fn describe(ports: &[RdmaPort]) -> Option<String> {
    let used = on_fabric(ports);
    let rate = used.first()?.gbps.map(|rate| format!(" at {rate} Gb/s")).unwrap_or_default();
    Some(format!("{} x {}{rate}", used.len(), used[0].kind))
}

/// Sent and received; `None` where there is no such counter.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Traffic {
    pub bytes: Option<u64>,
    pub packets: Option<u64>,
}

impl Traffic {
    /// Of these devices, since boot.
    pub fn of(ports: &[RdmaPort], devices: &[String]) -> Self {
        let sum = |counters: fn(&RdmaPort) -> [Option<u64>; 2]| {
            let chosen = ports.iter().filter(|port| devices.contains(&port.device));
            chosen.flat_map(counters).flatten().reduce(u64::saturating_add)
        };
        Self {
            bytes: sum(|port| [port.sent_bytes, port.received_bytes]),
            packets: sum(|port| [port.sent_packets, port.received_packets]),
        }
    }

    pub fn since(self, before: Self) -> Self {
        let rise = |now: Option<u64>, before: Option<u64>| Some(now?.saturating_sub(before?));
        Self { bytes: rise(self.bytes, before.bytes), packets: rise(self.packets, before.packets) }
    }
}

/// The error counters that are higher in `after`, as in `mlx5_0 symbol_error +3`.
pub fn new_errors(before: &[RdmaPort], after: &[RdmaPort]) -> Vec<String> {
    let rises = |port: &RdmaPort| {
        let earlier =
            before.iter().find(|earlier| (&earlier.device, earlier.port) == (&port.device, port.port))?;
        let rise = |(name, count): (&String, &u64)| {
            let rise = count.saturating_sub(earlier.errors.get(name).copied().unwrap_or(0));
            (rise > 0).then(|| format!("{} {name} +{rise}", port.device))
        };
        Some(port.errors.iter().filter_map(rise).collect::<Vec<_>>())
    };
    on_fabric(after).into_iter().filter_map(rises).flatten().collect()
}
