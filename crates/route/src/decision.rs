//! What the scheduler answers.

use crate::{EndpointId, Miss, PrefixMatch, RequestId, Seconds, Tokens};

pub type Outcome = Result<Decision, Rejection>;

/// Where all the legs of a request run.
#[derive(Clone, Debug, PartialEq)]
pub struct Decision {
    pub decode: Placement,
    /// Set if another worker computes the prompt for the decode worker.
    pub prefill: Option<Placement>,
    /// The encode workers, which take the request's media in turn.
    pub encode: Vec<Placement>,
    /// A peer that has more of the prompt cached than the worker that will compute it.
    pub source: Option<EndpointId>,
    /// The next best decode workers, for a gateway that retries by itself.
    pub fallbacks: Vec<EndpointId>,
    /// The score of every candidate for the decode leg, if the config asks for them.
    pub scores: Vec<(EndpointId, f64)>,
    /// Headers to add to the reply, which bind the client's next request to these workers.
    pub reply_headers: Vec<(String, String)>,
    /// Set if the config has a latency predictor, and that has learned from a reply.
    pub prediction: Option<Prediction>,
}

/// The latency that a request is predicted to have where it was placed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Prediction {
    pub first_token: Seconds,
    /// The time for each later token. `None` until the decode endpoint has streamed a reply.
    pub per_token: Option<Seconds>,
}

impl Decision {
    pub(crate) fn new(decode: Placement) -> Self {
        let (encode, fallbacks, scores, reply_headers) = Default::default();
        Self { decode, prefill: None, encode, source: None, fallbacks, scores, reply_headers, prediction: None }
    }

    /// The legs that run before decoding.
    pub(crate) fn early_legs(&self) -> impl Iterator<Item = &Placement> {
        self.encode.iter().chain(&self.prefill)
    }
}

/// One leg of a request, on one endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Placement {
    /// The id under which the driver reports this leg's first token and end.
    pub leg: RequestId,
    pub endpoint: EndpointId,
    /// What the endpoint held before this request, and what it pulls.
    pub prefix: PrefixMatch,
    pub miss: Miss,
    /// The endpoint that it pulls from.
    pub source: Option<EndpointId>,
}

impl Placement {
    /// A leg that pulls nothing.
    pub(crate) fn new(leg: RequestId, endpoint: EndpointId, prefix: PrefixMatch, miss: Miss) -> Self {
        Self { leg, endpoint, prefix, miss, source: None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Rejection {
    /// Every endpoint that could take the request is down, draining or to be avoided.
    #[error("no endpoint can serve the request")]
    NoEndpoint,
    #[error("no endpoint lists the request's model")]
    UnknownModel,
    #[error("the filters left no endpoint")]
    Filtered,
    #[error("the request names no scheduling profile of this picker")]
    UnknownProfile,
    #[error("the pool is saturated, and the request is sheddable")]
    Shed,
    #[error("the request was not admitted")]
    Denied,
    #[error("the queue is full")]
    QueueFull { retry_after: Seconds },
    #[error("the request waited too long in the queue")]
    Expired,
    #[error("no decode worker has the prompt cached")]
    NotCached,
    /// The only rejection that follows a decision.
    #[error("request evicted by flow control")]
    Evicted,
}

/// The candidates for one leg of a request, and the one that would get it.
#[derive(Clone, Debug, PartialEq)]
pub struct Explanation {
    /// The candidates, in order of id.
    pub quotes: Vec<Quote>,
    /// `None` if the request would run without this leg.
    pub choice: Option<Placement>,
}

/// One endpoint that could take a request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Quote {
    pub endpoint: EndpointId,
    /// What it holds itself.
    pub prefix: PrefixMatch,
    /// The endpoint that it would pull from, and how many tokens.
    pub pull: Option<(EndpointId, Tokens)>,
    /// The predicted time to the first token.
    pub first_token: Seconds,
    /// The price in the policy's own unit, where the lowest wins.
    pub cost: f64,
    /// The weighted sum of a profile's scores, where the highest wins. `None` under a policy.
    pub score: Option<f64>,
}
