//! The variables with which a user or a site narrows what NCCL uses.

use fabrun_protocol::cloud::Fabric;

pub const HCA: &str = "NCCL_IB_HCA";
const SOCKET: &str = "NCCL_NET=Socket";
const NO_IB: &str = "NCCL_IB_DISABLE=1";

/// Those whose values are taken from NCCL's log.
pub(super) const NOTED: [&str; 6] =
    [HCA, "NCCL_NET", "NCCL_IB_DISABLE", "NCCL_SHM_DISABLE", "NCCL_NVLS_ENABLE", "NCCL_NET_GDR_LEVEL"];

/// The settings that turn RDMA off, of those that `value_of` gives.
pub fn turning_rdma_off<'a>(value_of: impl Fn(&str) -> Option<&'a str>) -> Vec<String> {
    let is_set = |setting: &&str| {
        let (name, value) = setting.split_once('=').expect("each has a value");
        value_of(name).is_some_and(|set| set.trim().eq_ignore_ascii_case(value))
    };
    [SOCKET, NO_IB].into_iter().filter(is_set).map(str::to_owned).collect()
}

/// The settings that ask for TCP on this fabric. A plugin such as EFA's takes no notice of `NCCL_IB_DISABLE`.
pub fn asking_for_tcp(fabric: Fabric) -> Vec<String> {
    let uses_verbs = matches!(fabric, Fabric::Infiniband | Fabric::Roce);
    [SOCKET].into_iter().chain(uses_verbs.then_some(NO_IB)).map(str::to_owned).collect()
}

/// Whether this value of `NCCL_IB_HCA` lets NCCL use a device. Names are prefixes unless `=` leads them,
/// and `^` excludes.
pub fn hca_allows(value: &str, device: &str) -> bool {
    let (excludes, list) = value.strip_prefix('^').map_or((false, value), |rest| (true, rest));
    let (is_exact, list) = list.strip_prefix('=').map_or((false, list), |rest| (true, rest));
    let mut names = list.split(',').filter_map(|item| item.split(':').next()).filter(|name| !name.is_empty());
    list.is_empty() || names.any(|name| name == device || (!is_exact && device.starts_with(name))) != excludes
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_list_takes_prefixes_unless_it_is_exact(listed in prop::collection::vec(0..12u8, 1..5), device in 0..12u8) {
            let list: Vec<_> = listed.iter().map(|number| format!("mlx5_{number}:1")).collect();
            let allows = |lead: &str| hca_allows(&format!("{lead}{}", list.join(",")), &format!("mlx5_{device}"));
            let is_listed = listed.contains(&device);
            prop_assert_eq!((allows("="), allows("^=")), (is_listed, !is_listed));
            prop_assert_eq!(allows(""), is_listed || (device >= 10 && listed.contains(&1)));
        }
    }
}
