//! Resolves and checks the sidecar's options. No I/O.

use std::num::{NonZeroU32, NonZeroU64};
use std::time::Duration;

use anyhow::{Context, ensure};
use bytesize::ByteSize;
use kvloom_api::limits;
use kvloom_disagg::{Config, Connector, MoriioConfig, MoriioHosts, MoriioPorts, P2pPorts, Retries};
use kvloom_fleet::discovery::PoolQuery;
use kvloom_net::{ReplyTimeouts, Timeouts, TlsPolicy, Trust};
use kvloom_proxy::{DnsConfig, SidecarConfig};

use super::flags::{Flags, MoriioFlags, Options, Stage};
use crate::cli::environment::Env;
use crate::cli::tls::Serving;
use crate::disagg::connector_ports::{ConnectorPorts, check_ports};
use crate::routing::pool::named_pool;

#[derive(Debug)]
pub(crate) struct Settings {
    pub sidecar: SidecarConfig,
    /// `None` is every interface, here and for the metrics.
    pub host: Option<String>,
    pub serving: Serving,
    pub metrics_serving: Serving,
    pub tls_policy: TlsPolicy,
    pub client_timeout: Duration,
    pub metrics: Option<(Option<String>, u16)>,
    /// The pool whose pods alone may be called.
    pub allowlist: Option<PoolQuery>,
    pub tracing: Option<bool>,
}

impl Settings {
    /// A flag beats YAML, which beats the environment. `file` is the text of `--configuration-file`.
    pub(crate) fn resolve(
        flags: Flags,
        file: Option<&str>,
        env: impl Fn(&str) -> Option<String>,
    ) -> anyhow::Result<Self> {
        let env = Env(&env);
        let text = file.or(flags.configuration.as_deref()).unwrap_or("");
        let yaml = serde_saphyr::from_str::<Option<Options>>(text);
        let yaml = yaml.map_err(|error| anyhow::anyhow!("bad configuration: {}", error.without_snippet()))?;
        crate::cli::yaml::refuse_blanks(text, &[]).context("bad configuration")?;
        let options = flags.options.over(yaml.unwrap_or_default());
        let allowlist = allowlist(&options, &env)?;

        let (port, ranks) = (options.port.unwrap_or(8000), options.data_parallel_size.unwrap_or(1));
        let model_server_port = options.model_server_port.unwrap_or(8200);
        ensure!(ranks > 0, "--data-parallel-size must be at least 1");
        if (port, ranks) != (0, 1) {
            check_ports("--port", port, ranks)?;
        }
        check_ports("--model-server-port", model_server_port, ranks)?;
        let seconds = |name, default| Duration::from_secs(env.parsed(name).map_or(default, NonZeroU64::get));
        let sidecar = SidecarConfig {
            protocol: protocol(&options, flags.moriio, &env, port, ranks)?,
            port,
            model_server_port,
            ranks,
            pod_ip: env.text("POD_IP").unwrap_or_default(),
            sample_prefillers: options
                .enable_prefiller_sampling
                .unwrap_or_else(|| env.is_on("ENABLE_PREFILLER_SAMPLING")),
            prefiller_tls: options.trust(Stage::Prefiller),
            decoder_tls: options.trust(Stage::Decoder),
            encoder_tls: options.trust(Stage::Encoder),
            max_idle_per_host: given(options.max_idle_conns_per_host).unwrap_or(1024),
            max_body_size: options.max_body_size.unwrap_or(ByteSize::mib(512)).as_u64().try_into()?,
            max_total_body_size: options
                .max_total_body_size
                .map_or(Ok(limits::TOTAL_BODY_BYTES), |size| size.as_u64().try_into())?,
            reply_timeouts: ReplyTimeouts {
                first_byte: options.reply_timeout.unwrap_or(ReplyTimeouts::default().first_byte),
                stall: options.stall_timeout.unwrap_or(ReplyTimeouts::default().stall),
            },
            behind_coordinator: options.behind_coordinator == Some(true),
            allow_handover: options.allow_handover == Some(true),
            pool: None,
            dns: DnsConfig {
                ttl: seconds("MORIIO_DNS_RESOLVE_TTL_SECONDS", 30),
                timeout: seconds("MORIIO_DNS_RESOLVE_TIMEOUT_SECONDS", 5),
            },
        };
        let serving = Serving::new(options.secure_proxy != Some(false), options.cert_path.as_deref());
        let metrics_serving = Serving::if_given(options.metrics_cert_dir.as_deref());
        let (version, suites) = (options.tls_min_version.unwrap_or_default(), options.tls_cipher_suites);
        let tls_policy = TlsPolicy::named(&version, &suites.unwrap_or_default()).context("--tls-min-version")?;
        let host = given(options.host);
        let metrics = match given(options.metrics_port) {
            Some(port) => Some((None, port)),
            None => env.text("MORIIO_METRICS_ADDR").map(|address| metrics_address(&address)).transpose()?,
        };
        let metrics = metrics.map(|(own_host, port)| (own_host.or(host.clone()), port));
        let client_timeout = options.client_timeout.unwrap_or(Timeouts::default().client);
        Ok(Self {
            sidecar,
            host,
            serving,
            metrics_serving,
            tls_policy,
            client_timeout,
            metrics,
            allowlist,
            tracing: options.tracing,
        })
    }
}

