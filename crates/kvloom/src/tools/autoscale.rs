//! The flags with which `simulate` scales a fleet.

use anyhow::ensure;
use kvloom_bench::planning::Goal;
use kvloom_bench::simulation::{Autoscaler, Signal};
use kvloom_route::ScalingGoal;

use crate::cli::values::{number, whole};

#[derive(clap::Args)]
#[command(next_help_heading = "Autoscaling")]
pub(crate) struct AutoscaleFlags {
    /// Start with --workers and --prefill, and let an autoscaler size each role. The signal is `kvloom` (the
    /// router's workers_needed), `queue=N` (N waiting requests a worker) or `in-flight=N` (N waiting or running).
    /// A list compares them
    #[arg(long, value_name = "SIGNAL", value_delimiter = ',', group = "sizing")]
    autoscale: Vec<Signal>,
    /// The fewest workers of each role
    #[arg(long, value_name = "N", requires = "autoscale", default_value_t = 1, value_parser = whole::<usize>(1..=100_000))]
    min_workers: usize,
    /// How long a new worker takes to become ready. It counts toward worker-hours meanwhile
    #[arg(long, value_name = "SECONDS", requires = "autoscale", default_value_t = ScalingGoal::default().startup)]
    #[arg(value_parser = number(0.0..=86_400.0))]
    startup_time: f64,
    /// A role shrinks only to the largest size that was wanted within this time, as with an HPA's
    /// stabilizationWindowSeconds
    #[arg(long, value_name = "SECONDS", requires = "autoscale", default_value_t = 60.0)]
    #[arg(value_parser = number(0.0..=3600.0))]
    scale_down_window: f64,
}

impl AutoscaleFlags {
    pub(crate) fn is_on(&self) -> bool {
        !self.autoscale.is_empty()
    }

    pub(crate) fn autoscalers(
        &self,
        Goal { targets, attainment, max_workers }: Goal,
    ) -> anyhow::Result<Vec<Autoscaler>> {
        let Self { min_workers, startup_time: startup, scale_down_window, .. } = *self;
        ensure!(min_workers <= max_workers, "--min-workers must be at most --max-workers");
        let goal = ScalingGoal { ttft: targets.ttft_target_s, tpot: targets.tpot_target_s, attainment, startup };
        let autoscaler = |&signal| Autoscaler { signal, goal, min_workers, max_workers, scale_down_window };
        Ok(self.autoscale.iter().map(autoscaler).collect())
    }
}
