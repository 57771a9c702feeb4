//! A plugin, built from its parameters.

use std::fmt;

use kvloom_route::profiles::{
    Admitter, Burst, Decider, Detector, Filter, InFlightLoad, PeerSource, Picker, Predictor, PrefixBlocks, Scorer,
    TopologyLabels,
};
use kvloom_route::{Ceiling, Fairness, Order};

use crate::data::SourceKind;
use crate::handler::HandlerSpec;
use crate::{CacheGuess, EndpointsFile, Events, Extractor, Parser, Renderer, Source};

#[derive(Clone)]
pub(crate) enum Plugin {
    Filter(Filter),
    Scorer(Scorer),
    Picker(Picker),
    Handler(HandlerSpec),
    Decider(Decider),
    Admitter(Admitter),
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
    /// It asks for what is done anyway.
    Implied,
}

/// What a parameter that names a plugin wants it to be.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    PrefixProducer,
    LoadProducer,
    LatencyProducer,
    MediaProducer,
    TopologyProducer,
    Extractor,
    Decider,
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

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::PrefixProducer => "a prefix cache producer",
            Self::LoadProducer => "an inflight-load-producer",
            Self::LatencyProducer => "a predicted-latency-producer",
            Self::MediaProducer => "an mm-embeddings-cache-producer",
            Self::TopologyProducer => "a topology-extractor",
            Self::Extractor => "an extractor",
            Self::Decider => "a decider",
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