/// To llm-d, zero and the empty string say nothing.
fn given<T: Default + PartialEq>(value: Option<T>) -> Option<T> {
    value.filter(|value| *value != T::default())
}

impl Options {
    fn over(self, yaml: Self) -> Self {
        let yaml_model_server_port = given(yaml.model_server_port).or(given(yaml.vllm_port));
        Self {
            host: self.host.or(yaml.host),
            port: self.port.or(given(yaml.port)),
            model_server_port: self.model_server_port.or(self.vllm_port).or(yaml_model_server_port),
            vllm_port: None,
            data_parallel_size: self.data_parallel_size.or(given(yaml.data_parallel_size)),
            kv_connector: self.kv_connector.or(yaml.kv_connector),
            ec_connector: self.ec_connector.or(yaml.ec_connector),
            enable_prefiller_sampling: self.enable_prefiller_sampling.or(yaml.enable_prefiller_sampling),
            prefill_max_retries: self.prefill_max_retries.or(yaml.prefill_max_retries),
            prefill_retry_backoff: self.prefill_retry_backoff.or(yaml.prefill_retry_backoff),
            mooncake_bootstrap_port: self.mooncake_bootstrap_port.or(given(yaml.mooncake_bootstrap_port)),
            sglang_bootstrap_port: self.sglang_bootstrap_port.or(given(yaml.sglang_bootstrap_port)),
            p2p_connector_port: self.p2p_connector_port.or(given(yaml.p2p_connector_port)),
            enable_p2p_pull: self.enable_p2p_pull.or(yaml.enable_p2p_pull),
            decode_chunk_size: self.decode_chunk_size.or(yaml.decode_chunk_size),
            secure_proxy: self.secure_proxy.or(yaml.secure_proxy),
            cert_path: self.cert_path.or(yaml.cert_path),
            tls_min_version: self.tls_min_version.or(yaml.tls_min_version),
            tls_cipher_suites: self.tls_cipher_suites.or(yaml.tls_cipher_suites),
            prefiller_use_tls: self.prefiller_use_tls.or(yaml.prefiller_use_tls),
            decoder_use_tls: self.decoder_use_tls.or(yaml.decoder_use_tls),
            prefiller_tls_insecure_skip_verify: self
                .prefiller_tls_insecure_skip_verify
                .or(yaml.prefiller_tls_insecure_skip_verify),
            decoder_tls_insecure_skip_verify: self
                .decoder_tls_insecure_skip_verify
                .or(yaml.decoder_tls_insecure_skip_verify),
            enable_tls: self.enable_tls.or(yaml.enable_tls),
            tls_insecure_skip_verify: self.tls_insecure_skip_verify.or(yaml.tls_insecure_skip_verify),
            enable_ssrf_protection: self.enable_ssrf_protection.or(yaml.enable_ssrf_protection),
            inference_pool: self.inference_pool.or(given(yaml.inference_pool)),
            pool_group: self.pool_group.or(yaml.pool_group),
            max_idle_conns_per_host: self.max_idle_conns_per_host.or(yaml.max_idle_conns_per_host),
            max_body_size: self.max_body_size.or(yaml.max_body_size),
            max_total_body_size: self.max_total_body_size.or(yaml.max_total_body_size),
            reply_timeout: self.reply_timeout.or(yaml.reply_timeout),
            stall_timeout: self.stall_timeout.or(yaml.stall_timeout),
            client_timeout: self.client_timeout.or(yaml.client_timeout),
            behind_coordinator: self.behind_coordinator.or(yaml.behind_coordinator),
            allow_handover: self.allow_handover.or(yaml.allow_handover),
            tracing: self.tracing.or(yaml.tracing),
            metrics_port: self.metrics_port.or(yaml.metrics_port),
            metrics_cert_dir: self.metrics_cert_dir.or(yaml.metrics_cert_dir),
        }
    }

    fn trust(&self, stage: Stage) -> Option<Trust> {
        let lists = |stages: &Option<Vec<Stage>>| stages.as_ref().is_some_and(|stages| stages.contains(&stage));
        // llm-d's older switches, one for each stage.
        let [uses_tls, skips_check] = match stage {
            Stage::Prefiller => [self.prefiller_use_tls, self.prefiller_tls_insecure_skip_verify],
            Stage::Decoder => [self.decoder_use_tls, self.decoder_tls_insecure_skip_verify],
            Stage::Encoder | Stage::Blank => [None; 2],
        }
        .map(|switch| switch == Some(true));
        let trust =
            if skips_check || lists(&self.tls_insecure_skip_verify) { Trust::Anybody } else { Trust::SystemRoots };
        (uses_tls || lists(&self.enable_tls)).then_some(trust)
    }
}

