//! The flags for autoscaling, which `route`, `serve` and `epp` share.

use std::time::Duration;

use anyhow::{Context, ensure};
use kvloom_fleet::DeletionCosts;
use kvloom_route::ScalingGoal;

use crate::cli::values::number;
use crate::routing::pool::Found;

const MIN_INTERVAL: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
#[command(next_help_heading = "Autoscaling")]
pub(crate) struct GoalFlags {
    /// The time to the first token for which kvloom_router_workers_needed sizes the fleet
    #[arg(long, value_name = "SECONDS", default_value_t = ScalingGoal::default().ttft)]
    #[arg(value_parser = number(0.0..=86_400.0))]
    ttft_target: f64,
    /// The mean time per output token for which kvloom_router_workers_needed sizes the fleet
    #[arg(long, value_name = "SECONDS", default_value_t = ScalingGoal::default().tpot)]
    #[arg(value_parser = number(0.0..=86_400.0))]
    tpot_target: f64,
    /// The share of requests that must meet --ttft-target and --tpot-target
    #[arg(long, value_name = "SHARE", default_value_t = ScalingGoal::default().attainment)]
    #[arg(value_parser = number(0.01..=1.0))]
    attainment: f64,
    /// How long a new worker takes to become ready. A rising load is extrapolated that far ahead
    #[arg(long, value_name = "SECONDS", default_value_t = ScalingGoal::default().startup)]
    #[arg(value_parser = number(0.0..=86_400.0))]
    startup_time: f64,
}

impl GoalFlags {
    pub(crate) fn goal(&self) -> ScalingGoal {
        let Self { ttft_target: ttft, tpot_target: tpot, attainment, startup_time: startup } = *self;
        ScalingGoal { ttft, tpot, attainment, startup }
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Autoscaling")]
pub(crate) struct DeletionCostFlag {
    /// Set each pod's deletion cost to the worth of its cache this often, such as 30s, so that Kubernetes removes the
    /// cheapest first. It needs the right to patch pods [default: never]
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    pod_deletion_cost_interval: Option<Duration>,
}

impl DeletionCostFlag {
    pub(crate) fn open(&self, found: Option<&Found>) -> anyhow::Result<Option<DeletionCosts>> {
        let Some(interval) = self.pod_deletion_cost_interval else { return Ok(None) };
        ensure!(interval >= MIN_INTERVAL, "--pod-deletion-cost-interval must be at least 1s");
        let (cluster, namespace) = found
            .and_then(|found| found.cluster.clone())
            .context("--pod-deletion-cost-interval needs Kubernetes: give --pool-name or --endpoint-selector")?;
        Ok(Some(DeletionCosts { cluster, namespace, interval }))
    }
}
