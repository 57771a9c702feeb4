//! A report as one HTML file that needs no other.

use std::collections::BTreeMap;

use minijinja::Environment;
use minijinja::value::Serde;
use serde::Serialize;
use serde_json::{Value, json};

use super::Report;
use super::plot::{Axis, Plot, Points, Unit};
use crate::run::{Run, Served, Shape, Times, hit_rate, mean};

/// A plot over time has at most this many points for a run.
const PERIODS: usize = 40;
/// Each such point is the mean of at least this many requests, unless that would leave fewer points than this.
const PERIOD_REQUESTS: usize = 8;
/// A larger fleet's workers are not listed.
const LISTED_WORKERS: usize = 32;
/// The first seven are told apart by most colour-blind readers too.
const COLOURS: [&str; 10] =
    ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#222222", "#6a3d9a", "#8c6d31", "#9aa0a6"];
/// Turning a hue by this many degrees again and again never repeats it, and keeps neighbours apart.
const GOLDEN_ANGLE: f64 = 137.508;
const STROKES: [&str; 3] = ["solid", "dashed", "dotted"];

/// How a run looks, in the table and in every plot.
#[derive(Clone, Serialize)]
struct Style {
    name: String,
    colour: String,
    /// One of [`STROKES`]. Runs on fleets of the same shape share it.
    stroke: &'static str,
    is_best: bool,
}

type Lines = Vec<(Style, Points)>;

impl Report {
    pub fn html(&self) -> anyhow::Result<String> {
        let styles = self.styles();
        let listed = self.runs.iter().filter(|run| (1..=LISTED_WORKERS).contains(&run.by_worker.len()));
        let workers =
            listed.map(|run| json!({"run": run.name, "counts": run.by_worker, "all": run.served.len().max(1)}));
        let context = json!({
            "answer": self.answer(),
            "notes": self.notes,
            "remarks": self.remarks(),
            "runs": styles,
            "table": self.table(),
            "errors": self.errors(),
            "plots": self.plots(&styles),
            "fleets": workers.collect::<Vec<_>>(),
        });
        // The name's extension turns on the escaping of HTML.
        Ok(Environment::new().render_named_str("page.html", include_str!("page.html"), Serde(context))?)
    }

    fn styles(&self) -> Vec<Style> {
        let fleet = |run: &Run| run.shape.map(|shape| (shape.workers, shape.prefill_workers));
        let mut fleets = Vec::from_iter(self.runs.iter().map(fleet));
        fleets.sort_unstable_by(|a, b| b.cmp(a));
        fleets.dedup();
        let best = self.best();
        let style = |(number, run): (usize, &Run)| Style {
            name: run.name.clone(),
            colour: colour(number),
            stroke: STROKES[fleets.iter().take_while(|&&other| other != fleet(run)).count() % STROKES.len()],
            is_best: best == Some(number),
        };
        self.runs.iter().enumerate().map(style).collect()
    }