fn allowlist(options: &Options, env: &Env) -> anyhow::Result<Option<PoolQuery>> {
    let named = given(options.inference_pool.clone().or_else(|| env.text("INFERENCE_POOL")));
    let pool = named
        .map(|name| named_pool("--inference-pool", &name, "default", given(options.pool_group.clone())))
        .transpose()?;
    let is_on = options.enable_ssrf_protection == Some(true);
    ensure!(!is_on || pool.is_some(), "--enable-ssrf-protection requires --inference-pool");
    Ok(pool.filter(|_| is_on).map(|pool| PoolQuery { with_policies: false, ..pool }))
}

fn protocol(options: &Options, moriio: MoriioFlags, env: &Env, port: u16, ranks: u16) -> anyhow::Result<Config> {
    let Options { mooncake_bootstrap_port, sglang_bootstrap_port, p2p_connector_port, .. } = *options;
    let default =
        ConnectorPorts { mooncake_bootstrap_port, sglang_bootstrap_port, p2p_connector_port }.config(env, ranks)?;
    let ec_connector = given(options.ec_connector.clone()).map(|name| name.parse());
    let config = Config {
        connector: options.kv_connector.unwrap_or_default(),
        ec_connector: ec_connector.transpose().map_err(|error| anyhow::anyhow!("--ec-connector: {error}"))?,
        retries: Retries {
            max: options.prefill_max_retries.unwrap_or(default.retries.max),
            backoff: options.prefill_retry_backoff.map_or(default.retries.backoff, Into::into),
        },
        moriio: write_mode(moriio, env)?,
        p2p_pull: options.enable_p2p_pull == Some(true),
        p2p_ports: P2pPorts { serving: u32::from(port)..u32::from(port) + u32::from(ranks), ..default.p2p_ports },
        decode_chunk: options.decode_chunk_size.and_then(NonZeroU64::new),
        ..default
    };
    let Retries { max, backoff } = config.retries;
    ensure!(max == 0 || !backoff.is_zero(), "--prefill-retry-backoff must be positive if there are retries");
    for (flag, is_on) in [("--enable-p2p-pull", config.p2p_pull), ("--moriio-write-mode", config.moriio.is_some())] {
        ensure!(!is_on || config.connector == Connector::NixlV2, "{flag} requires --kv-connector=nixlv2");
    }
    Ok(config)
}

fn write_mode(mut flags: MoriioFlags, env: &Env) -> anyhow::Result<Option<MoriioConfig>> {
    let (dp_size, per_host) = (flags.dp_size, flags.dp_size_local);
    let lists =
        [("--moriio-remote-hosts", &mut flags.remote_hosts), ("--moriio-decode-hosts", &mut flags.decode_hosts)];
    for (flag, hosts) in lists {
        hosts.retain(|host| !host.is_empty());
        let count = hosts.len() as u64;
        ensure!(
            count < 2 || count * u64::from(per_host) == u64::from(dp_size.get()),
            "{flag} has {count} hosts of --moriio-dp-size-local={per_host} ranks, but --moriio-dp-size is {dp_size}"
        );
    }
    let is_parallel = flags.parallel_dispatch == Some(true);
    if flags.write_mode != Some(true) {
        ensure!(!is_parallel, "--moriio-parallel-dispatch requires --moriio-write-mode");
        return Ok(None);
    }
    ensure!(!flags.wait.is_zero(), "--moriio-parallel-decode-wait-timeout must be positive");
    let local = given(flags.local_pod_ip).or_else(|| env.text("POD_IP"));
    let local = local.context("--moriio-write-mode requires --moriio-local-pod-ip or POD_IP")?;
    Ok(Some(MoriioConfig {
        hosts: MoriioHosts { local, prefill: flags.remote_hosts, decode: flags.decode_hosts },
        prefill_ports: MoriioPorts { notify: flags.prefill_notify_port, handshake: flags.prefill_handshake_port },
        decode_ports: MoriioPorts { notify: flags.decode_notify_port, handshake: flags.decode_handshake_port },
        tp_size: flags.tp_size,
        dp_size,
        dp_size_local: NonZeroU32::new(per_host),
        parallel_wait: is_parallel.then_some(flags.wait),
    }))
}

/// `[HOST]:PORT`.
fn metrics_address(address: &str) -> anyhow::Result<(Option<String>, u16)> {
    let parts = address.rsplit_once(':').and_then(|(host, port)| Some((host, port.parse().ok()?)));
    let (host, port) = parts.with_context(|| format!("MORIIO_METRICS_ADDR must be [HOST]:PORT, not {address:?}"))?;
    Ok((given(Some(host.trim_matches(['[', ']']).to_owned())), port))
}
