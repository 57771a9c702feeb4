//! The coordinator's settings, under llm-d's names and with its defaults.

mod parse;
mod values;

use std::num::NonZeroUsize;

pub use self::values::{KvConnector, Spelled};
pub(super) use self::values::{mebibytes, unless_zero};
use http::HeaderName;
use kvloom_config::Time;
use kvloom_disagg::{Connector, EcConnector};
use kvloom_net::BaseUrl;
use kvloom_route::profiles::RolloutScreener;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize)]
pub struct Config {
    /// How much to log: from 1, for warnings alone, to 5, for everything.
    pub log_level: u8,
    pub server: Server,
    pub gateway: Remote,
    pub pipeline: Pipeline,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default)]
pub struct Server {
    /// Where to listen, as `[HOST]:PORT`.
    pub listen_addr: String,
    pub read_timeout: Time,
    pub write_timeout: Time,
    /// How long a client may leave a reply unread.
    pub client_timeout: Time,
    pub shutdown_timeout: Time,
    /// The largest request body, in MiB.
    pub max_request_body_size: usize,
    /// The most MiB that all request bodies in flight, with their downloads, may take together.
    pub max_total_body_size: usize,
    pub secure_serving: bool,
    /// The folder with `tls.crt` and `tls.key`. If it is empty, `secure_serving` uses a self-signed certificate.
    pub cert_path: String,
    /// The oldest TLS version that either port accepts, such as `VersionTLS13`.
    pub tls_min_version: String,
    pub tls_cipher_suites: Vec<String>,
    /// The port of `/metrics`. With 0 or less, there is none.
    pub metrics_port: i32,
    /// The folder with the metrics port's `tls.crt` and `tls.key`. If it is empty, that port has no TLS.
    pub metrics_cert_dir: String,
}

impl Default for Server {
    fn default() -> Self {
        Self {
            listen_addr: ":8080".into(),
            read_timeout: Time::seconds(30),
            write_timeout: Time::seconds(120),
            client_timeout: Time::seconds(600),
            shutdown_timeout: Time::seconds(25),
            max_request_body_size: 64,
            max_total_body_size: kvloom_api::limits::TOTAL_BODY_BYTES >> 20,
            secure_serving: false,
            cert_path: String::new(),
            tls_min_version: String::new(),
            tls_cipher_suites: Vec::new(),
            metrics_port: 0,
            metrics_cert_dir: String::new(),
        }
    }
}

impl Server {
    /// No host means every interface. `None` if `listen_addr` is not valid, which a parsed config's is.
    pub fn host_and_port(&self) -> Option<(Option<&str>, u16)> {
        let (host, port) = self.listen_addr.rsplit_once(':')?;
        Some((Some(host.trim_matches(['[', ']'])).filter(|host| !host.is_empty()), port.parse().ok()?))
    }

    pub(super) fn max_body_bytes(&self) -> usize {
        mebibytes(self.max_request_body_size)
    }
}

/// The gateway or the render service, and the pool of connections to it.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Remote {
    #[serde(with = "values::text")]
    pub address: BaseUrl,
    #[serde(default = "values::number::<100>")]
    pub max_idle_conns_per_host: usize,
    #[serde(default = "values::seconds::<90>")]
    pub idle_conn_timeout: Time,
    #[serde(default = "values::seconds::<60>")]
    pub timeout: Time,
    /// The longest silence in a streamed reply.
    #[serde(default = "values::seconds::<600>")]
    pub stall_timeout: Time,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default)]
pub struct Pipeline {
    pub kv_connector: KvConnector,
    pub ec_connector: Spelled<EcConnector>,
    pub use_openai_format: bool,
    pub sglang_bootstrap_host: String,
    pub sglang_bootstrap_port: u16,
    /// The headers that go from one leg's reply into the later legs. A client's are dropped.
    pub forward_response_headers: Vec<Spelled<HeaderName>>,
    #[serde(skip_deserializing)]
    pub steps: Vec<Step>,
}

impl Default for Pipeline {
    fn default() -> Self {
        Self {
            kv_connector: KvConnector(Connector::SharedStorage),
            ec_connector: Spelled(EcConnector::SharedStorage),
            use_openai_format: true,
            sglang_bootstrap_host: String::new(),
            sglang_bootstrap_port: kvloom_disagg::Config::default().sglang_bootstrap_port,
            forward_response_headers: vec![Spelled(HeaderName::from_static(RolloutScreener::REVISION_HEADER))],
            steps: Vec::new(),
        }
    }
}

#[derive(Clone, Debug, Serialize)]
#[serde(tag = "type", content = "params", rename_all = "kebab-case")]
pub enum Step {
    ReplaceMediaUrls(MediaParams),
    Render(RenderParams),
    ConditionalDecode(LegParams),
    Encode(LegParams),
    Prefill(LegParams),
    Decode(LegParams),
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default)]
pub struct MediaParams {
    pub download_timeout: Time,
    pub max_concurrent_downloads: NonZeroUsize,
    pub max_multimodal_entries: usize,
    /// The largest item to download, in MiB.
    pub max_download_size: usize,
    pub allow_private_networks: bool,
    pub allow_loopback: bool,
    pub allowed_domains: Vec<String>,
}

impl Default for MediaParams {
    fn default() -> Self {
        Self {
            download_timeout: Time::seconds(10),
            max_concurrent_downloads: const { NonZeroUsize::new(10).unwrap() },
            max_multimodal_entries: 0,
            max_download_size: 10,
            allow_private_networks: false,
            allow_loopback: false,
            allowed_domains: Vec::new(),
        }
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct RenderParams {
    #[serde(with = "values::text")]
    pub address: BaseUrl,
    #[serde(default = "values::number::<100>")]
    pub max_idle_conns_per_host: usize,
    #[serde(default = "values::seconds::<90>")]
    pub idle_conn_timeout: Time,
    #[serde(default = "values::seconds::<30>")]
    pub timeout: Time,
    #[serde(default)]
    pub max_total_tokens: usize,
    #[serde(default)]
    pub max_total_placeholder_tokens: usize,
}

impl RenderParams {
    pub(super) fn remote(&self) -> Remote {
        let Self { address, max_idle_conns_per_host, idle_conn_timeout, timeout, .. } = self.clone();
        Remote { address, max_idle_conns_per_host, idle_conn_timeout, timeout, stall_timeout: timeout }
    }
}

/// The parameters of a step that sends legs. Each `Option` that is set overrides the pipeline's setting.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default)]
pub struct LegParams {
    pub kv_connector: Option<KvConnector>,
    pub ec_connector: Option<Spelled<EcConnector>>,
    pub use_openai_format: Option<bool>,
    pub max_parallel: NonZeroUsize,
}

impl Default for LegParams {
    fn default() -> Self {
        let max_parallel = const { NonZeroUsize::new(8).unwrap() };
        Self { kv_connector: None, ec_connector: None, use_openai_format: None, max_parallel }
    }
}
