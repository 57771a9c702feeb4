//! `kvloom simulate`.

use std::path::PathBuf;

use anyhow::ensure;
use kvloom_api::scrape::MAX_CACHE_TOKENS;
use kvloom_bench::planning::Goal;
use kvloom_bench::report::Report;
use kvloom_bench::simulation::{Fleet, Routers};
use kvloom_bench::speeds::{Preset, Speeds};
use kvloom_route::{Policy, SchedulerConfig, UnknownPolicy};

use crate::cli::values::{named, number, whole};
use crate::routing::placement::{PickerConfigFlag, PlacementFlags};
use crate::tools::autoscale::AutoscaleFlags;
use crate::tools::report::ReportFlags;
use crate::tools::transfers::TransferFlags;
use crate::tools::workload::WorkloadFlags;
use crate::worker::ranks::RankFlags;

/// Workers, and ranks in all.
const MAX_WORKERS: u64 = 100_000;
const MAX_REPLICAS: u64 = 64;

#[derive(clap::Args)]
pub(crate) struct Command {
    /// A trace in Mooncake's format, or recorded agent sessions: a .json file, a folder, a .tar or a .tar.xz
    /// [default: a synthetic workload]
    trace: Option<PathBuf>,
    /// The number of decode workers, which answer requests. A list compares fleet sizes
    #[arg(long, visible_alias = "decode", value_name = "N", value_delimiter = ',', default_value = "8")]
    #[arg(value_parser = whole::<usize>(1..=MAX_WORKERS))]
    workers: Vec<usize>,
    /// The number of prefill workers, which compute long prompts for the decode workers
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = whole::<usize>(0..=MAX_WORKERS))]
    prefill: usize,
    /// How a worker is chosen: cost, round-robin, least-load, weighted or lmetric. A list, or `all`, compares them
    /// with each other and with --picker-config [default: cost, unless --picker-config is given]
    #[arg(long, value_delimiter = ',', value_parser = policies)]
    policy: Vec<Policies>,
    /// A worker's speeds, as estimated for a model on some GPUs
    #[arg(long, default_value = Preset::ALL[0].name, value_parser = named(Preset::ALL, |preset| preset.name))]
    preset: Preset,
    /// A worker's speeds, as `kvloom bench --calibrate` measured them
    #[arg(long, value_name = "FILE", conflicts_with = "preset")]
    calibration: Option<PathBuf>,
    /// The size of each worker's KV cache [default: the preset's or the calibration's]
    #[arg(long, value_name = "TOKENS", value_parser = whole::<u64>(1..=MAX_CACHE_TOKENS))]
    cache_tokens: Option<u64>,
    /// Replicas of the router. Each request goes to one of them at random
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = whole::<usize>(1..=MAX_REPLICAS))]
    replicas: usize,
    /// The time that one replica's updates take to reach the others through the shared state
    #[arg(long, value_name = "SECONDS", default_value_t = 0.001, value_parser = number(0.0..=60.0))]
    share_delay: f64,
    /// The replicas share nothing, like routers that run without --shared-state
    #[arg(long, conflicts_with = "share_delay")]
    no_shared_state: bool,
    /// Seeds the workload and the routing, so that a run can be repeated
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Find the smallest fleet that meets the targets, unsplit and with the best share of prefill workers
    #[arg(long, help_heading = "Planning", group = "sizing", conflicts_with_all = ["workers", "prefill"])]
    plan: bool,
    /// The share of requests that must meet the latency targets, with --plan or --autoscale
    #[arg(long, value_name = "SHARE", help_heading = "Planning", requires = "sizing")]
    #[arg(default_value_t = 0.9, value_parser = number(0.01..=1.0))]
    attainment: f64,
    /// The largest fleet that --plan tries, or the most workers that --autoscale gives each role
    #[arg(long, value_name = "N", help_heading = "Planning", requires = "sizing")]
    #[arg(default_value_t = 256, value_parser = whole::<usize>(1..=MAX_WORKERS))]
    max_workers: usize,
    #[command(flatten)]
    autoscale: AutoscaleFlags,
    #[command(flatten)]
    transfers: TransferFlags,
    #[command(flatten)]
    workload: WorkloadFlags,
    #[command(flatten)]
    picker_config: PickerConfigFlag,
    #[command(flatten)]
    placement: PlacementFlags,
    #[command(flatten)]
    ranks: RankFlags,
    #[command(flatten)]
    report: ReportFlags,
}

