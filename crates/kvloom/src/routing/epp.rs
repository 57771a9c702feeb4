//! `kvloom epp`, with llm-d's flags and defaults.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use bytesize::ByteSize;
use futures_util::FutureExt;
use futures_util::future::OptionFuture;
use humantime::parse_duration;
use kvloom_api::{AutoSpans, limits};
use kvloom_config::{MetricsDefaults, PickerConfig};
use kvloom_disagg::Connector;
use kvloom_fleet::Election;
use kvloom_net::{ServerTls, Timeouts, TlsPolicy, serve_with};
use kvloom_picker::{Picker, PickerOptions};
use tokio::sync::watch;

use crate::cli::go_flags::{LoggingFlags, go_style};
use crate::cli::listen::{bind, stop_signal};
use crate::cli::telemetry::trace_by_environment;
use crate::cli::tls::{Serving, scheme};
use crate::cli::values::time_limit;
use crate::routing::placement::{SchedulerFlags, note_unused, read_picker_config};
use crate::routing::pool::{Found, PoolFlags, pod_name};
use crate::routing::scaling::DeletionCostFlag;
use crate::routing::shared::SharedFlags;
use crate::worker::ranks::AffinityFlags;

#[derive(clap::Args)]
#[command(args_override_self = true, mut_args = go_style)]
pub(crate) struct Command {
    /// An EndpointPickerConfig [default: kvloom's own policy]
    #[arg(id = "picker_config", long = "config-file", value_name = "FILE", conflicts_with = "config_text")]
    config_file: Option<PathBuf>,
    /// The text of an EndpointPickerConfig, in place of --config-file
    #[arg(long, value_name = "YAML", allow_hyphen_values = true)]
    config_text: Option<String>,
    /// Let the config use the plugins that llm-d calls experimental
    #[arg(long)]
    allow_experimental_plugins: Option<bool>,
    /// Elect a leader among the replicas through a Kubernetes Lease. Only the leader reports ready
    #[arg(long)]
    ha_enable_leader_election: Option<bool>,
    /// How long to keep serving after SIGTERM, while reporting not ready. A second signal ends the wait
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = parse_duration)]
    drain_timeout: Duration,
    /// Ignore Envoy's subset hint, which limits the endpoints that a request may go to
    #[arg(long)]
    disable_endpoint_subset_filter: Option<bool>,
    /// Send Envoy every candidate's score, as dynamic metadata
    #[arg(long)]
    emit_endpoint_scores: Option<bool>,
    /// The pause between two fetches of a worker's metrics; at least 50ms
    #[arg(long, value_name = "DURATION", default_value = "50ms", value_parser = parse_duration)]
    refresh_metrics_interval: Duration,
    /// The scheme of the workers' metrics URLs, unless the config's metrics-data-source gives another
    #[arg(long, value_name = "SCHEME", default_value = "http", value_parser = ["http", "https"])]
    model_server_metrics_scheme: String,
    /// The path of the workers' metrics, unless the config's metrics-data-source gives another [default: /metrics]
    #[arg(long, value_name = "PATH")]
    model_server_metrics_path: Option<String>,
    /// Skip verifying workers' certificates when fetching metrics over HTTPS, unless the config sets this
    /// [default: true]
    #[arg(long)]
    model_server_metrics_https_insecure_skip_verify: Option<bool>,
    /// Leave a worker out of the pool's ready endpoints and averages once its metrics are this old
    #[arg(long, value_name = "DURATION", default_value = "2s", value_parser = parse_duration)]
    metrics_staleness_threshold: Duration,
    /// The --auto-spans that the workers run with, so that the picker counts the same documents
    #[arg(long, value_name = "SEPARATOR", num_args = 0..=1, default_missing_value = "")]
    auto_spans: Option<String>,
    /// The --kv-connector that the sidecars run with. With offloading, vLLM workers pull prefixes from each other
    #[arg(long, value_name = "NAME", default_value_t)]
    kv_connector: Connector,
    /// Export OpenTelemetry traces to the receiver in OTEL_EXPORTER_OTLP_ENDPOINT
    #[arg(long)]
    tracing: Option<bool>,
    #[command(flatten)]
    scheduler: SchedulerFlags,
    #[command(flatten)]
    conversations: AffinityFlags,
    #[command(flatten)]
    ports: PortFlags,
    #[command(flatten)]
    pool: PoolFlags,
    #[command(flatten)]
    shared: SharedFlags,
    #[command(flatten)]
    deletion_costs: DeletionCostFlag,
    #[command(flatten)]
    tolerated: ToleratedFlags,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Server")]
