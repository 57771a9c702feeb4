//! The data layer: what is fetched from workers, and where tokens and KV events come from.

use std::path::PathBuf;
use std::time::Duration;

use kvloom_route::CacheSize;
use serde::Deserialize;

use crate::Engines;
use crate::units::Time;

#[derive(Clone, Debug, Default)]
pub struct DataLayer {
    pub feeds: Vec<Feed>,
    pub cache: CacheGuess,
    pub renderer: Option<Renderer>,
    /// Where KV events come from. With them, the index is precise.
    pub events: Option<Events>,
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

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Source {
    scheme: Scheme,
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

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Scheme {
    #[default]
    Http,
    Https,
}

impl Source {
    /// An IPv6 `host` has its brackets.
    pub fn url(&self, host: &str, own_port: u16) -> String {
        let scheme = if self.scheme == Scheme::Https { "https" } else { "http" };
        format!("{scheme}://{host}:{}/{}", self.port.unwrap_or(own_port), self.path.trim_start_matches('/'))
    }

    /// The page's path, if it is on the endpoint's own address and port, without TLS.
    pub fn own_path(&self) -> Option<String> {
        let is_own = self.scheme == Scheme::Http && self.port.is_none() && !self.use_node_address;
        is_own.then(|| format!("/{}", self.path.trim_start_matches('/')))
    }

    pub fn interval(&self) -> Option<Duration> {
        self.interval.and_then(Time::positive)
    }

    pub fn verifies(&self) -> bool {
        self.scheme == Scheme::Https && self.insecure_skip_verify == Some(false)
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
    pub(crate) fn reads(&self) -> SourceKind {
        match self {
            Self::Metrics(_) => SourceKind::Metrics,
            Self::Models => SourceKind::Models,
            Self::Gpu => SourceKind::Gpu,
        }
    }
}
