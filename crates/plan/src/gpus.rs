//! Picks the GPUs that satisfy a `gpu` requirement.

use fabrun_protocol::inventory::GpuInfo;
use fabrun_spec::{Gigabytes, Gpu, Range, Vendor};

/// Drivers and kernels report less memory than a product is sold with: an L40S of 48 GB shows 45.
const REPORTED_SHARE: f64 = 0.92;

pub fn reaches(reported: Gigabytes, min: Option<Gigabytes>) -> bool {
    min.is_none_or(|min| reported.0 >= min.0 * REPORTED_SHARE)
}

pub fn within(reported: Option<Gigabytes>, range: Option<Range<Gigabytes>>) -> bool {
    range.is_none_or(|range| {
        reported
            .is_some_and(|size| reaches(size, range.min) && range.max.is_none_or(|max| size.0 <= max.0 + 0.5))
    })
}

fn matches(wanted: &Gpu, gpu: &GpuInfo) -> bool {
    wanted.vendor.is_none_or(|vendor| vendor == Vendor::Nvidia)
        && wanted
            .name
            .as_ref()
            .is_none_or(|names| names.iter().any(|name| name.eq_ignore_ascii_case(&gpu.model())))
        && within(gpu.memory(), wanted.memory)
        && wanted.compute_capability.is_none_or(|min| gpu.compute_capability >= Some((min.0, min.1)))
}

/// An equal share of `available` for each of `nodes`, as large as `wanted` allows. Every placement asks
/// this of every host, so the shares are copied only as they are taken.
pub fn share<'a>(
    wanted: &Gpu,
    available: &'a [GpuInfo],
    nodes: usize,
) -> Option<impl Iterator<Item = Vec<GpuInfo>> + use<'a>> {
    let matching: Vec<_> = available.iter().filter(|gpu| matches(wanted, gpu)).collect();
    let most = (matching.len() / nodes).min(wanted.count.max.unwrap_or(u32::MAX) as usize);
    let least = wanted.count.min.unwrap_or(0) as usize;
    let total =
        |gpus: &[&GpuInfo]| gpus.iter().map(|gpu| Some(gpu.memory()?.0)).sum::<Option<f64>>().map(Gigabytes);
    let each = (least..=most).rev().find(|each| {
        *each == 0 || matching.chunks(*each).take(nodes).all(|gpus| within(total(gpus), wanted.total_memory))
    })?;
    Some((0..nodes).map(move |node| matching[node * each..][..each].iter().copied().cloned().collect()))
}

/// The GPUs that a `CUDA_VISIBLE_DEVICES` value names, by number or by the start of a UUID.
pub fn visible(gpus: &[GpuInfo], devices: Option<&str>) -> Vec<GpuInfo> {
    let named = |gpu: &GpuInfo, device: &str| {
        device.parse() == Ok(gpu.index) || (device.starts_with("GPU-") && gpu.uuid.starts_with(device))
    };
    let is_visible =
        |gpu: &&GpuInfo| devices.is_none_or(|list| list.split(',').any(|device| named(gpu, device.trim())));
    gpus.iter().filter(is_visible).cloned().collect()
}
