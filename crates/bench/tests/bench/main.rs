mod agents;
mod load;
mod policies;
mod scaling;
mod simulation;
mod traces;
mod transfers;

use kvloom_bench::run::{Summary, Targets};
use kvloom_bench::simulation::{Fleet, Routers};
use kvloom_bench::speeds::Speeds;
use kvloom_bench::workload::{TraceOptions, Workload};
use kvloom_route::{PolicyConfig, SchedulerConfig};

const TARGETS: Targets = Targets { ttft_target_s: 5.0, tpot_target_s: 0.1 };

/// A thousand prompt tokens take a second, and a step ten milliseconds.
fn speeds() -> Speeds {
    Speeds {
        version: 1,
        source: String::new(),
        request_s: 0.0,
        step_s: 0.01,
        prefill_token_s: 0.001,
        prefill_pair_s: 0.0,
        decode_token_s: 0.0,
        decode_pair_s: 0.0,
        transfer_token_s: 0.0,
        cache_tokens: 100_000,
        max_batch_tokens: 512,
        max_sequences: 64,
        message_tokens: 0,
        preamble_tokens: 0,
        transfers: Default::default(),
    }
}

fn fleet(workers: usize, speeds: &Speeds) -> Fleet<'_> {
    static COST: std::sync::LazyLock<SchedulerConfig> = std::sync::LazyLock::new(SchedulerConfig::default);
    Fleet { scheduler: &COST, workers, prefill_workers: 0, ranks: 1, speeds, routers: Routers::default() }
}

fn simulate(fleet: Fleet, workload: &Workload) -> Summary {
    fleet.simulate(workload, 0).summary(TARGETS)
}

/// A request of whole blocks, at a time in seconds.
fn row(time: u64, blocks: &[u64], output: u32) -> String {
    let (timestamp, input) = (1000 * time, 512 * blocks.len());
    format!(
        r#"{{"timestamp": {timestamp}, "input_length": {input}, "output_length": {output}, "hash_ids": {blocks:?}}}"#
    )
}

fn read(text: &str) -> anyhow::Result<Workload> {
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(file.path(), text)?;
    Workload::read_trace(file.path(), TraceOptions::default())
}

fn trace(rows: &[String]) -> Workload {
    read(&rows.join("\n")).unwrap()
}

#[track_caller]
fn assert_near(value: Option<f64>, expected: f64) {
    assert!((value.unwrap() / expected - 1.0).abs() < 0.06, "{value:?} is not near {expected}");
}