#[derive(Clone)]
struct Policies(Vec<Policy>);

fn policies(name: &str) -> Result<Policies, UnknownPolicy> {
    Ok(Policies(if name == "all" { Policy::ALL.into() } else { vec![name.parse()?] }))
}

impl Command {
    pub(crate) fn run(self) -> anyhow::Result<()> {
        let mut speeds = self.calibration.as_deref().map_or_else(|| Ok(self.preset.speeds()), Speeds::read)?;
        speeds.cache_tokens = self.cache_tokens.unwrap_or(speeds.cache_tokens);
        let transfers =
            self.transfers.apply(&mut speeds, self.calibration.is_none().then(|| self.preset.kv_bytes()))?;
        let schedulers = self.schedulers()?;
        let fleets = self.fleets(&schedulers, &speeds)?;
        let (workload, description) = self.workload.build(self.trace.as_deref(), self.seed)?;
        self.report.prepare()?;

        let worker = format!("Simulated workers: {}; {} tokens of cache each", speeds.source, speeds.cache_tokens);
        let (mut notes, targets) = (vec![worker, description], self.report.targets());
        notes.extend(transfers);
        if self.replicas > 1 {
            let shared = if self.no_shared_state { "nothing" } else { "their state" };
            notes.push(format!("Routers: {} replicas, which share {shared}", self.replicas));
        }
        let goal = Goal { targets, attainment: self.attainment, max_workers: self.max_workers };
        if self.plan {
            return self.report.write(&Report::of_plan(notes, goal, goal.plan(&fleets, &workload, self.seed)?));
        }
        let runs = if self.autoscale.is_on() {
            let scalers = self.autoscale.autoscalers(goal)?;
            let pairs = fleets.iter().flat_map(|fleet| scalers.iter().map(move |&scaler| (fleet, scaler)));
            pairs.map(|(fleet, scaler)| fleet.autoscale(&workload, scaler, self.seed)).collect()
        } else {
            fleets.iter().map(|fleet| fleet.simulate(&workload, self.seed)).collect()
        };
        self.report.write(&Report::new(notes, targets, runs))
    }

    fn schedulers(&self) -> anyhow::Result<Vec<SchedulerConfig>> {
        let (config, affinity) = (self.picker_config.read()?, &self.ranks.conversations);
        let policies = self.policy.iter().flat_map(|Policies(policies)| policies);
        let by_policy = policies.map(|&policy| self.placement.scheduler(Some(policy), affinity, None));
        let other = (config.is_some() || self.policy.is_empty())
            .then(|| self.placement.scheduler(None, affinity, config.as_ref()));
        by_policy.chain(other).collect()
    }

    fn fleets<'a>(&self, schedulers: &'a [SchedulerConfig], speeds: &'a Speeds) -> anyhow::Result<Vec<Fleet<'a>>> {
        let (mut fleets, ranks) = (Vec::new(), self.ranks.data_parallel_size);
        let routers =
            Routers { replicas: self.replicas, share_delay: (!self.no_shared_state).then_some(self.share_delay) };
        for &workers in &self.workers {
            let most = match (self.plan, self.autoscale.is_on()) {
                (true, _) => self.max_workers,
                (_, true) => self.max_workers * (1 + usize::from(self.prefill > 0)),
                _ => workers + self.prefill,
            };
            ensure!(
                (most * ranks * self.replicas) as u64 <= MAX_WORKERS,
                "a simulated fleet has at most {MAX_WORKERS} ranks in all, counted once for each replica"
            );
            fleets.extend(schedulers.iter().map(|scheduler| Fleet {
                scheduler,
                workers,
                prefill_workers: self.prefill,
                ranks,
                speeds,
                routers,
            }));
        }
        Ok(fleets)
    }
}
