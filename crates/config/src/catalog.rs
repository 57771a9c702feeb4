//! Every type of plugin, and how it is built from its parameters.

use std::num::{NonZeroU64, NonZeroUsize};

use kvloom_route::profiles::{Admitter, Decider, Detector, Draw, Filter, Picker, Scorer, Session, Utilization};
use kvloom_route::{Ceiling, Fairness, Order, Role};

use crate::data::SourceKind;
use crate::parameters::Kind::{self, LatencyProducer, LoadProducer, MediaProducer, PrefixProducer, TopologyProducer};
use crate::parameters::Parameters;
use crate::plugin::Plugin;
use crate::units::Time;
use crate::{Extractor, Fault, Parser, handler, producers, rollout};

/// llm-d has these, and kvloom does not.
pub(crate) const NOT_BUILT: [&str; 13] = [
    "k8s-notification-source",
    "multicluster-approx-prefix-cache-producer",
    "multicluster-file-discovery",
    "multicluster-kv-cache-utilization-scorer",
    "multicluster-metrics-data-source",
    "multicluster-metrics-extractor",
    "multicluster-prefix-cache-scorer",
    "multicluster-queue-scorer",
    "multicluster-session-affinity-filter",
    "request-attribute-reporter",
    "session-id-producer",
    "vertexai-parser",
    "vllmgrpc-parser",
];

/// llm-d counts `p2p-source-producer` among these too, but its guide for that plugin passes no flag to allow it.
pub(crate) const EXPERIMENTAL: [&str; 19] = [
    "agent-identity",
    "burst-prefix-cache-producer",
    "dcgm-data-source",
    "dcgm-extractor",
    "disaggregatedset-rollout-screener",
    "endpoint-attribute-filter",
    "endpoint-attribute-scorer",
    "header-label-affinity-scorer",
    "header-profile-handler",
    "priority-holdback-policy",
    "priority-then-time-eviction-order-policy",
    "session-affinity-filter",
    "session-affinity-scorer",
    "sheddable-eviction-filter",
    "soft-reflective-ceiling-policy",
    "topology-affinity-filter",
    "topology-affinity-scorer",
    "topology-extractor",
    "utilization-filter",
];

const AGENT_HEADERS: [&str; 4] = ["x-claude-code-session-id", "x-session-affinity", "session-id", "session_id"];
/// What llm-d takes one image's embeddings to weigh.
const MEDIA_ITEM_MIB: usize = 2;

type Built<T> = Result<Option<T>, Fault>;