struct PortFlags {
    /// The address to listen on [default: every interface]
    #[arg(long)]
    host: Option<String>,
    /// The port that Envoy connects to; 0 takes a free one
    #[arg(long, value_name = "PORT", default_value_t = 9002)]
    grpc_port: u16,
    /// The port of gRPC health checks, without TLS
    #[arg(long, value_name = "PORT", default_value_t = 9003)]
    grpc_health_port: u16,
    /// The port of /metrics, the live page and /kvloom/explain
    #[arg(long, value_name = "PORT", default_value_t = 9090)]
    metrics_port: u16,
    /// Answer health checks on Envoy's port too, always with SERVING
    #[arg(long)]
    health_checking: Option<bool>,
    /// Use TLS on Envoy's port [default: true]
    #[arg(long)]
    secure_serving: Option<bool>,
    /// A folder with tls.crt and tls.key, which may be replaced at any time [default: a self-signed certificate]
    #[arg(long, value_name = "FOLDER")]
    cert_path: Option<String>,
    /// Serve Envoy's port only to clients whose certificate is signed by one in this file
    #[arg(long, value_name = "FILE", default_value = "", hide_default_value = true)]
    client_ca_file: String,
    /// The oldest TLS version to accept: VersionTLS12 or VersionTLS13. Versions before 1.2 are never served
    #[arg(long, value_name = "VERSION", default_value = "VersionTLS12")]
    tls_min_version: String,
    /// The cipher suites to allow with TLS 1.2, such as TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256
    #[arg(long, value_name = "NAMES")]
    tls_cipher_suites: Vec<String>,
    /// With Kubernetes, require a bearer token on the metrics port, which RBAC allows to get the path [default: true]
    #[arg(long)]
    metrics_endpoint_auth: Option<bool>,
    /// Serve /metrics over TLS, with the tls.crt and tls.key in this folder
    #[arg(long, value_name = "FOLDER")]
    metrics_cert_dir: Option<String>,
    /// Serve the metrics port only to clients whose certificate is signed by one in this file
    #[arg(long, value_name = "FILE", default_value = "", hide_default_value = true)]
    metrics_client_ca_file: String,
    /// The largest gRPC message that the picker accepts from Envoy
    #[arg(long, value_name = "SIZE", default_value = "4MiB")]
    grpc_max_recv_msg_size: ByteSize,
    /// The largest gRPC message that the picker sends to Envoy [default: no limit]
    #[arg(long, value_name = "SIZE")]
    grpc_max_send_msg_size: Option<ByteSize>,
    /// The largest request body to accept. A larger one gets 413
    #[arg(long, value_name = "SIZE", default_value_t = ByteSize(limits::BODY_BYTES as u64))]
    max_body_size: ByteSize,
    /// The most memory that all request bodies in flight may take; more get 503. It is at least --max-body-size
    #[arg(long, value_name = "SIZE", default_value_t = ByteSize(limits::TOTAL_BODY_BYTES as u64))]
    max_total_body_size: ByteSize,
    /// How long a client may take to send a body; 0 is no limit [default: 10m]
    #[arg(long, value_name = "DURATION", value_parser = time_limit)]
    client_timeout: Option<Duration>,
}

/// Manifests pass these to llm-d.
#[derive(clap::Args)]
struct ToleratedFlags {
    #[arg(long, hide = true, aliases = ["enable-cert-reload", "enable-grpc-stream-metrics"])]
    enable_pprof: Option<bool>,
    #[arg(long, hide = true, value_parser = parse_duration)]
    refresh_prometheus_metrics_interval: Option<Duration>,
    #[arg(long, hide = true)]
    #[arg(aliases = ["total-running-requests-metric", "kv-cache-usage-percentage-metric", "lora-info-metric", "cache-info-metric"])]
    total_queued_requests_metric: Option<String>,
    #[command(flatten)]
    _logging: LoggingFlags,
}

