//! The data layer: what is fetched from workers, and where tokens and KV events come from.

use std::path::PathBuf;
use std::time::Duration;

use kvloom_route::CacheSize;
use serde::Deserialize;

use crate::Engines;
use crate::units::Time;

pub(crate) const METRICS_PATH: &str = "/metrics";

#[derive(Clone, Debug, Default)]
pub struct DataLayer {
    pub feeds: Vec<Feed>,
    pub cache: CacheGuess,
    pub renderer: Option<Renderer>,
    /// Where KV events come from. With them, the index is precise.
    pub events: Option<Events>,
}

/// How to fetch the workers' metrics, as far as a config does not say.
#[derive(Clone, Debug, Default)]
pub struct MetricsDefaults {
    pub is_https: bool,
    pub path: Option<String>,
    pub insecure_skip_verify: Option<bool>,
}

impl DataLayer {
    pub fn default_metrics_to(&mut self, defaults: &MetricsDefaults) {
        let feeds = self.feeds.iter_mut().filter(|feed| feed.extractor.reads() == SourceKind::Metrics);
        for Feed { source, .. } in feeds {
            source.scheme = source.scheme.or(defaults.is_https.then_some(Scheme::Https));
            source.insecure_skip_verify = source.insecure_skip_verify.or(defaults.insecure_skip_verify);
            if let Some(path) = defaults.path.as_ref().filter(|_| source.path == METRICS_PATH) {
                source.path.clone_from(path);
            }
        }
    }
}

/// A page that is fetched from every endpoint, and what is made of it.
#[derive(Clone, Debug)]
pub struct Feed {
    pub source: Source,
    pub extractor: Extractor,
}

#[derive(Clone, Debug)]
pub enum Extractor {
    Metrics(Engines),
    Models,
    Gpu,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum SourceKind {
    Metrics,
    Models,
    Gpu,
}

impl SourceKind {
    pub(crate) fn plugin_types(self) -> [&'static str; 2] {
        match self {
            Self::Metrics => ["metrics-data-source", "core-metrics-extractor"],
            Self::Models => ["models-data-source", "models-data-extractor"],
            Self::Gpu => ["dcgm-data-source", "dcgm-extractor"],
        }
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Source {
    scheme: Option<Scheme>,
    pub(crate) path: String,
    /// The port to fetch from, in place of the endpoint's own.
    pub(crate) port: Option<u16>,
    interval: Option<Time>,
    insecure_skip_verify: Option<bool>,
    pub ca_cert_path: PathBuf,
    pub client_cert_path: PathBuf,
    pub client_key_path: PathBuf,
    pub use_node_address: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Scheme {
    Http,
    Https,
}

impl Source {
    /// An IPv6 `host` has its brackets.
    pub fn url(&self, host: &str, own_port: u16) -> String {
        let scheme = if self.is_https() { "https" } else { "http" };
        format!("{scheme}://{host}:{}/{}", self.port.unwrap_or(own_port), self.path.trim_start_matches('/'))
    }

    /// The page's path, if it is on the endpoint's own address and port, without TLS.
    pub fn own_path(&self) -> Option<String> {
        let is_own = !self.is_https() && self.port.is_none() && !self.use_node_address;
        is_own.then(|| format!("/{}", self.path.trim_start_matches('/')))
    }

    pub fn interval(&self) -> Option<Duration> {
        self.interval.and_then(Time::positive)
    }

    pub fn verifies(&self) -> bool {
        self.is_https() && self.insecure_skip_verify == Some(false)
    }

    fn is_https(&self) -> bool {
        self.scheme == Some(Scheme::Https)
    }
}

/// What the approximate index takes a worker's cache to hold.
#[derive(Clone, Copy, Debug, Default)]
pub struct CacheGuess {
    pub size: Option<CacheSize>,
    /// Whether that stands against what the worker's metrics say.
    pub is_fixed: bool,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct EndpointsFile {
    pub path: PathBuf,
    #[serde(default)]
    pub watch_file: bool,
}

/// A server that turns requests into tokens.
#[derive(Clone, Debug)]
pub struct Renderer {
    pub url: String,
    /// What that server calls the model.
    pub model: Option<String>,
}

/// Where KV events come from.
#[derive(Clone, Debug)]
pub enum Events {
    /// Each worker publishes on these ports, plus its rank.
    Dial { port: u16, replay_port: Option<u16> },
    /// Workers dial this ZeroMQ endpoint.
    Listen(String),
}

impl Extractor {
    /// The types of llm-d's plugins that fetch its page and that read it.
    pub fn plugin_types(&self) -> [&'static str; 2] {
        self.reads().plugin_types()
    }

    pub(crate) fn reads(&self) -> SourceKind {
        match self {
            Self::Metrics(_) => SourceKind::Metrics,
            Self::Models => SourceKind::Models,
            Self::Gpu => SourceKind::Gpu,
        }
    }
}
