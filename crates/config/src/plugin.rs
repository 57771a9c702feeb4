//! A plugin, built from its parameters.

use kvloom_route::profiles::{
    Admitter, Burst, Decider, Detector, Filter, InFlightLoad, PeerSource, Picker, Predictor, PrefixBlocks,
    RolloutScreener, Scorer, TopologyLabels,
};
use kvloom_route::{Ceiling, Fairness, Order};

use crate::data::SourceKind;
use crate::handler::HandlerSpec;
use crate::parameters::Kind;
use crate::{CacheGuess, EndpointsFile, Events, Extractor, Parser, Renderer, Source};

#[derive(Clone)]
pub(crate) enum Plugin {
    Filter(Filter),
    Scorer(Scorer),
    Picker(Picker),
    Handler(HandlerSpec),
    Decider(Decider),
    Admitter(Admitter),
    Rollout(RolloutScreener),
    Detector(Detector),
    Order(Order),
    Fairness(Fairness),
    Ceiling(Ceiling),
    Parser(Parser),
    Source(SourceKind, Source),
    Extractor(Extractor),
    /// Tells its extractors of endpoints that come and go, which they always learn here.
    Notifications,
    Discovery(EndpointsFile),
    Approximate(PrefixBlocks, CacheGuess),
    Precise(Events),
    /// The old plugin that is both the precise producer and a prefix scorer.
    PreciseScorer(Events),
    Burst(Burst),
    Tokens(Option<Renderer>),
    InFlight(InFlightLoad),
    /// How many items an encoder cache holds.
    Media(usize),
    Predictor(Predictor),
    PeerSource(PeerSource),
    Topology(TopologyLabels),
    AgentIdentity(Vec<String>),
    ServedVerifier,
    /// A plugin that asks for what is done anyway.
    Implied,
}

impl Plugin {
    pub(crate) fn kind(&self) -> Option<Kind> {
        Some(match self {
            Self::Approximate(..) | Self::Precise(_) | Self::PreciseScorer(_) | Self::Burst(_) => Kind::PrefixProducer,
            Self::InFlight(_) => Kind::LoadProducer,
            Self::Predictor(_) => Kind::LatencyProducer,
            Self::Media(_) => Kind::MediaProducer,
            Self::Topology(_) => Kind::TopologyProducer,
            Self::Extractor(_) => Kind::Extractor,
            Self::Decider(_) => Kind::Decider,
            _ => return None,
        })
    }
}

/// Picks out the contents of one variant of [`Plugin`].
macro_rules! variant {
    ($name:ident) => {
        |plugin: &$crate::plugin::Plugin| match plugin {
            $crate::plugin::Plugin::$name(inner) => Some(Clone::clone(inner)),
            _ => None,
        }
    };
}
pub(crate) use variant;
