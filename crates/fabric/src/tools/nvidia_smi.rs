//! `nvidia-smi` as `-q -x`, `--query-gpu`, `nvlink -s` and `topo -m`.

use fabrun_protocol::hardware::{GpuHealth, GpuUse, Hardware};
use roxmltree::{Document, Node};

use crate::leading_number;
use crate::lines::without_colour;

/// The reasons for lower clocks that slow a job, with their bits in `clocks_event_reasons.active`.
const THROTTLES: [(u64, &str); 5] = [
    (0x04, "sw_power_cap"),
    (0x08, "hw_slowdown"),
    (0x20, "sw_thermal_slowdown"),
    (0x40, "hw_thermal_slowdown"),
    (0x80, "hw_power_brake_slowdown"),
];
/// What [`gpu_use`] reads. New drivers still take the old name of the last.
pub const USE_FIELDS: &str = "index,utilization.gpu,memory.used,memory.total,temperature.gpu,power.draw,clocks_throttle_reasons.active";
const ECC_FLAGS: [&str; 4] =
    ["channel_repair_pending", "tpc_repair_pending", "unrepairable_memory", "sram_threshold_exceeded"];
/// The parser recurses, and the real output is six deep.
const MAX_XML_DEPTH: i32 = 32;

/// The driver has many ways to say that it has no value.
fn known(value: &str) -> Option<String> {
    let value = value.trim();
    let is_unknown =
        matches!(value, "" | "N/A" | "Not Supported" | "Unknown Error") || value.starts_with('[');
    (!is_unknown).then(|| value.to_owned())
}

fn number<T: std::str::FromStr>(value: Option<String>) -> Option<T> {
    leading_number(value?.as_bytes())
}

fn child<'a, 'b>(node: Node<'a, 'b>, path: &str) -> Option<Node<'a, 'b>> {
    path.split('/').try_fold(node, |node, name| node.children().find(|child| child.has_tag_name(name)))
}

fn is_shallow(xml: &str) -> bool {
    let step = |tag: &str| match tag.split('>').next().unwrap_or(tag) {
        tag if tag.starts_with('/') => -1,
        tag if tag.starts_with(['?', '!']) || tag.ends_with('/') => 0,
        _ => 1,
    };
    let within = |depth: i32, tag| Some(depth + step(tag)).filter(|depth| (0..MAX_XML_DEPTH).contains(depth));
    xml.split('<').skip(1).try_fold(0, within).is_some()
}

/// The driver's version and each GPU's health.
pub fn from_xml(text: &str) -> Option<Hardware> {
    let xml = Some(&text[text.find("<nvidia_smi_log>")?..]).filter(|xml| is_shallow(xml))?;
    let end = xml.find("</nvidia_smi_log>")? + "</nvidia_smi_log>".len();
    let document = Document::parse(&xml[..end]).ok()?;
    let root = document.root_element();
    let health = |(index, gpu): (u32, Node<'_, '_>)| {
        let value = |path: &str| known(child(gpu, path)?.text()?);
        let width =
            |name: &str| number(value(&format!("pci/pci_gpu_link_info/link_widths/{name}_link_width")));
        let counters = child(gpu, "ecc_errors/volatile").into_iter().flat_map(|errors| errors.children());
        let uncorrected = counters.filter(|counter| counter.tag_name().name().contains("uncorrectable"));
        let is_active = |reason: &&str| {
            ["event", "throttle"].iter().any(|word| {
                value(&format!("clocks_{word}_reasons/clocks_{word}_reason_{reason}")).as_deref()
                    == Some("Active")
            })
        };
        let throttles = THROTTLES.into_iter().map(|(_, name)| name).filter(is_active);
        let is_set = |flag: &&str| {
            gpu.descendants().any(|node| node.has_tag_name(*flag) && node.text() == Some("Yes"))
        };
        GpuHealth {
            index,
            name: value("product_name").unwrap_or_default(),
            bus_id: gpu.attribute("id").unwrap_or_default().to_owned(),
            pcie_width: width("current").zip(width("max")),
            uncorrected_ecc_errors: uncorrected
                .filter_map(|counter| number(known(counter.text()?)))
                .reduce(u64::saturating_add),
            is_remap_pending: value("remapped_rows/remapped_row_pending").as_deref() == Some("Yes"),
            has_remap_failed: value("remapped_rows/remapped_row_failure").as_deref() == Some("Yes"),
            ecc_flags: ECC_FLAGS.into_iter().filter(is_set).map(str::to_owned).collect(),
            recovery_action: value("gpu_recovery_action"),
            fabric_health: value("fabric/health/summary"),
            fabric_state: value("fabric/state"),
            fabric_status: value("fabric/status"),
            throttling: throttles.map(str::to_owned).collect(),
            ..GpuHealth::default()
        }
    };
    let gpus: Vec<_> =
        (0..).zip(root.children().filter(|node| node.has_tag_name("gpu"))).map(health).collect();
    let driver = child(root, "driver_version").and_then(|version| known(version.text()?));
    (!gpus.is_empty()).then(|| Hardware { driver, gpus, ..Hardware::default() })
}

