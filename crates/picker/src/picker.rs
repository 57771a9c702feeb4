//! The picker's settings and state.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use kvloom_config::Parser;
use kvloom_fleet::{Fleet, FleetConfig, StartError};
use kvloom_net::intake::Intake;
use tokio::sync::watch;

use crate::metrics::Metrics;

#[derive(Clone, Debug)]
pub struct PickerOptions {
    /// The parsers that say which paths have bodies to read.
    pub parsers: Vec<Parser>,
    /// Requests go to this port of the chosen pod, whose sidecar hands them to the chosen rank.
    pub primary_port: Option<u16>,
    /// Whether a response names who served it, as conformance tests want.
    pub echoes_served: bool,
    /// The pool's name in the metrics.
    pub pool_name: String,
    /// Workers' readings that are older than this are left out of the pool's ready endpoints and averages.
    pub stale_after: Duration,
    /// The most bytes of a request's whole body.
    pub max_body_size: usize,
    /// The most bytes of a gRPC message from Envoy.
    pub max_receive_size: usize,
    /// The most bytes of a gRPC message to Envoy.
    pub max_send_size: usize,
    /// The bytes that all request bodies in flight may take together. More get 503.
    pub max_total_body_size: usize,
    /// How long a request's body may take to arrive.
    pub body_timeout: Duration,
    pub obeys_subsets: bool,
    /// Whether the processor's own port answers health checks, and always with SERVING.
    pub health_on_processor_port: bool,
    /// Whether this replica leads, if there is an election.
    pub leads: Option<watch::Receiver<bool>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    Serving,
    /// The picker is unready, and serves whoever still comes.
    Draining,
    /// Requests that wait are turned away.
    Closing,
}

pub struct Picker {
    pub(crate) options: PickerOptions,
    pub(crate) intake: Intake,
    pub(crate) fleet: Arc<Fleet>,
    pub(crate) metrics: Metrics,
    pub(crate) phase: watch::Sender<Phase>,
    /// Whether the proxy has ever shown the end of a reply. It may be set to show none.
    pub(crate) sees_replies: AtomicBool,
}

impl Picker {
    pub async fn start(mut config: FleetConfig, options: PickerOptions) -> Result<Arc<Self>, StartError> {
        // Envoy sends the requests, and the pool lists only pods that are ready.
        (config.scheduler.behind_sidecar, config.checks_health) = (true, false);
        let fleet = Fleet::start(config, Vec::new()).await?;
        let intake = Intake::new(options.max_body_size, options.max_total_body_size);
        let metrics = Metrics::new(&fleet, options.pool_name.clone());
        let (phase, sees_replies) = (watch::Sender::new(Phase::Serving), AtomicBool::new(false));
        Ok(Arc::new(Self { options, intake, fleet, metrics, phase, sees_replies }))
    }

    /// Fails the readiness check from now on.
    pub fn drain(&self) {
        self.phase.send_replace(Phase::Draining);
    }
}
