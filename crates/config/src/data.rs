//! The data layer and the producers: what a picker fetches from workers, and what it works out for the stages.

use std::path::PathBuf;
use std::time::Duration;

use kvloom_route::profiles::{Admitter, Filter, PrefixBlocks, Scorer};
use kvloom_route::{CacheSize, Labels, SchedulerConfig, Tokens};
use serde::Deserialize;

use crate::document::{Document, Reference, SourceSpec};
use crate::parameters::Parameters;
use crate::plugin::{Plugin, variant};
use crate::plugins::Plugins;
use crate::units::Time;
use crate::{Engines, Fault};

/// llm-d's approximate index has no smaller blocks.
const MIN_BLOCK_TOKENS: Tokens = 64;
/// How many images or sounds a worker's encoder cache is taken to hold, unless the config says.
const MEDIA_ITEMS: usize = 2048;

#[derive(Clone, Debug, Default)]
pub struct DataLayer {
    pub feeds: Vec<Feed>,
    pub cache: CacheGuess,
    pub renderer: Option<Renderer>,
    /// With them, the index is precise.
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
    path: String,
    /// In place of the endpoint's own.
    port: Option<u16>,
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

pub(crate) fn source(kind: SourceKind, given: &mut Parameters) -> Result<Plugin, Fault> {
    let mut source: Source = given.rest()?;
    if source.path.is_empty() {
        source.path = if kind == SourceKind::Models { "/v1/models" } else { "/metrics" }.to_owned();
    }
    source.port = source.port.filter(|&port| port > 0).or((kind == SourceKind::Gpu).then_some(9400));
    Ok(Plugin::Source(kind, source))
}

pub(crate) fn approximate(given: &mut Parameters) -> Result<Plugin, Fault> {
    let size: Option<u32> = given.given("blockSizeTokens")?.or(given.given("blockSize")?);
    let tokens = MIN_BLOCK_TOKENS.max(size.unwrap_or(0).into());
    let most_blocks = given.take::<u32>("maxPrefixBlocksToMatch")?.unwrap_or(2048);
    let caps = [
        given.take("maxPrefixTokensToMatch")?.unwrap_or(PrefixBlocks::default().most_tokens),
        tokens * Tokens::from(most_blocks),
    ];
    let most_tokens = caps.into_iter().find(|&cap| cap > 0).unwrap_or(Tokens::MAX);
    let is_fixed = given.take("autoTune")? == Some(false);
    let blocks = given.given::<u32>("lruCapacityPerServer")?.or(is_fixed.then_some(31_250));
    let size = blocks.map(|blocks| CacheSize::new(tokens * Tokens::from(blocks), tokens));
    given.done(Plugin::Approximate(PrefixBlocks { tokens, most_tokens }, CacheGuess { size, is_fixed }))
}

/// The index takes its block size from the events, and hashes tokens itself, so few settings are left.
pub(crate) fn events(given: &mut Parameters) -> Result<Events, Fault> {
    given.refuse("indexerConfig.kvBlockIndexConfig.redisConfig", "kvloom keeps the index in memory, not in Redis")?;
    let groups = [
        ("", "speculativeIndexing speculativeTTL"),
        ("tokenProcessorConfig.", "blockSize blockSizeTokens hashSeed hashAlgorithm"),
        ("indexerConfig.", "kvCacheBackendConfigs tokenizersPoolConfig"),
        (
            "indexerConfig.kvBlockIndexConfig.",
            "inMemoryConfig costAwareMemoryConfig enableMetrics metricsLoggingInterval",
        ),
        ("kvEventsConfig.", "topicFilter concurrency engineType"),
        ("kvEventsConfig.podDiscoveryConfig.", "podLabelSelector podNamespace"),
    ];
    for (group, keys) in groups {
        keys.split(' ').for_each(|key| _ = given.ignore(&format!("{group}{key}")));
    }
    let port = given.given("kvEventsConfig.podDiscoveryConfig.socketPort")?.unwrap_or(5557);
    let replay_port = given.given::<i32>("kvEventsConfig.podDiscoveryConfig.replaySocketPort")?;
    let events = match (given.given("kvEventsConfig.zmqEndpoint")?, given.take("kvEventsConfig.discoverPods")?) {
        (Some(endpoint), None | Some(false)) => Events::Listen(endpoint),
        (None, Some(false)) => return Err(given.fault("kvEventsConfig.discoverPods", "without it, give a zmqEndpoint")),
        (_, Some(true)) | (None, None) => {
            Events::Dial { port, replay_port: replay_port.and_then(|port| port.try_into().ok()) }
        }
    };
    given.done(events)
}

/// `None` if tokens are only to be estimated.
pub(crate) fn renderer(given: &mut Parameters) -> Result<Option<Renderer>, Fault> {
    given.refuse("udsTokenizerConfig", "it is not built into kvloom; use `vllm`")?;
    let (estimates, renders) = (given.has("estimate"), given.has("vllm"));
    if estimates && renders {
        return Err(given.fault("estimate", "give `estimate` or `vllm`, not both"));
    }
    given.ignore("estimate.image estimate.video vllm.timeout vllm.mmTimeout");
    let url = given.given("vllm.url")?.unwrap_or_else(|| "http://localhost:8000".to_owned());
    let model: Option<String> = given.given("modelName")?;
    given.done((renders || model.is_some() && !estimates).then_some(Renderer { url, model }))
}

pub(crate) fn compile(
    document: &mut Document,
    plugins: &mut Plugins,
    scheduler: &mut SchedulerConfig,
) -> Result<(DataLayer, Option<EndpointsFile>), Fault> {
    if reads_forecasts(scheduler) {
        plugins.ensure("predicted-latency-producer", variant!(Predictor))?;
    }
    let approximate = plugins
        .only(|one| if let Plugin::Approximate(blocks, cache) = one { Some((*blocks, *cache)) } else { None })?;
    let (blocks, cache) = approximate.unwrap_or_default();
    scheduler.blocks = blocks;
    scheduler.in_flight = plugins.only(variant!(InFlight))?.unwrap_or_default();
    scheduler.burst = plugins.only(variant!(Burst))?;
    scheduler.predictor = plugins.only(variant!(Predictor))?;
    scheduler.peer_source = plugins.only(variant!(PeerSource))?;
    scheduler.topology = plugins.only(variant!(Topology))?.unwrap_or_default();
    scheduler.media_items = plugins.only(variant!(Media))?.unwrap_or(MEDIA_ITEMS);
    let events = plugins.only(|one| variant!(Precise)(one).or(variant!(PreciseScorer)(one)))?;
    let renderer = plugins.only(variant!(Tokens))?.flatten();

    let reference = document.data_layer.discovery.as_ref().and_then(|discovery| discovery.endpoints.as_ref());
    let file = |own: &Reference| {
        plugins.get(
            &own.place("dataLayer.discovery.endpoints"),
            &own.plugin_ref,
            "a file-discovery",
            variant!(Discovery),
        )
    };
    let endpoints_file = reference.map(file).transpose()?;
    Ok((DataLayer { feeds: feeds(document, plugins, events.is_some())?, cache, renderer, events }, endpoints_file))
}

fn reads_forecasts(scheduler: &SchedulerConfig) -> bool {
    let filter_reads = |filter: &Filter| match filter {
        Filter::PrefixAffinity(affinity) => affinity.reads_forecasts(),
        other => matches!(other, Filter::SloTier(_)),
    };
    scheduler.admitters.iter().any(|admitter| matches!(admitter, Admitter::LatencySlo))
        || scheduler.profiles.iter().flat_map(|profile| &profile.filters).any(filter_reads)
        || scheduler.profiles.iter().flat_map(|profile| &profile.scorers).any(|one| matches!(one.0, Scorer::Latency(_)))
}

/// The precise index needs the workers' models, to tell an adapter from its base.
fn feeds(document: &mut Document, plugins: &mut Plugins, is_precise: bool) -> Result<Vec<Feed>, Fault> {
    let spec = &mut document.data_layer;
    let mut feeds = Vec::new();
    for (position, source) in spec.sources.iter().enumerate() {
        feeds.extend(feeds_of(&format!("dataLayer.sources[{position}]"), source, plugins)?);
    }
    let models = is_precise.then_some((SourceKind::Models, "models-data-source", "models-data-extractor"));
    for (kind, source, extractor) in
        [(SourceKind::Metrics, "metrics-data-source", "core-metrics-extractor")].into_iter().chain(models)
    {
        if spec.inject_defaults == Some(false) || feeds.iter().any(|feed| feed.extractor.reads() == kind) {
            continue;
        }
        let (plugin_ref, ()) =
            plugins.ensure(source, |one| matches!(one, Plugin::Source(own, _) if *own == kind).then_some(()))?;
        let (extractor, _) =
            plugins.ensure(extractor, |one| variant!(Extractor)(one).filter(|own| own.reads() == kind))?;
        let source = SourceSpec { plugin_ref, extractors: vec![Reference::to(&extractor)] };
        feeds.extend(feeds_of("dataLayer", &source, plugins)?);
        spec.sources.push(source);
    }
    Ok(feeds)
}

fn feeds_of(path: &str, spec: &SourceSpec, plugins: &mut Plugins) -> Result<Vec<Feed>, Fault> {
    let source =
        plugins.get(&format!("{path}.pluginRef"), &spec.plugin_ref, "a data source", |plugin| match plugin {
            Plugin::Source(kind, source) => Some(Some((*kind, source.clone()))),
            Plugin::Notifications => Some(None),
            _ => None,
        })?;
    let wanted = format!("an extractor for `{}`", spec.plugin_ref);
    let mut feeds = Vec::new();
    for (position, reference) in spec.extractors.iter().enumerate() {
        let path = reference.place(&format!("{path}.extractors[{position}]"));
        let feed = plugins.get(&path, &reference.plugin_ref, &wanted, |plugin| match (&source, plugin) {
            (Some((kind, source)), Plugin::Extractor(extractor)) if extractor.reads() == *kind => {
                Some(Some(Feed { source: source.clone(), extractor: extractor.clone() }))
            }
            (Some(_), _) | (None, Plugin::Extractor(_)) => None,
            (None, producer) => producer.kind().map(|_| None),
        })?;
        if let Some(Feed { extractor: Extractor::Metrics(engines), .. }) = &feed
            && engines.of(&Labels::new()).is_none()
        {
            return Err(Fault::new(path, "its defaultEngine is neither a known engine nor among its engineConfigs"));
        }
        feeds.extend(feed);
    }
    Ok(feeds)
}

impl Extractor {
    fn reads(&self) -> SourceKind {
        match self {
            Self::Metrics(_) => SourceKind::Metrics,
            Self::Models => SourceKind::Models,
            Self::Gpu => SourceKind::Gpu,
        }
    }
}