/// The same from `--format=csv`, with whichever fields its header names.
pub fn from_csv(text: &str) -> Option<Hardware> {
    let mut lines = text.lines().filter(|line| !line.trim().is_empty());
    let titles: Vec<_> =
        lines.next()?.split(", ").map(|title| title.split(' ').next().unwrap_or(title)).collect();
    if !titles.contains(&"pci.bus_id") && !titles.contains(&"driver_version") {
        return None;
    }
    let mut hardware = Hardware::default();
    for cells in
        lines.map(|line| line.split(", ").collect::<Vec<_>>()).filter(|cells| cells.len() == titles.len())
    {
        let value = |title: &str| known(cells[titles.iter().position(|known| *known == title)?]);
        hardware.driver = value("driver_version");
        hardware.gpus.push(GpuHealth {
            index: number(value("index")).unwrap_or(hardware.gpus.len() as u32),
            name: value("name").unwrap_or_default(),
            bus_id: value("pci.bus_id").unwrap_or_default(),
            pcie_width: number(value("pcie.link.width.current")).zip(number(value("pcie.link.width.max"))),
            uncorrected_ecc_errors: number(value("ecc.errors.uncorrected.volatile.total")),
            is_remap_pending: value("remapped_rows.pending").as_deref() == Some("Yes"),
            has_remap_failed: value("remapped_rows.failure").as_deref() == Some("Yes"),
            recovery_action: value("gpu_recovery_action"),
            fabric_state: value("fabric.state"),
            fabric_status: value("fabric.status"),
            throttling: throttling(
                value("clocks_event_reasons.active").or_else(|| value("clocks_throttle_reasons.active")),
            ),
            ..GpuHealth::default()
        });
    }
    (!hardware.gpus.is_empty()).then_some(hardware)
}

fn throttling(mask: Option<String>) -> Vec<String> {
    let mask = mask.and_then(|mask| u64::from_str_radix(mask.trim_start_matches("0x"), 16).ok()).unwrap_or(0);
    THROTTLES.iter().filter(|(bit, _)| mask & bit != 0).map(|(_, name)| (*name).to_owned()).collect()
}

/// Rows of [`USE_FIELDS`], with no header and no units.
pub fn gpu_use(text: &str) -> Vec<GpuUse> {
    let row = |line: &str| {
        let [index, percent, used, total, celsius, watts, reasons] =
            line.split(',').map(known).collect::<Vec<_>>().try_into().ok()?;
        let amount = |cell: Option<String>| cell?.parse().ok();
        Some(GpuUse {
            index: index?.parse().ok()?,
            percent: amount(percent),
            memory_used_mib: amount(used),
            memory_mib: amount(total),
            celsius: amount(celsius),
            watts: amount(watts),
            throttling: throttling(reasons),
        })
    };
    text.lines().filter_map(row).collect()
}

/// How many links are up on each GPU. A link that is down shows `<inactive>` for its rate.
pub fn nvlinks(text: &str) -> Option<Vec<u32>> {
    let (mut counts, mut has_links) = (Vec::new(), false);
    for line in text.lines().map(str::trim) {
        if line.starts_with("GPU ") && line.contains("(UUID: ") {
            counts.push(0);
        } else if let Some(count) =
            counts.last_mut().filter(|_| line.starts_with("Link ") || line.contains("links are inActive"))
        {
            *count += u32::from(line.ends_with("GB/s"));
            has_links = true;
        }
    }
    has_links.then_some(counts)
}

/// How many other GPUs each one reaches over NVLink.
pub fn nvlink_peers(text: &str) -> Option<Vec<u32>> {
    let plain = String::from_utf8_lossy(&without_colour(text.as_bytes())).into_owned();
    let peers = |line: &str| {
        let cells: Vec<_> = line.split_whitespace().collect();
        let is_numbered = |cell: &str, prefix| {
            cell.strip_prefix(prefix).is_some_and(|rest: &str| rest.parse::<u32>().is_ok())
        };
        (is_numbered(cells.first()?, "GPU") && cells.contains(&"X"))
            .then(|| cells.iter().filter(|cell| is_numbered(cell, "NV")).count() as u32)
    };
    Some(plain.lines().filter_map(peers).collect::<Vec<_>>()).filter(|peers| !peers.is_empty())
}
