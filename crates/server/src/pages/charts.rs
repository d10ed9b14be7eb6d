//! Line charts in SVG.

use fabrun_protocol::span;
use maud::{Markup, html};

use super::words::figure;

const WIDTH: f64 = 560.0;
const HEIGHT: f64 = 170.0;
const LEFT: f64 = 46.0;
const RIGHT: f64 = WIDTH - 22.0;
const TOP: f64 = 10.0;
const BOTTOM: f64 = HEIGHT - 24.0;
const MOST_TICKS: f64 = 5.0;
/// Above this many points, a line has no dots.
const MOST_DOTS: usize = 40;
const TIME_STEPS: [f64; 13] =
    [10.0, 20.0, 30.0, 60.0, 120.0, 300.0, 600.0, 1800.0, 3600.0, 7200.0, 21_600.0, 43_200.0, 86_400.0];
/// The class of a series that is drawn as rings, with a dashed line at its highest.
pub const REFERENCE: &str = "reference";

#[derive(Clone, Copy)]
pub enum Axis {
    Seconds,
    /// On a logarithmic scale.
    Bytes,
}

pub struct Series {
    pub name: String,
    /// Gives it its colour.
    pub class: &'static str,
    /// Each line is drawn separately, with gaps between them.
    pub lines: Vec<Vec<(f64, f64)>>,
}

pub struct Chart {
    pub x: Axis,
    pub unit: &'static str,
    /// By default, a round figure above the highest.
    pub top: Option<f64>,
    pub series: Vec<Series>,
}

/// The least of 1, 2 and 5 times a power of ten that is as large.
fn round_up(value: f64) -> f64 {
    let power = 10_f64.powf(value.log10().floor());
    [1.0, 2.0, 5.0]
        .into_iter()
        .map(|factor| factor * power)
        .find(|bound| *bound >= value)
        .unwrap_or(10.0 * power)
}

impl Axis {
    fn scale(self, value: f64) -> f64 {
        match self {
            Self::Seconds => value,
            Self::Bytes => value.max(1.0).log2(),
        }
    }

    /// Its ends and its ticks, all scaled, for values from `low` to `high`.
    fn ticks(self, low: f64, high: f64) -> (f64, f64, Vec<(f64, String)>) {
        let (start, end, step) = match self {
            Self::Seconds => {
                let least = high.max(30.0) / MOST_TICKS;
                let step = TIME_STEPS.into_iter().find(|step| *step >= least);
                (0.0, high.max(30.0), step.unwrap_or_else(|| round_up(least / 86_400.0) * 86_400.0))
            }
            Self::Bytes => (low.floor(), high.max(low + 1.0), ((high - low) / MOST_TICKS).ceil().max(1.0)),
        };
        let label = |at: f64| match self {
            Self::Seconds => span(at as i64).replace(" 0s", "").replace(" 0m", "").replace(" 0h", ""),
            Self::Bytes => fabrun_fabric::size(at.exp2() as u64),
        };
        let places = (0..).map(|index| start + f64::from(index) * step).take_while(|at| *at <= end);
        (start, end, places.map(|at| (at, label(at))).collect())
    }
}

impl Series {
    fn points(&self) -> impl Iterator<Item = (f64, f64)> + Clone {
        self.lines.iter().flatten().copied().filter(|(x, y)| x.is_finite() && y.is_finite())
    }
}

impl Chart {
    pub fn is_empty(&self) -> bool {
        self.series.iter().all(|series| series.points().next().is_none())
    }

    /// The legend gives each series' last value, as `show` writes it.
    pub fn draw(&self, title: &str, show: impl Fn(f64) -> String) -> Markup {
        let points = self.series.iter().flat_map(Series::points);
        let along = points.clone().map(|(x, _)| self.x.scale(x));
        let (start, end, ticks) =
            self.x.ticks(along.clone().fold(f64::MAX, f64::min), along.fold(0.0, f64::max));
        let highest = points.map(|(_, y)| y).fold(0.001, f64::max);
        let step = self.top.map_or_else(|| round_up(highest / 4.0), |top| top / 4.0);
        let top = self.top.unwrap_or((highest / step).ceil() * step);
        let round = |value: f64| (value * 10.0).round() / 10.0;
        let x = |at: f64| round(LEFT + (at - start) / (end - start) * (RIGHT - LEFT));
        let y = |value: f64| round(BOTTOM - (value / top).clamp(0.0, 1.0) * (BOTTOM - TOP));
        let shown = || self.series.iter().filter_map(|series| Some((series, series.points().last()?.1)));
        html! {
            svg.chart viewBox={ "0 0 " (WIDTH) " " (HEIGHT) } role="img" aria-label={ (title) ", in" (self.unit) } {
                @for level in (0..=(top / step).round() as u32).map(|index| f64::from(index) * step) {
                    line.grid x1=(LEFT) x2=(RIGHT) y1=(y(level)) y2=(y(level)) {}
                    text x=(LEFT - 8.0) y=(y(level) + 4.0) text-anchor="end" { (figure(level)) }
                }
                @for (at, label) in &ticks { text x=(x(*at)) y=(HEIGHT - 5.0) text-anchor="middle" { (label) } }
                @for (series, _) in shown().rev() {
                    g.series.(series.class) {
                        @if series.class == REFERENCE {
                            @let level = y(series.points().map(|(_, y)| y).fold(0.0, f64::max));
                            line x1=(LEFT) x2=(RIGHT) y1=(level) y2=(level) {}
                        } @else {
                            @for line in &series.lines {
                                @let corners = line.iter().map(|(at, value)| format!("{},{} ", x(self.x.scale(*at)), y(*value)));
                                polyline points=(corners.collect::<String>()) {}
                            }
                        }
                        @if series.points().count() <= MOST_DOTS {
                            @for (at, value) in series.points() {
                                circle cx=(x(self.x.scale(at))) cy=(y(value)) r=(if series.class == REFERENCE { 4.5 } else { 2.0 }) {
                                    title { (series.name) ": " (show(value)) }
                                }
                            }
                        }
                    }
                }
            }
            ul.legend {
                @for (series, last) in shown() { li { span.key.(series.class) {} (series.name) " " strong { (show(last)) } } }
            }
        }
    }
}
