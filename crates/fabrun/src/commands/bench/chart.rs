//! Bandwidth over message size, as bars for a terminal and as an SVG file.

use fabrun_fabric::size;
use fabrun_protocol::bench::BenchResult;

const BAR_COLUMNS: f64 = 40.0;
const EIGHTHS: [&str; 8] = ["", "▏", "▎", "▍", "▌", "▋", "▊", "▉"];
/// Told apart by most people who see few colours.
const COLOURS: [&str; 6] = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"];
const LEFT: f64 = 70.0;
const TOP: f64 = 30.0;
const WIDTH: f64 = 680.0;
const HEIGHT: f64 = 320.0;

pub fn bar(share: f64) -> String {
    let eighths = (share.clamp(0.0, 1.0) * BAR_COLUMNS * 8.0).round() as usize;
    "█".repeat(eighths / 8) + EIGHTHS[eighths % 8]
}

fn label(x: f64, y: f64, anchor: &str, text: &str) -> String {
    let text = text.replace('&', "&amp;").replace('<', "&lt;");
    format!(r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}">{text}</text>"#)
}

/// The smallest step of 1, 2, 5, 10 and so on for which five ticks reach `peak`.
fn tick_step(peak: f64) -> f64 {
    let decade = 10_f64.powf((peak / 5.0).log10().floor());
    let steps = [1.0, 2.0, 5.0].map(|factor| factor * decade);
    steps.into_iter().find(|step| step * 5.0 >= peak).unwrap_or(decade * 10.0)
}

/// One curve for each titled result. A ring marks its published figure.
pub fn svg(curves: &[(String, BenchResult)]) -> String {
    let powers =
        || curves.iter().flat_map(|(_, result)| &result.rows).filter_map(|row| row.bytes.checked_ilog2());
    let least = powers().min().unwrap_or(0).min(62);
    let most = powers().max().unwrap_or(0).clamp(least, 62) + 1;
    let heights = curves.iter().flat_map(|(_, result)| {
        result.published.iter().map(|share| share.published_busbw).chain([result.peak_busbw])
    });
    let step = tick_step(heights.fold(0.001, f64::max));
    let x = |bytes: u64| LEFT + WIDTH * ((bytes as f64).log2() - f64::from(least)) / f64::from(most - least);
    let y = |busbw: f64| TOP + HEIGHT * (1.0 - busbw / (step * 5.0));

    let mut parts = vec![label(LEFT, TOP - 12.0, "start", "Bus bandwidth (GB/s), by message size")];
    for tick in (0..=5).map(|count| f64::from(count) * step) {
        parts.push(format!(r##"<path d="M{LEFT} {:.1}h{WIDTH}" stroke="#ddd"/>"##, y(tick)));
        parts.push(label(LEFT - 8.0, y(tick) + 4.0, "end", &((tick * 1e4).round() / 1e4).to_string()));
    }
    for bytes in (least..=most).step_by((most - least).div_ceil(8) as usize).map(|power| 1 << power) {
        parts.push(label(x(bytes), TOP + HEIGHT + 20.0, "middle", &size(bytes)));
    }
    let legend_y = |index: usize| TOP + HEIGHT + 48.0 + 20.0 * index as f64;
    for (index, (title, result)) in curves.iter().enumerate() {
        let colour = COLOURS[index % COLOURS.len()];
        let points: Vec<_> =
            result.rows.iter().filter(|row| row.bytes > 0).map(|row| (x(row.bytes), y(row.busbw))).collect();
        let line = Vec::from_iter(points.iter().map(|(x, y)| format!("{x:.1},{y:.1}"))).join(" ");
        parts.push(format!(r#"<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>"#));
        for (x, y) in points.into_iter().chain([(LEFT, legend_y(index) - 4.0)]) {
            parts.push(format!(r#"<circle cx="{x:.1}" cy="{y:.1}" r="3" fill="{colour}"/>"#));
        }
        let mut legend = title.clone();
        if let Some(share) = &result.published {
            let (x, y) = (x(share.bytes.max(1)), y(share.published_busbw));
            parts.push(format!(r#"<circle cx="{x:.1}" cy="{y:.1}" r="7" fill="none" stroke="{colour}"/>"#));
            legend += "; the ring is the published figure";
        }
        parts.push(label(LEFT + 12.0, legend_y(index), "start", &legend));
    }
    let (width, height) = (LEFT + WIDTH + 40.0, legend_y(curves.len()));
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"0 0 {width} {height}\" font-family=\"sans-serif\" font-size=\"13\">\n\
         <rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n{}\n</svg>\n",
        parts.join("\n")
    )
}
