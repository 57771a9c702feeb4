//! Puts the data layer and the producers' settings together.

use kvloom_route::profiles::{Admitter, Filter, Scorer};
use kvloom_route::{Labels, Pulls, SchedulerConfig};

use crate::data::SourceKind;
use crate::document::{Document, Reference, SourceSpec};
use crate::plugin::{Plugin, variant};
use crate::plugins::Plugins;
use crate::tiers::Tiers;
use crate::{DataLayer, EndpointsFile, Extractor, Fault, Feed};

/// How many images or sounds a worker's encoder cache is taken to hold, unless the config says.
const MEDIA_ITEMS: usize = 2048;

pub(crate) fn compile(
    document: &mut Document,
    plugins: &mut Plugins,
    scheduler: &mut SchedulerConfig,
) -> Result<(DataLayer, Option<EndpointsFile>), Fault> {
    if reads_forecasts(scheduler) {
        plugins.ensure("predicted-latency-producer", variant!(Predictor))?;
    }
    let Tiers { blocks, cache, slower, .. } = Tiers::of(plugins);
    (scheduler.blocks, scheduler.tier) = (blocks, slower);
    scheduler.in_flight = plugins.only(variant!(InFlight))?.unwrap_or_default();
    scheduler.burst = plugins.only(variant!(Burst))?;
    scheduler.predictor = plugins.only(variant!(Predictor))?;
    scheduler.peer_source = plugins.only(variant!(PeerSource))?;
    if scheduler.peer_source.is_some() {
        scheduler.pulls = Pulls::All;
    }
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
    for kind in [SourceKind::Metrics].into_iter().chain(is_precise.then_some(SourceKind::Models)) {
        let [source, extractor] = kind.plugin_types();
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