/// `None` if there is no such type.
pub(crate) fn build(r#type: &str, given: &mut Parameters) -> Built<Plugin> {
    if let Some(filter) = filter(r#type, given)? {
        Ok(Some(Plugin::Filter(filter)))
    } else if let Some(scorer) = scorer(r#type, given)? {
        Ok(Some(Plugin::Scorer(scorer)))
    } else if let Some(handler) = handler::read(r#type, given)? {
        Ok(Some(Plugin::Handler(handler)))
    } else if let Some(parser) = Parser::of_type(r#type) {
        given.none(Some(Plugin::Parser(parser)))
    } else {
        let groups: [fn(&str, &mut Parameters) -> Built<Plugin>; 3] = [choice, producer, flow];
        groups.into_iter().find_map(|group| group(r#type, given).transpose()).transpose()
    }
}

fn filter(r#type: &str, given: &mut Parameters) -> Built<Filter> {
    Ok(Some(match r#type {
        "decode-filter" => given.none(Filter::Role(Role::Decode))?,
        "prefill-filter" => given.none(Filter::Role(Role::Prefill))?,
        "encode-filter" => given.none(Filter::Role(Role::Encode))?,
        "by-label" => Filter::ByLabel(given.rest()?),
        "label-selector-filter" | "by-label-selector" => Filter::Labels(given.rest()?),
        "prefix-cache-affinity-filter" => {
            Filter::PrefixAffinity(given.consumes(&[PrefixProducer, LoadProducer, LatencyProducer])?.rest()?)
        }
        "endpoint-attribute-filter" => Filter::Attribute(given.consumes(&[Kind::Extractor])?.rest()?),
        "topology-affinity-filter" => Filter::Topology(given.consumes(&[TopologyProducer])?.rest()?),
        "slo-headroom-tier-filter" => Filter::SloTier(given.consumes(&[LatencyProducer])?.rest()?),
        "session-affinity-filter" => Filter::Session(session(given)?),
        "utilization-filter" => Filter::Load(given.consumes(&[LoadProducer])?.rest()?),
        "header-based-testing-filter" => given.none(Filter::TestSelection)?,
        _ => return Ok(None),
    }))
}

fn scorer(r#type: &str, given: &mut Parameters) -> Built<Scorer> {
    let count = |given: &mut Parameters, key, default| {
        let count = NonZeroU64::new(given.given(key)?.unwrap_or(default)).unwrap_or(NonZeroU64::MIN);
        given.done(count)
    };
    Ok(Some(match r#type {
        "kvloom-cost-scorer" => given.done(Scorer::Cost)?,
        "prefix-cache-scorer" => Scorer::Prefix(given.consumes(&[PrefixProducer])?.rest()?),
        "queue-scorer" => given.none(Scorer::Queue)?,
        "running-requests-size-scorer" => given.none(Scorer::RunningRequests)?,
        "kv-cache-utilization-scorer" => given.none(Scorer::KvUsage)?,
        "load-aware-scorer" => Scorer::LoadAware { threshold: count(given, "threshold", 128)? },
        "token-load-scorer" => {
            Scorer::TokenLoad { threshold: count(given.consumes(&[LoadProducer])?, "queueThresholdTokens", 1 << 22)? }
        }
        "active-request-scorer" => {
            Scorer::ActiveRequest(given.consumes(&[LoadProducer])?.ignore("requestTimeout").rest()?)
        }
        "lora-affinity-scorer" => given.none(Scorer::LoraAffinity)?,
        "no-hit-lru-scorer" => {
            given.consumes(&[PrefixProducer])?.ignore("prefixPluginType prefixPluginName");
            Scorer::NoHitLru { size: count(given, "lruSize", 1024)?.get() as usize }
        }
        "session-affinity-scorer" => Scorer::Session(session(given)?),
        "endpoint-attribute-scorer" => Scorer::Attribute(given.consumes(&[Kind::Extractor])?.rest()?),
        "topology-affinity-scorer" => given.consumes(&[TopologyProducer])?.done(Scorer::Topology)?,
        "mm-embeddings-cache-scorer" => given.consumes(&[MediaProducer])?.done(Scorer::Media)?,
        "latency-scorer" => Scorer::Latency(given.consumes(&[PrefixProducer, LatencyProducer])?.rest()?),
        "header-label-affinity-scorer" => Scorer::HeaderLabel(given.rest()?),
        "context-length-aware" => Scorer::ContextLength(given.rest()?),
        _ => return Ok(None),
    }))
}

/// A session plugin binds within whichever profile lists it.
fn session(given: &mut Parameters) -> Result<Session, Fault> {
    given.ignore("profileName sessionIdConfig.evictionSweepSeconds").rest()
}

/// Pickers, deciders, admitters and the screener.
fn choice(r#type: &str, given: &mut Parameters) -> Built<Plugin> {
    let mut picker = |draw| {
        let most = given.take("maxNumOfEndpoints")?.and_then(NonZeroUsize::new).unwrap_or(NonZeroUsize::MIN);
        given.done(Plugin::Picker(Picker { draw, most }))
    };
    Ok(Some(match r#type {
        "max-score-picker" => picker(Draw::MaxScore)?,
        "random-picker" => picker(Draw::Uniform)?,
        "weighted-random-picker" => picker(Draw::Weighted)?,
        "prefix-based-pd-decider" => Plugin::Decider(Decider::Prefix(given.consumes(&[PrefixProducer])?.rest()?)),
        "always-disagg-pd-decider" => given.none(Plugin::Decider(Decider::Always))?,
        "always-disagg-multimodal-decider" => given.none(Plugin::Decider(Decider::IfMedia))?,
        "disagg-headers-handler" | "prefill-header-handler" => {
            given.ignore("prefillProfile encodeProfile").done(Plugin::Implied)?
        }
        "probabilistic-admitter" => Plugin::Admitter(Admitter::Probabilistic(given.rest()?)),
        "latency-slo-admitter" => given.consumes(&[LatencyProducer])?.done(Plugin::Admitter(Admitter::LatencySlo))?,
        "disaggregatedset-rollout-screener" => Plugin::Rollout(rollout::read(given)?),
        "destination-endpoint-served-verifier" => given.none(Plugin::ServedVerifier)?,
        _ => return Ok(None),
    }))
}