impl Command {
    pub(crate) async fn run(self) -> anyhow::Result<()> {
        trace_by_environment(self.tracing, "epp")?;
        let (config, ports) = (self.config()?, &self.ports);
        let mut fleet = self.scheduler.fleet(&self.conversations, Some(&config), self.kv_connector)?;
        let (tls, metrics_tls) = ports.tls()?;
        let found = self.pool.open(config.endpoints_file.clone(), &fleet.scheduler)?;
        fleet.deletion_costs = self.deletion_costs.open(found.as_ref())?;
        let Found { pool, name, identity, cluster } =
            found.context("give --pool-name, --endpoint-selector or --endpoints-file")?;
        fleet.shared_state = self.shared.open(Some(&identity), [].iter())?;
        let election = match (&cluster, self.ha_enable_leader_election) {
            (Some((cluster, namespace)), Some(true)) => {
                Some(Election::new(cluster.clone(), namespace, format!("epp-{namespace}-{name}.llm-d.ai"), &pod_name()))
            }
            (None, Some(true)) => bail!("--ha-enable-leader-election needs Kubernetes, not a file of endpoints"),
            _ => None,
        };
        let host = ports.host.as_deref();
        let processor = bind(host, ports.grpc_port).await?;
        let (health, metrics) = (bind(host, ports.grpc_health_port).await?, bind(host, ports.metrics_port).await?);
        let (leader, leads) = watch::channel(false);
        (fleet.pool, fleet.auto_spans) = (Some(pool), self.auto_spans.as_deref().map(AutoSpans::new));
        fleet.refresh_interval = self.refresh_metrics_interval.max(fleet.refresh_interval);
        let picker = Picker::start(fleet, self.options(config, name, election.is_some().then_some(leads))).await?;

        let signal = stop_signal()?.shared();
        let stop = async {
            signal.clone().await;
            picker.drain();
            tracing::info!("draining for {}", humantime::format_duration(self.drain_timeout));
            if let Ok(second) = stop_signal() {
                _ = tokio::time::timeout(self.drain_timeout, second).await;
            }
        };
        let stop = stop.shared();
        tracing::info!("metrics are at {}://{}/metrics", scheme(&metrics_tls), metrics.local_addr()?);
        tracing::info!("health checks are at http://{}", health.local_addr()?);
        tracing::info!("listening on {}://{}", scheme(&tls), processor.local_addr()?);
        let gate = cluster.filter(|_| ports.metrics_endpoint_auth != Some(false)).map(|(cluster, _)| cluster);
        tokio::join!(
            picker.clone().serve(processor, tls, stop.clone()),
            picker.clone().serve_health(health, stop.clone()),
            serve_with(metrics, metrics_tls, picker.clone().operator_app(gate), Timeouts::default(), stop.clone()),
            OptionFuture::from(election.map(|election| election.run(leader, signal.clone()))),
        );
        Ok(())
    }

    fn config(&self) -> anyhow::Result<PickerConfig> {
        ensure!(
            self.tolerated.total_queued_requests_metric.is_none(),
            "the --*-metric flags are gone; name the series in core-metrics-extractor's engineConfigs"
        );
        let mut config = match (&self.config_file, self.config_text.as_deref()) {
            (Some(path), _) => read_picker_config(path)?,
            (None, None | Some("")) => PickerConfig::default(),
            (None, Some(text)) => PickerConfig::compile(text).context("--config-text")?,
        };
        ensure!(
            config.experimental.is_empty() || self.allow_experimental_plugins == Some(true),
            "--allow-experimental-plugins is needed for {}",
            config.experimental.join(", ")
        );
        note_unused(&config);
        config.data.default_metrics_to(&MetricsDefaults {
            is_https: self.model_server_metrics_scheme == "https",
            path: self.model_server_metrics_path.clone().filter(|path| !path.is_empty()),
            insecure_skip_verify: self.model_server_metrics_https_insecure_skip_verify,
        });
        config.scheduler.emit_scores = self.emit_endpoint_scores == Some(true);
        Ok(config)
    }

    fn options(&self, config: PickerConfig, pool_name: String, leads: Option<watch::Receiver<bool>>) -> PickerOptions {
        let bytes = |size: ByteSize| size.as_u64().try_into().unwrap_or(usize::MAX);
        PickerOptions {
            pool_name,
            parsers: config.parsers,
            primary_port: config.primary_port,
            echoes_served: config.echoes_served,
            stale_after: self.metrics_staleness_threshold,
            max_body_size: bytes(self.ports.max_body_size),
            max_total_body_size: bytes(self.ports.max_total_body_size),
            body_timeout: self.ports.client_timeout.unwrap_or(Timeouts::default().client),
            max_receive_size: bytes(self.ports.grpc_max_recv_msg_size),
            max_send_size: self.ports.grpc_max_send_msg_size.map_or(usize::MAX, bytes),
            obeys_subsets: self.disable_endpoint_subset_filter != Some(true),
            health_on_processor_port: self.ports.health_checking == Some(true),
            leads,
        }
    }
}

impl PortFlags {
    /// The TLS of Envoy's port, and that of the metrics port.
    fn tls(&self) -> anyhow::Result<(Option<ServerTls>, Option<ServerTls>)> {
        let policy = TlsPolicy::named(&self.tls_min_version, &self.tls_cipher_suites).context("--tls-min-version")?;
        let open = |serving: Serving, client_roots: &str, http2, needs: &str| {
            let client_roots = Some(client_roots).filter(|path| !path.is_empty()).map(PathBuf::from);
            ensure!(client_roots.is_none() || !matches!(serving, Serving::Plain), "{needs}");
            Ok(serving.open(&TlsPolicy { client_roots, http2, ..policy.clone() })?)
        };
        let processor = Serving::new(self.secure_serving != Some(false), self.cert_path.as_deref());
        let metrics = Serving::if_given(self.metrics_cert_dir.as_deref());
        Ok((
            open(processor, &self.client_ca_file, true, "--client-ca-file needs --secure-serving")?,
            open(metrics, &self.metrics_client_ca_file, false, "--metrics-client-ca-file needs --metrics-cert-dir")?,
        ))
    }
}
