//! Chooses the address at which each host of a gang is reached by the others.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::net::{IpAddr, Ipv4Addr};

use fabrun_protocol::evidence::Setting;
use fabrun_protocol::inventory::{InterfaceAddress, Inventory};
use fabrun_protocol::job::MPI_TCP_EXCLUDE;
use fabrun_protocol::placement::PlacedNode;
use fabrun_spec::Problem;
use ipnet::IpNet;

/// Bridges and tunnels that every host has with the same or an unroutable address.
const HOST_ONLY_INTERFACES: [&str; 8] =
    ["docker", "br-", "virbr", "veth", "cni", "podman", "lxdbr", "nodelocaldns"];
/// Open MPI's own default, which a list replaces.
const MPI_EXCLUDES: &str = "127.0.0.1/8,sppp";

pub struct Member<'a> {
    pub inventory: &'a Inventory,
    pub internal_ip: Option<IpAddr>,
}

/// Checks that the host has the address that its fleet file gives it.
pub fn check(member: &Member<'_>, network: Option<IpNet>) -> Result<(), Problem> {
    let has = |wanted: &dyn Fn(IpAddr) -> bool| {
        member.inventory.addresses.iter().any(|entry| wanted(entry.address.addr()))
    };
    let missing = match (member.internal_ip, network) {
        (Some(address), _) if !address.is_loopback() && !has(&|held| held == address) => {
            format!("does not have its `internal_ip` {address}")
        }
        (None, Some(network)) if !has(&|held| network.contains(&held)) => {
            format!("has no address in `network` {network}")
        }
        _ => return Ok(()),
    };
    let own: Vec<_> = member.inventory.addresses.iter().map(|entry| entry.address.to_string()).collect();
    let message = format!("{missing}; it has {}", own.join(", "));
    Err(Problem::new(message, "correct the fleet file and apply it again"))
}

/// An address and its interface for each member. What the fleet file says wins; after that, a private
/// network that all the members share; after that, the address that SSH reached. A network on which a
/// member did not answer comes last.
pub fn choose(members: &[Member<'_>], network: Option<IpNet>) -> Vec<(IpAddr, Option<String>)> {
    let (mut hosts_in_network, mut hosts_with_address) = (HashMap::new(), HashMap::new());
    for member in members {
        for network in HashSet::<_>::from_iter(usable(member.inventory).map(|entry| entry.address.trunc())) {
            *hosts_in_network.entry(network).or_insert(0) += 1;
        }
        for own in usable(member.inventory) {
            *hosts_with_address.entry(own.address.addr()).or_insert(0) += 1;
        }
    }
    let dead = dead_networks(members);
    let best = |member: &Member<'_>| {
        let unique = usable(member.inventory).filter(|entry| hosts_with_address[&entry.address.addr()] == 1);
        let ranked = unique.min_by_key(|entry| {
            let address = entry.address.addr();
            let shared = hosts_in_network[&entry.address.trunc()] == members.len();
            let reached_by_ssh = member.inventory.ssh_address == Some(address);
            (
                dead.contains(&entry.address.trunc()),
                !(shared && is_private(address)),
                !reached_by_ssh,
                !is_private(address),
                address.is_ipv6(),
                entry.address.trunc(),
            )
        });
        ranked.map(|entry| entry.address.addr())
    };
    members
        .iter()
        .map(|member| {
            let own = &member.inventory.addresses;
            let in_network = || {
                own.iter()
                    .map(|entry| entry.address.addr())
                    .find(|address| network.is_some_and(|n| n.contains(address)))
            };
            let address = member
                .internal_ip
                .or_else(in_network)
                .or_else(|| best(member))
                .or(member.inventory.ssh_address)
                .unwrap_or(Ipv4Addr::LOCALHOST.into());
            let interface = own.iter().find(|entry| {
                entry.address.addr() == address || (address.is_loopback() && entry.address.contains(&address))
            });
            (address, interface.map(|entry| entry.interface.clone()))
        })
        .collect()
}

/// The networks on which some member did not answer.
fn dead_networks(members: &[Member<'_>]) -> HashSet<IpNet> {
    let unanswered: HashSet<_> = members.iter().flat_map(|member| &member.inventory.unreachable).collect();
    let all = members.iter().flat_map(|member| usable(member.inventory));
    all.filter(|entry| unanswered.contains(&entry.address.addr()))
        .map(|entry| entry.address.trunc())
        .collect()
}

/// Open MPI's TCP uses every interface, and hangs on one that does not lead to the peer. Only those are
/// taken from it, so it still spreads its traffic over the others.
pub fn steer_mpi(nodes: &mut [PlacedNode], members: &[Member<'_>]) {
    let (dead, mut holders) = (dead_networks(members), HashMap::new());
    for own in members.iter().flat_map(|member| &member.inventory.addresses) {
        *holders.entry(own.address.addr()).or_insert(0) += 1;
    }
    let misleading = |(node, member): (&PlacedNode, &Member<'_>)| {
        let all = member.inventory.addresses.iter();
        all.filter(|entry| entry.address.addr().is_ipv4() && !entry.address.addr().is_loopback())
            .filter(|entry| {
                holders[&entry.address.addr()] > 1
                    || dead.contains(&entry.address.trunc())
                    || is_host_only(&entry.interface)
            })
            .map(|entry| entry.interface.clone())
            // Open MPI takes each name for a prefix.
            .filter(|name| node.interface.as_ref().is_none_or(|chosen| !chosen.starts_with(name)))
            .collect::<BTreeSet<_>>()
    };
    let lists: Vec<_> = nodes.iter().zip(members).map(misleading).collect();
    if nodes.len() == 1 || lists.iter().all(BTreeSet::is_empty) {
        return;
    }
    // Every node gets one, since mpirun may start on any.
    for (node, names) in nodes.iter_mut().zip(lists) {
        node.settings.push(Setting {
            name: MPI_TCP_EXCLUDE.into(),
            value: Vec::from_iter([MPI_EXCLUDES.to_owned()].into_iter().chain(names)).join(","),
            why: "Open MPI's TCP would hang on interfaces that do not lead to the other nodes".into(),
        });
    }
}

/// The addresses of `peer` that `host` should try, which is none unless there is a choice to make.
pub fn worth_trying(host: &Inventory, peer: &Inventory) -> Vec<IpAddr> {
    let is_foreign = |address: &IpAddr| host.addresses.iter().all(|entry| entry.address.addr() != *address);
    let offered: Vec<_> = usable(peer).map(|entry| entry.address.addr()).filter(is_foreign).collect();
    if offered.len() > 1 { offered } else { Vec::new() }
}

fn usable(inventory: &Inventory) -> impl Iterator<Item = &InterfaceAddress> {
    inventory.addresses.iter().filter(|entry| {
        let link_local = match entry.address.addr() {
            IpAddr::V4(address) => address.is_link_local(),
            IpAddr::V6(address) => address.is_unicast_link_local(),
        };
        !link_local && !entry.address.addr().is_loopback() && !is_host_only(&entry.interface)
    })
}

fn is_host_only(interface: &str) -> bool {
    HOST_ONLY_INTERFACES.iter().any(|prefix| interface.starts_with(prefix))
}

fn is_private(address: IpAddr) -> bool {
    matches!(address, IpAddr::V4(address) if address.is_private())
}