    fn plots(&self, styles: &[Style]) -> Vec<Value> {
        let by_run = |line: fn(&Run) -> Points| styles.iter().cloned().zip(self.runs.iter().map(line)).collect();
        let axis = |title, unit| Axis { title, unit, target: None };
        let latency = |title, target| Axis { title, unit: Unit::Latency, target: Some(target) };
        let first_token = latency("time to first token", self.targets.ttft_target_s);
        let per_token = latency("time per output token", self.targets.tpot_target_s);
        let attainment = Axis { target: self.required_attainment, ..axis("requests within targets", Unit::Share) };
        let (at_most, clock) = (axis("requests this fast", Unit::Share), axis("time since the start", Unit::Clock));
        let workers = axis("workers", Unit::Workers);
        let plots: [(_, Lines); 6] = [
            (
                Plot {
                    title: "Requests within the targets, by fleet size",
                    x: workers,
                    y: attainment,
                    is_stepped: false,
                },
                self.attempt_lines(styles),
            ),
            (
                Plot { title: "Time to first token", x: first_token, y: at_most, is_stepped: true },
                by_run(|run| distribution(run.served.iter().map(Served::ttft).collect())),
            ),
            (
                Plot { title: "Time per output token", x: per_token, y: at_most, is_stepped: true },
                by_run(|run| distribution(run.served.iter().filter_map(Served::tpot).collect())),
            ),
            (
                Plot { title: "Mean time to first token, over the run", x: clock, y: first_token, is_stepped: false },
                by_run(|run| over_time(run, |period| mean(period.iter().map(Served::ttft)))),
            ),
            (
                Plot { title: "Hit rate, over the run", x: clock, y: axis("hit rate", Unit::Share), is_stepped: false },
                by_run(|run| over_time(run, |period| hit_rate(period.iter()))),
            ),
            (Plot { title: "Workers, over the run", x: clock, y: workers, is_stepped: true }, by_run(sizes)),
        ];
        let draw = |(plot, lines): (Plot, Lines)| {
            let (styles, lines): (Vec<_>, Vec<_>) = lines.into_iter().filter(|(_, line)| !line.is_empty()).unzip();
            (!lines.is_empty()).then(|| json!({"styles": styles, "drawing": plot.draw(&lines)}))
        };
        plots.into_iter().filter_map(draw).collect()
    }

    /// A line for each search of a plan, in the style of the run that it found, if it found one.
    fn attempt_lines(&self, styles: &[Style]) -> Lines {
        let search = |shape: Shape| (shape.policy, shape.prefill_workers > 0);
        let mut searches = BTreeMap::<_, Points>::new();
        for attempt in &self.attempts {
            searches.entry(search(attempt.shape)).or_default().push((attempt.shape.size() as f64, attempt.attainment));
        }
        let line = |(number, ((policy, is_split), points))| {
            let name = format!("{policy}, {}", if is_split { "best split" } else { "unsplit" });
            let style = match self.runs.iter().position(|run| run.shape.map(search) == Some((policy, is_split))) {
                Some(found) => Style { name, ..styles[found].clone() },
                None => Style { name, colour: colour(styles.len() + number), stroke: STROKES[0], is_best: false },
            };
            (style, points)
        };
        searches.into_iter().enumerate().map(line).collect()
    }
}

/// A CSS colour that no other number has.
fn colour(number: usize) -> String {
    let generated = || format!("hsl({:.1} 70% {}%)", number as f64 * GOLDEN_ANGLE % 360.0, 32 + number % 2 * 18);
    COLOURS.get(number).map_or_else(generated, |&listed| listed.to_owned())
}

/// The share of `times` that are at most each time. Of more than a hundred it ends at the 99th percentile, so that a
/// few stragglers do not set the scale.
fn distribution(times: Vec<f64>) -> Points {
    let (count, times) = (times.len(), Times::of(times));
    let point = |rank: usize| match count {
        ..=100 => Some((times.quantile(rank as f64 / (count - 1).max(1) as f64)?, (rank + 1) as f64 / count as f64)),
        _ => Some((times.quantile(rank as f64 / 100.0)?, rank as f64 / 100.0)),
    };
    (0..count.min(100)).filter_map(point).collect()
}

/// Each size of an autoscaled fleet, and the last again at the run's end.
fn sizes(run: &Run) -> Points {
    let sizes = run.scaled.as_ref().map_or(&[][..], |scaled| &scaled.sizes);
    let last_token = run.served.iter().map(|one| one.last_token).fold(0.0, f64::max);
    let end = sizes.last().map(|&(time, size)| (last_token.max(time), size));
    sizes.iter().copied().chain(end).map(|(time, size)| (time, size as f64)).collect()
}

fn over_time(run: &Run, figure: fn(&[Served]) -> Option<f64>) -> Points {
    let mut served = run.served.clone();
    served.sort_unstable_by(|a, b| a.due.total_cmp(&b.due));
    let least = (served.len() / PERIOD_REQUESTS).clamp(1, PERIOD_REQUESTS);
    let periods = served.chunks(served.len().div_ceil(PERIODS).max(least));
    periods.filter_map(|period| mean(period.iter().map(|one| one.due)).zip(figure(period))).collect()
}
