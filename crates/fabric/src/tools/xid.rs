//! The errors that NVIDIA's driver writes to the kernel's log.

use fabrun_protocol::hardware::{GpuHealth, Xid};

use crate::leading_number;
use crate::lines::printable;

const MAX_LINE_BYTES: usize = 240;

/// Reads `NVRM: Xid (PCI:0000:9b:00): 119, ...`.
pub fn parse(line: &str) -> Option<Xid> {
    let (bus, rest) = line.split_once("NVRM: Xid (")?.1.split_once("): ")?;
    Some(Xid {
        code: leading_number(rest.as_bytes())?,
        bus_id: printable(bus.trim_start_matches("PCI:").as_bytes()),
        line: printable(&line.as_bytes()[..line.len().min(MAX_LINE_BYTES)]),
    })
}

/// The latest of each kind for each GPU. A harmless one does not hide a fatal one of its number.
pub fn in_log(text: &str) -> Vec<Xid> {
    let mut xids: Vec<Xid> = Vec::new();
    for xid in text.lines().filter_map(parse) {
        xids.retain(|old| (old.code, &old.bus_id, remedy(old)) != (xid.code, &xid.bus_id, remedy(&xid)));
        xids.push(xid);
    }
    xids
}

/// The bits of Xid 74's first register that NVIDIA says to ignore.
const HARMLESS_NVLINK_BITS: u32 = 1 | 1 << 23 | 1 << 30;

/// What the hardware needs after this error, by NVIDIA's catalogue. `None` if it is a program's own
/// fault, or only informs.
pub fn remedy(xid: &Xid) -> Option<&'static str> {
    match xid.code {
        48 | 62 | 64 | 95 | 109 | 119 | 120 | 140 | 143 => Some("reset the GPU, or replace the node"),
        144..=150 if xid.line.contains("Nonfatal") => None,
        74 if has_only_harmless_bits(&xid.line) => None,
        74 | 144..=150 => Some("reset the GPUs and their NVLinks, or replace the node"),
        79 => Some("restart or replace the node"),
        _ => None,
    }
}

/// Reads `... on link 14(0x800000, 0x0, ...)`.
fn has_only_harmless_bits(line: &str) -> bool {
    let registers = || -> Option<Vec<u32>> {
        let list = line.rsplit_once('(')?.1.split_once(')')?.0;
        list.split(',').map(|word| u32::from_str_radix(word.trim().strip_prefix("0x")?, 16).ok()).collect()
    };
    matches!(registers().as_deref(), Some([first, rest @ ..])
        if *first != 0 && first & !HARMLESS_NVLINK_BITS == 0 && rest.iter().all(|register| *register == 0))
}

/// `bus_id` is as `nvidia-smi` gives it.
pub fn is_of(xid: &Xid, bus_id: &str) -> bool {
    bus_id.to_lowercase().contains(&xid.bus_id.to_lowercase())
}

/// Whether its GPU needs nothing more. The kernel's log outlasts a reset, and drivers from 570 say so.
pub fn is_over(xid: &Xid, gpus: &[GpuHealth]) -> bool {
    gpus.iter().any(|gpu| is_of(xid, &gpu.bus_id) && gpu.recovery_action.as_deref() == Some("None"))
}