/// Producers and the data layer.
fn producer(r#type: &str, given: &mut Parameters) -> Built<Plugin> {
    Ok(Some(match r#type {
        "approx-prefix-cache-producer" => producers::approximate(given)?,
        "precise-prefix-cache-producer" => Plugin::Precise(producers::events(given)?),
        "precise-prefix-cache-scorer" => Plugin::PreciseScorer(producers::events(given)?),
        "burst-prefix-cache-producer" => Plugin::Burst(given.rest()?),
        "token-producer" | "tokenizer" => Plugin::Tokens(producers::renderer(given)?),
        "inflight-load-producer" => {
            Plugin::InFlight(given.consumes(&[PrefixProducer])?.ignore("syncCrossReplicaState").rest()?)
        }
        "mm-embeddings-cache-producer" => {
            let size = given.given::<usize>("cacheSizeInMBPerServer")?.or(given.given("cacheSizeInMB")?);
            given.done(Plugin::Media(size.unwrap_or(4096).div_ceil(MEDIA_ITEM_MIB)))?
        }
        "predicted-latency-producer" => {
            given
                .consumes(&[PrefixProducer, LoadProducer])?
                .link("encoderCacheMatchInfoProducerName", MediaProducer)?;
            given.ignore("samplingMean maxDecodeTokenSamplesForPrediction contextTTL streamingMode");
            Plugin::Predictor(given.ignore("endpointRoleLabel useEncoderCacheFeatures").rest()?)
        }
        "p2p-source-producer" => {
            Plugin::PeerSource(given.consumes(&[PrefixProducer])?.ignore("prefillProfileName").rest()?)
        }
        "agent-identity" => {
            let mut headers: Vec<String> = given.take("additionalSessionHeaders")?.unwrap_or_default();
            headers.extend(AGENT_HEADERS.map(str::to_owned));
            given.done(Plugin::AgentIdentity(headers))?
        }
        "metrics-data-source" => producers::source(SourceKind::Metrics, given)?,
        "models-data-source" => producers::source(SourceKind::Models, given)?,
        "dcgm-data-source" => producers::source(SourceKind::Gpu, given)?,
        "core-metrics-extractor" => Plugin::Extractor(Extractor::Metrics(given.rest()?)),
        "models-data-extractor" => given.none(Plugin::Extractor(Extractor::Models))?,
        "dcgm-extractor" => given.none(Plugin::Extractor(Extractor::Gpu))?,
        "topology-extractor" => Plugin::Topology(given.rest()?),
        "endpoint-notification-source" => given.none(Plugin::Notifications)?,
        "file-discovery" => Plugin::Discovery(given.rest()?),
        _ => return Ok(None),
    }))
}

fn flow(r#type: &str, given: &mut Parameters) -> Built<Plugin> {
    Ok(Some(match r#type {
        "utilization-detector" => {
            let stale_after = given.take("metricsStalenessThreshold")?.and_then(Time::positive);
            let mut limits: Utilization = given.rest()?;
            limits.stale_after = stale_after.map_or(limits.stale_after, |time| time.as_secs_f64());
            Plugin::Detector(Detector::Utilization(limits))
        }
        "concurrency-detector" => Plugin::Detector(Detector::Concurrency(given.consumes(&[LoadProducer])?.rest()?)),
        "fcfs-ordering-policy" | "edf-ordering-policy" => given.none(Plugin::Order(Order::Arrival))?,
        "slo-deadline-ordering-policy" => given.none(Plugin::Order(Order::Objective))?,
        "global-strict-fairness-policy" => given.none(Plugin::Fairness(Fairness::GlobalStrict))?,
        "round-robin-fairness-policy" => given.none(Plugin::Fairness(Fairness::RoundRobin))?,
        "program-aware-fairness" => {
            Plugin::Fairness(Fairness::ProgramAware(given.ignore("evictionTtlSeconds evictionSweepSeconds").rest()?))
        }
        "static-usage-limit-policy" => {
            let threshold = given.take("threshold")?.unwrap_or(1.0);
            given.done(Plugin::Ceiling(Ceiling::Static(threshold)))?
        }
        "priority-holdback-policy" => Plugin::Ceiling(Ceiling::Holdback(given.rest()?)),
        "soft-reflective-ceiling-policy" => given.done(Plugin::Ceiling(Ceiling::SoftReflective))?,
        "sheddable-eviction-filter" | "priority-then-time-eviction-order-policy" => given.none(Plugin::Implied)?,
        _ => return Ok(None),
    }))
}
