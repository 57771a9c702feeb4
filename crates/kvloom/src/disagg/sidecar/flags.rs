//! The flags of `kvloom sidecar`, spelled as llm-d's Go program spells them.

use std::fmt::Display;
use std::num::NonZeroU32;
use std::str::FromStr;
use std::time::Duration;

use bytesize::ByteSize;
use clap::ValueEnum;
use kvloom_disagg::Connector;
use serde::de::Error;
use serde::{Deserialize, Deserializer};

use crate::cli::go_flags::{LoggingFlags, go_style};
use crate::cli::values::time_limit;

#[derive(clap::Args)]
#[command(args_override_self = true, mut_args = go_style)]
pub(crate) struct Flags {
    /// Options as YAML, such as '{port: 8000, kv-connector: mooncake}'. A flag overrides them
    #[arg(long, value_name = "YAML", conflicts_with = "configuration_file")]
    pub configuration: Option<String>,
    /// A YAML file of options, with the names of the flags as its keys. A flag overrides them
    #[arg(long, value_name = "FILE")]
    pub configuration_file: Option<String>,
    #[command(flatten)]
    pub options: Options,
    #[command(flatten)]
    pub moriio: MoriioFlags,
    #[command(flatten)]
    _logging: LoggingFlags,
}

/// What may be given as a flag or in YAML.
#[derive(Default, clap::Args, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub(crate) struct Options {
    /// The address to listen on [default: every interface]
    #[arg(long)]
    pub host: Option<String>,
    /// The port to listen on; 0 takes a free one [default: 8000]
    #[arg(long)]
    pub port: Option<u16>,
    /// The decode worker's port on localhost [default: 8200]
    #[arg(long, value_name = "PORT")]
    pub model_server_port: Option<u16>,
    #[arg(long, hide = true)]
    pub vllm_port: Option<u16>,
    /// The number of the decode worker's ranks. Rank R uses --port + R and --model-server-port + R [default: 1]
    #[arg(long, value_name = "N")]
    pub data_parallel_size: Option<u16>,
    /// How KV gets from a prefill worker to the decode worker: nixlv2, shared-storage, mooncake, offloading or sglang
    /// [default: nixlv2]
    #[arg(long, value_name = "NAME", alias = "connector")]
    #[serde(alias = "connector", deserialize_with = "as_its_flag")]
    pub kv_connector: Option<Connector>,
    /// How embeddings get from an encoder to the next worker: ec-nixl, or ec-example (also called ec-shared-storage)
    /// [default: encoders are not used]
    #[arg(long, value_name = "NAME")]
    pub ec_connector: Option<String>,
    /// Pick at random among the prefill workers that a request lists [env: ENABLE_PREFILLER_SAMPLING]
    #[arg(long)]
    pub enable_prefiller_sampling: Option<bool>,
    /// Further tries at a nixlv2 prefill worker after a 502, 503 or 504 [default: 0]
    #[arg(long, value_name = "N")]
    pub prefill_max_retries: Option<u32>,
    /// The pause before each retry of a prefill worker [default: 200ms]
    #[arg(long, value_name = "DURATION")]
    #[serde(deserialize_with = "as_its_flag")]
    pub prefill_retry_backoff: Option<humantime::Duration>,
    /// The port on which mooncake prefill workers list their engines [env: MOONCAKE_BOOTSTRAP_PORT] [default: 8998]
    #[arg(long, value_name = "PORT")]
    pub mooncake_bootstrap_port: Option<u16>,
    /// The port of an sglang prefill worker's bootstrap server [env: SGLANG_BOOTSTRAP_PORT] [default: 8998]
    #[arg(long, value_name = "PORT")]
    pub sglang_bootstrap_port: Option<u16>,
    /// Rank 0's port of the workers' peer-to-peer KV tier [env: P2P_CONNECTOR_PORT] [default: 7777]
    #[arg(long, value_name = "PORT")]
    pub p2p_connector_port: Option<u16>,
    /// Let nixlv2 workers pull cached prefixes from each other's peer-to-peer KV tier
    #[arg(long)]
    pub enable_p2p_pull: Option<bool>,
    /// Ask for chat answers this many tokens at a time [default: 0, all at once]
    #[arg(long, value_name = "TOKENS")]
    pub decode_chunk_size: Option<u64>,
    /// Serve HTTPS [default: true]
    #[arg(long, visible_alias = "secure-serving")]
    #[serde(alias = "secure-serving")]
    pub secure_proxy: Option<bool>,
    /// A folder with tls.crt and tls.key [default: a self-signed certificate]
    #[arg(long, value_name = "FOLDER")]
    pub cert_path: Option<String>,
    /// The oldest TLS version to accept: VersionTLS12 or VersionTLS13 [default: VersionTLS12]
    #[arg(long, value_name = "VERSION")]
    pub tls_min_version: Option<String>,
    /// The cipher suites to allow with TLS 1.2, such as TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256
    #[arg(long, value_name = "NAMES")]
    pub tls_cipher_suites: Option<Vec<String>>,
    /// The stages to call over HTTPS
    #[arg(long, value_name = "STAGES")]
    pub enable_tls: Option<Vec<Stage>>,
    /// The stages whose workers' TLS certificates are not checked
    #[arg(long, value_name = "STAGES")]
    pub tls_insecure_skip_verify: Option<Vec<Stage>>,
    #[arg(long, hide = true)]
    pub prefiller_use_tls: Option<bool>,
    #[arg(long, hide = true)]
    pub decoder_use_tls: Option<bool>,
    #[arg(long, hide = true)]
    pub prefiller_tls_insecure_skip_verify: Option<bool>,
    #[arg(long, hide = true)]
    pub decoder_tls_insecure_skip_verify: Option<bool>,
    /// Call only the pods of --inference-pool
    #[arg(long)]
    pub enable_ssrf_protection: Option<bool>,
    /// The InferencePool whose pods --enable-ssrf-protection allows [env: INFERENCE_POOL]
    #[arg(long, value_name = "[NAMESPACE/]NAME")]
    pub inference_pool: Option<String>,
    /// The API group of --inference-pool
    #[arg(long, value_name = "GROUP")]
    pub pool_group: Option<String>,
    /// Open connections to keep to each worker [default: 1024]
    #[arg(long, value_name = "N")]
    pub max_idle_conns_per_host: Option<usize>,
    /// The largest request body; a larger one gets 413 [default: 512MiB]
    #[arg(long, value_name = "SIZE")]
    #[serde(deserialize_with = "as_its_flag")]
    pub max_body_size: Option<ByteSize>,
    /// The most memory that all request bodies in flight may take; more get 503. It is at least --max-body-size
    /// [default: 512MiB]
    #[arg(long, value_name = "SIZE")]
    #[serde(deserialize_with = "as_its_flag")]
    pub max_total_body_size: Option<ByteSize>,
    /// How long a worker may take over the first byte of a reply, or all of an unstreamed one; 0 is no limit
    /// [default: 1h]
    #[arg(long, value_name = "DURATION", value_parser = time_limit)]
    #[serde(deserialize_with = "as_time_limit")]
    pub reply_timeout: Option<Duration>,
    /// How long a worker may be silent in the middle of a reply; 0 leaves that to --reply-timeout [default: 10m]
    #[arg(long, value_name = "DURATION", value_parser = time_limit)]
    #[serde(deserialize_with = "as_time_limit")]
    pub stall_timeout: Option<Duration>,
    /// How long a client may take to send a body, or leave a reply unread; 0 is no limit [default: 10m]
    #[arg(long, value_name = "DURATION", value_parser = time_limit)]
    #[serde(deserialize_with = "as_time_limit")]
    pub client_timeout: Option<Duration>,
    /// Keep the transfer parameters of requests that name their stage in a header, as a coordinator's legs do.
    /// Clients must then be able to reach only the coordinator
    #[arg(long)]
    pub behind_coordinator: Option<bool>,
    /// Pass on the endpoint picker's calls that hand over a kvloom engine's cache. Whoever can reach this port can then
    /// read and fill that cache
    #[arg(long)]
    pub allow_handover: Option<bool>,
    /// Export OpenTelemetry traces to the receiver in OTEL_EXPORTER_OTLP_ENDPOINT
    #[arg(long)]
    pub tracing: Option<bool>,
    /// Serve the sidecar's own /metrics on this port [env: MORIIO_METRICS_ADDR] [default: 0, nowhere]
    #[arg(long, value_name = "PORT")]
    pub metrics_port: Option<u16>,
    /// Serve the sidecar's own /metrics over TLS, with the tls.crt and tls.key in this folder
    #[arg(long, value_name = "FOLDER")]
    pub metrics_cert_dir: Option<String>,
}

