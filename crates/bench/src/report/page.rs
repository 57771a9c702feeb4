//! A report as one HTML file that needs no other.

use minijinja::Environment;
use minijinja::value::Serde;
use serde_json::{Value, json};

use super::Report;
use super::plot::{Line, Unit, css_colour, draw};
use crate::run::{Run, Served, Times, hit_rate, mean};

/// A run is cut into at most so many periods, of at least so many requests.
const PERIODS: usize = 40;
const PERIOD_REQUESTS: usize = 8;
/// A larger fleet's workers are not listed.
const LISTED_WORKERS: usize = 32;

const SHARE: Unit = |share| format!("{:.0}%", 100.0 * share);
const COUNT: Unit = |count| format!("{}", count as f32);
const TIME: Unit = |time| if time > 0.0 && time < 0.1 { COUNT(1000.0 * time) + " ms" } else { COUNT(time) + " s" };

impl Report {
    pub fn html(&self) -> anyhow::Result<String> {
        let listed = self.runs.iter().filter(|run| (1..=LISTED_WORKERS).contains(&run.by_worker.len()));
        let workers =
            listed.map(|run| json!({"run": run.name, "counts": run.by_worker, "all": run.served.len().max(1)}));
        let context = json!({
            "notes": self.notes,
            "table": self.table(),
            "errors": self.errors(),
            "plots": self.plots()?,
            "fleets": workers.collect::<Vec<_>>(),
        });
        // By the name, it escapes HTML.
        Ok(Environment::new().render_named_str("page.html", include_str!("page.html"), Serde(context))?)
    }

    fn plots(&self) -> anyhow::Result<Vec<Value>> {
        let by_run = |line: fn(&Run) -> Line| self.runs.iter().map(|run| (run.name.clone(), line(run))).collect();
        let plots: [(_, Vec<_>, _, _); 6] = [
            ("Requests within the targets, by size of fleet", self.attempt_lines(), [COUNT, SHARE], Some(1.0)),
            (
                "Requests with a first token by this time",
                by_run(|run| distribution(run.served.iter().map(Served::ttft))),
                [TIME, SHARE],
                Some(1.0),
            ),
            (
                "Requests with this time for each later token, or less",
                by_run(|run| distribution(run.served.iter().filter_map(Served::tpot))),
                [TIME, SHARE],
                Some(1.0),
            ),
            (
                "Mean time to the first token, over the run",
                by_run(|run| over_time(run, |period| mean(period.iter().map(Served::ttft)))),
                [TIME, TIME],
                None,
            ),
            (
                "Hit rate, over the run",
                by_run(|run| over_time(run, |period| hit_rate(period.iter()))),
                [TIME, SHARE],
                None,
            ),
            ("Workers, over the run", by_run(sizes), [TIME, COUNT], None),
        ];
        let plot = |(title, named, units, top): (&str, Vec<(String, Line)>, _, _)| {
            let (names, lines): (Vec<_>, Vec<_>) = named.into_iter().unzip();
            let legend: Vec<_> = names.into_iter().zip((0..).map(css_colour)).collect();
            Ok(json!({"title": title, "legend": legend, "svg": draw(&lines, units, top)?}))
        };
        plots.into_iter().filter(|(_, lines, ..)| lines.iter().any(|(_, line)| !line.is_empty())).map(plot).collect()
    }

    fn attempt_lines(&self) -> Vec<(String, Line)> {
        let mut lines = std::collections::BTreeMap::<_, Line>::new();
        for attempt in &self.attempts {
            let layout = if attempt.shape.prefill_workers > 0 { "best split" } else { "unsplit" };
            let line = lines.entry(format!("{}, {layout}", attempt.shape.policy)).or_default();
            line.push((attempt.shape.size() as f64, attempt.attainment));
        }
        lines.into_iter().collect()
    }
}

/// Up to the 99th percentile, so that a few stragglers do not set the scale.
fn distribution(times: impl Iterator<Item = f64>) -> Line {
    let times = Times::of(times);
    (0..100)
        .map(|percent| f64::from(percent) / 100.0)
        .filter_map(|share| Some((times.quantile(share)?, share)))
        .collect()
}

/// The steps of an autoscaled fleet's size.
fn sizes(run: &Run) -> Line {
    let sizes = run.scaled.as_ref().map_or(&[][..], |scaled| &scaled.sizes);
    let last_token = run.served.iter().map(|one| one.last_token).fold(0.0, f64::max);
    let ends = sizes.iter().skip(1).map(|&(time, _)| time).chain([last_token]);
    sizes
        .iter()
        .zip(ends)
        .flat_map(|(&(start, size), end)| [(start, size as f64), (end.max(start), size as f64)])
        .collect()
}

fn over_time(run: &Run, figure: fn(&[Served]) -> Option<f64>) -> Line {
    let mut served = run.served.clone();
    served.sort_unstable_by(|a, b| a.due.total_cmp(&b.due));
    let periods = served.chunks(served.len().div_ceil(PERIODS).max(PERIOD_REQUESTS));
    periods.filter_map(|period| mean(period.iter().map(|one| one.due)).zip(figure(period))).collect()
}
