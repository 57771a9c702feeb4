//! The geometry of a line plot. The page's template draws it as SVG.

use serde::Serialize;

/// The plotting area within the template's `viewBox`, from the low end of each axis to the high end.
const X_PIXELS: [f64; 2] = [78.0, 412.0];
const Y_PIXELS: [f64; 2] = [232.0, 24.0];
const MAX_TICKS: f64 = 5.0;
/// A latency axis is logarithmic if its largest value is this many times the median of the fastest line.
const LOG_SPREAD: f64 = 20.0;
const MAX_DECADES: f64 = 8.0;
/// An axis grows by at most this factor to take in its target. A target farther out only gets a label.
const TARGET_REACH: f64 = 3.0;
/// A line of at most this many points has a dot on each.
const DOTTED_POINTS: usize = 16;

pub(super) type Points = Vec<(f64, f64)>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Unit {
    /// In seconds. One overloaded run can take it across many orders of magnitude.
    Latency,
    /// Seconds since the start of a run.
    Clock,
    Share,
    Workers,
}

#[derive(Clone, Copy)]
pub(super) struct Axis {
    pub title: &'static str,
    pub unit: Unit,
    pub target: Option<f64>,
}

pub(super) struct Plot {
    pub title: &'static str,
    pub x: Axis,
    pub y: Axis,
    /// Whether a line keeps each point's height until the next point.
    pub is_stepped: bool,
}

#[derive(Serialize)]
pub(super) struct Drawing {
    title: &'static str,
    x: DrawnAxis,
    y: DrawnAxis,
    /// In the order of the lines that were given.
    lines: Vec<DrawnLine>,
}

#[derive(Serialize)]
struct DrawnAxis {
    title: String,
    pixels: [f64; 2],
    /// The position and the label of each.
    ticks: Vec<(f64, String)>,
    /// Its position, its label, and whether it is within the scale.
    target: Option<(f64, String, bool)>,
}

#[derive(Serialize)]
struct DrawnLine {
    path: String,
    dots: Points,
}

impl Plot {
    pub(super) fn draw(&self, lines: &[Points]) -> Drawing {
        let values =
            |of: fn(&(f64, f64)) -> f64| Vec::from_iter(lines.iter().map(|line| line.iter().map(of).collect()));
        let x = Scale::fit(self.x, values(|point| point.0), X_PIXELS);
        let y = Scale::fit(self.y, values(|point| point.1), Y_PIXELS);
        let draw_line = |line: &Points| {
            let pixels: Points = line.iter().map(|point| (x.pixel(point.0), y.pixel(point.1))).collect();
            let segment = |(number, (x, y)): (usize, &(f64, f64))| match number {
                0 => format!("M{x} {y}"),
                _ if self.is_stepped => format!("H{x}V{y}"),
                _ => format!("L{x} {y}"),
            };
            let path = pixels.iter().enumerate().map(segment).collect();
            DrawnLine { path, dots: if pixels.len() <= DOTTED_POINTS { pixels } else { Vec::new() } }
        };
        Drawing { title: self.title, x: x.draw(), y: y.draw(), lines: lines.iter().map(draw_line).collect() }
    }
}

/// Maps an axis's values to pixels. Invariant: it has at least two ticks, in order, and one at each end.
struct Scale {
    axis: Axis,
    is_log: bool,
    ticks: Vec<f64>,
    pixels: [f64; 2],
}

impl Scale {
    /// `lines` has the values of each line on this axis.
    fn fit(axis: Axis, mut lines: Vec<Vec<f64>>, pixels: [f64; 2]) -> Self {
        lines.iter_mut().for_each(|line| line.sort_unstable_by(f64::total_cmp));
        let values = || lines.iter().flatten().copied();
        let most = values().fold(1e-3, f64::max);
        let fastest = lines.iter().filter_map(|line| line.get(line.len() / 2).copied()).fold(most, f64::min);
        let is_log = axis.unit == Unit::Latency && most > LOG_SPREAD * fastest;
        let target = axis.target.filter(|&target| target <= TARGET_REACH * most);
        let high = if axis.unit == Unit::Share { 1.0 } else { most.max(target.unwrap_or(0.0)) };
        let ticks = if is_log {
            log_ticks(values().chain(target).filter(|&value| value > 0.0).fold(high, f64::min), high)
        } else {
            linear_ticks(high, if axis.unit == Unit::Workers { 1.0 } else { 0.0 })
        };
        Self { axis, is_log, ticks, pixels }
    }

    fn ends(&self) -> [f64; 2] {
        [self.ticks[0], self.ticks[self.ticks.len() - 1]]
    }

    fn pixel(&self, value: f64) -> f64 {
        let ([low, high], [first, last]) = (self.ends(), self.pixels);
        let [low, value, high] =
            [low, value.clamp(low, high), high].map(|one| if self.is_log { one.ln() } else { one });
        (10.0 * (first + (last - first) * (value - low) / (high - low))).round() / 10.0
    }

    fn draw(&self) -> DrawnAxis {
        let Axis { title, unit, target } = self.axis;
        let mark = |target: f64| {
            let is_within = target <= self.ends()[1];
            let beyond = if is_within { "" } else { ", off the scale" };
            (self.pixel(target), format!("target {}{beyond}", unit.label(target)), is_within)
        };
        DrawnAxis {
            title: format!("{title}{}", if self.is_log { " (log scale)" } else { "" }),
            pixels: self.pixels,
            ticks: self.ticks.iter().map(|&tick| (self.pixel(tick), unit.label(tick))).collect(),
            target: target.map(mark),
        }
    }
}

impl Unit {
    /// The narrower float leaves out the rounding errors of the ticks' arithmetic.
    fn label(self, value: f64) -> String {
        match self {
            Self::Latency | Self::Clock if value > 0.0 && value < 1.0 => format!("{} ms", (1000.0 * value) as f32),
            Self::Latency | Self::Clock => format!("{} s", value as f32),
            Self::Share => format!("{}%", (100.0 * value) as f32),
            Self::Workers => value.to_string(),
        }
    }
}

/// From 0 to at least `high`, in steps of 1, 2 or 5 times a power of ten.
fn linear_ticks(high: f64, min_step: f64) -> Vec<f64> {
    let rough = (high / MAX_TICKS).max(min_step);
    let decade = 10_f64.powf(rough.log10().floor());
    let step = [1.0, 2.0, 5.0].map(|factor| factor * decade).into_iter().find(|&step| step >= rough);
    let step = step.unwrap_or(10.0 * decade);
    (0..=(high / step).ceil() as u32).map(|number| f64::from(number) * step).collect()
}

/// Powers of ten around `low` and `high`.
fn log_ticks(low: f64, high: f64) -> Vec<f64> {
    let top = high.log10().ceil();
    let decades = (top - low.log10().floor()).clamp(1.0, MAX_DECADES);
    let step = (decades / MAX_TICKS).ceil();
    (0..=(decades / step).ceil() as u32).rev().map(|number| 10_f64.powf(top - f64::from(number) * step)).collect()
}