/// Parses a YAML value as its flag would be parsed. An empty one counts as absent.
fn as_its_flag<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(yaml: D) -> Result<Option<T>, D::Error> {
    let text = Option::<String>::deserialize(yaml)?.filter(|text| !text.is_empty());
    text.map(|text| text.parse().map_err(|error| D::Error::custom(format!("{text:?}: {error}")))).transpose()
}

fn as_time_limit<'de, D: Deserializer<'de>>(yaml: D) -> Result<Option<Duration>, D::Error> {
    let parse = |text: String| time_limit(&text).map_err(|error| D::Error::custom(format!("{text:?}: {error}")));
    as_its_flag(yaml)?.map(parse).transpose()
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Stage {
    Prefiller,
    Decoder,
    Encoder,
    /// What a template leaves of an empty list: `--enable-tls=`.
    #[value(name = "", hide = true)]
    #[serde(skip)]
    Blank,
}

#[derive(clap::Args)]
#[command(next_help_heading = "MoRIIO")]
pub(crate) struct MoriioFlags {
    /// Have the prefill worker write KV into the decode worker
    #[arg(long = "moriio-write-mode")]
    pub write_mode: Option<bool>,
    /// The decode worker's address or name, as the prefill worker reaches it [env: POD_IP]
    #[arg(long = "moriio-local-pod-ip", value_name = "HOST")]
    pub local_pod_ip: Option<String>,
    /// Send the prefill and decode legs concurrently
    #[arg(long = "moriio-parallel-dispatch")]
    pub parallel_dispatch: Option<bool>,
    /// How long the prefill worker may take under --moriio-parallel-dispatch
    #[arg(long = "moriio-parallel-decode-wait-timeout", value_name = "DURATION", default_value = "30s")]
    #[arg(value_parser = humantime::parse_duration)]
    pub wait: Duration,
    /// The decode worker's port for transfer notifications
    #[arg(long = "moriio-decode-notify-port", value_name = "PORT", default_value_t = 61005)]
    pub decode_notify_port: u16,
    /// The prefill worker's port for transfer notifications
    #[arg(long = "moriio-prefill-notify-port", value_name = "PORT", default_value_t = 61005)]
    pub prefill_notify_port: u16,
    /// The decode worker's port for the MoRIIO handshake
    #[arg(long = "moriio-decode-handshake-port", value_name = "PORT", default_value_t = 6301)]
    pub decode_handshake_port: u16,
    /// The prefill worker's port for the MoRIIO handshake
    #[arg(long = "moriio-prefill-handshake-port", value_name = "PORT", default_value_t = 6301)]
    pub prefill_handshake_port: u16,
    /// The workers' tensor-parallel size
    #[arg(long = "moriio-tp-size", value_name = "N", default_value = "1")]
    pub tp_size: NonZeroU32,
    /// The workers' data-parallel size
    #[arg(long = "moriio-dp-size", value_name = "N", default_value = "1")]
    pub dp_size: NonZeroU32,
    /// The number of ranks on each host, if a worker spans several hosts
    #[arg(long = "moriio-dp-size-local", value_name = "N", default_value_t = 0)]
    pub dp_size_local: u32,
    /// The hosts of the prefill worker's ranks
    #[arg(long = "moriio-remote-hosts", value_name = "HOSTS")]
    pub remote_hosts: Vec<String>,
    /// The hosts of the decode worker's ranks
    #[arg(long = "moriio-decode-hosts", value_name = "HOSTS")]
    pub decode_hosts: Vec<String>,
}
