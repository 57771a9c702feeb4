//! Some runs side by side: as a table, as one JSON object, or as a page with plots.

mod answer;
mod page;
mod plot;

use std::fmt;

use kvloom_route::Seconds;
use serde::Serialize;

use crate::planning::{Attempt, Goal, Plan};
use crate::run::{Run, Summary, Targets};

pub struct Report {
    /// What was run, in a few lines.
    notes: Vec<String>,
    targets: Targets,
    runs: Vec<Run>,
    summaries: Vec<Summary>,
    attempts: Vec<Attempt>,
    /// The share of requests that a plan had to keep within the targets. `None` if this is not a plan.
    required_attainment: Option<f64>,
}

type Figure = (&'static str, fn(&Summary) -> Option<String>);

const FIGURES: [Figure; 16] = [
    ("requests", |run| Some(run.requests.to_string())),
    ("errors", |run| Some(run.errors.to_string())),
    ("hit rate", |run| run.hit_rate.map(percent)),
    ("first token, mean", |run| run.ttft_mean_s.map(time)),
    ("first token, p50", |run| run.ttft_p50_s.map(time)),
    ("first token, p90", |run| run.ttft_p90_s.map(time)),
    ("first token, p99", |run| run.ttft_p99_s.map(time)),
    ("per token, mean", |run| run.tpot_mean_s.map(time)),
    ("per token, p50", |run| run.tpot_p50_s.map(time)),
    ("per token, p90", |run| run.tpot_p90_s.map(time)),
    ("per token, p99", |run| run.tpot_p99_s.map(time)),
    ("requests/s", |run| Some(format!("{:.2}", run.requests_per_s))),
    ("output tokens/s", |run| Some(format!("{:.1}", run.output_tokens_per_s))),
    ("goodput, requests/s", |run| Some(format!("{:.2}", run.goodput_per_s))),
    ("within targets", |run| Some(percent(run.attainment))),
    ("duration", |run| Some(time(run.duration_s))),
];

/// Further rows, for a run of agents.
const AGENT_FIGURES: [Figure; 3] = [
    ("steps a minute", |run| run.steps_per_minute.map(|steps| format!("{steps:.1}"))),
    ("longest wait", |run| run.ttft_max_s.map(time)),
    ("agents unserved", |run| run.agents_unserved.map(|count| count.to_string())),
];

/// Further rows, for the runs that have any of them.
const OPTIONAL_FIGURES: [Figure; 5] = [
    ("pulled", |run| run.pulled_tokens.map(|tokens| percent(tokens as f64 / run.prompt_tokens.max(1) as f64))),
    ("loaded from a tier", |run| {
        run.loaded_tokens.map(|tokens| percent(tokens as f64 / run.prompt_tokens.max(1) as f64))
    }),
    ("worker-hours", |run| run.worker_hours.map(|hours| format!("{hours:.2}"))),
    ("workers, most", |run| run.workers_max.map(|count| count.to_string())),
    ("workers asked for, mean", |run| run.workers_needed_mean.map(|count| format!("{count:.1}"))),
];

impl Report {
    pub fn new(mut notes: Vec<String>, targets: Targets, runs: Vec<Run>) -> Self {
        let [first, each] = [targets.ttft_target_s, targets.tpot_target_s].map(time);
        notes.push(format!("Targets: {first} to the first token, {each} for each later one"));
        let summaries = runs.iter().map(|run| run.summary(targets)).collect();
        Self { notes, targets, summaries, runs, attempts: Vec::new(), required_attainment: None }
    }

    pub fn of_plan(mut notes: Vec<String>, goal: Goal, Plan { runs, attempts }: Plan) -> Self {
        notes.push(format!("The smallest fleets that keep {}% within the targets", (100.0 * goal.attainment) as f32));
        Self { attempts, required_attainment: Some(goal.attainment), ..Self::new(notes, goal.targets, runs) }
    }

    /// The first run's figures are at the top, and every run's under `runs`.
    pub fn json(&self) -> impl Serialize {
        #[derive(Serialize)]
        struct Json<'a> {
            #[serde(flatten)]
            first: Option<&'a Summary>,
            #[serde(flatten)]
            targets: Targets,
            answer: String,
            #[serde(skip_serializing_if = "Option::is_none")]
            best_run: Option<usize>,
            notes: &'a [String],
            runs: &'a [Summary],
            #[serde(skip_serializing_if = "<[_]>::is_empty")]
            attempts: &'a [Attempt],
        }
        let Self { notes, targets, summaries, attempts, .. } = self;
        let (answer, best_run) = (self.answer(), self.best());
        Json { first: summaries.first(), targets: *targets, answer, best_run, notes, runs: summaries, attempts }
    }

    /// The runs' names, then a row for each figure.
    fn table(&self) -> Vec<Vec<String>> {
        let heading: Figure = ("", |run| Some(run.name.clone()));
        let row = |(label, cell): Figure| {
            let cells = self.summaries.iter().map(|run| cell(run).unwrap_or_else(|| "-".to_owned()));
            [label.to_owned()].into_iter().chain(cells).collect()
        };
        let has_agents = self.summaries.iter().any(|run| run.agents_unserved.is_some());
        let optional =
            OPTIONAL_FIGURES.into_iter().filter(|(_, cell)| self.summaries.iter().any(|run| cell(run).is_some()));
        [heading]
            .into_iter()
            .chain(FIGURES)
            .chain(optional)
            .chain(AGENT_FIGURES.into_iter().filter(|_| has_agents))
            .map(row)
            .collect()
    }

    fn errors(&self) -> Vec<String> {
        let causes = self.summaries.iter().flat_map(|run| run.error_causes.iter().map(move |cause| (&run.name, cause)));
        causes.map(|(name, (cause, count))| format!("{name}: {count} failed: {cause}")).collect()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // A server's words must not steer the terminal.
        let tame = |text: &str| text.replace(char::is_control, " ");
        writeln!(f, "{}\n", tame(&self.answer()))?;
        self.notes.iter().chain(&self.remarks()).try_for_each(|note| writeln!(f, "{}", tame(note)))?;
        let table = self.table();
        let width = |column: usize| table.iter().map(|row| row[column].chars().count()).max().unwrap_or(0).min(200);
        for row in &table {
            write!(f, "\n{:1$}", row[0], width(0))?;
            (1..row.len()).try_for_each(|column| write!(f, "  {:>1$}", tame(&row[column]), width(column)))?;
        }
        writeln!(f)?;
        self.errors().iter().try_for_each(|error| writeln!(f, "{}", tame(error)))
    }
}

fn time(seconds: Seconds) -> String {
    match seconds {
        ..0.1 => format!("{:.1} ms", seconds * 1000.0),
        ..1.0 => format!("{:.0} ms", seconds * 1000.0),
        ..100.0 => format!("{seconds:.2} s"),
        _ => format!("{seconds:.0} s"),
    }
}

fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}
