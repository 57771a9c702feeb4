//! Builds the data sources and the producers of prefix matches and tokens from their parameters.

use kvloom_route::profiles::PrefixBlocks;
use kvloom_route::{CacheSize, Tokens};
use serde::de::IgnoredAny;

use crate::data::{METRICS_PATH, SourceKind};
use crate::parameters::Parameters;
use crate::plugin::Plugin;
use crate::{CacheGuess, Events, Fault, Renderer, Source};

/// llm-d's approximate index has no smaller blocks.
const MIN_BLOCK_TOKENS: Tokens = 64;

pub(crate) fn source(kind: SourceKind, given: &mut Parameters) -> Result<Plugin, Fault> {
    let mut source: Source = given.rest()?;
    if source.path.is_empty() {
        source.path = if kind == SourceKind::Models { "/v1/models" } else { METRICS_PATH }.to_owned();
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
    given.ignore("vllm.prefillOnly vllm.messagesRenderMode vllm.omitMMKwargs");
    let url = given.given("vllm.url")?.unwrap_or_else(|| "http://localhost:8000".to_owned());
    let model: Option<String> = given.given("modelName")?;
    // It asks for the pool's own workers, which tokenize whenever there is no renderer and the index is precise.
    if given.take::<IgnoredAny>("vllm.endpointDiscovery")?.is_some() {
        return given.done(None);
    }
    given.done((renders || model.is_some() && !estimates).then_some(Renderer { url, model }))
}
