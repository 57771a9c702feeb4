//! What a picker is told of a request, and what it answers.

use std::sync::Arc;

use hashbrown::HashSet;

use crate::{Demand, PrefixMatch, Seconds, Tokens};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct JobId(pub(super) u64);

/// Some endpoints, each as `IP:PORT`, or as `IP` for all of a pod's ports.
#[derive(Clone, Debug, Default)]
pub struct Subset(pub(super) HashSet<String>);

impl Subset {
    /// Each of `lists` may have several entries, between commas.
    pub fn new<'a>(lists: impl IntoIterator<Item = &'a str>) -> Self {
        Self(lists.into_iter().flat_map(|list| list.split(',')).map(|entry| entry.trim().to_owned()).collect())
    }
}

#[derive(Clone, Debug, Default)]
pub struct Job {
    pub demand: Arc<Demand>,
    /// Higher goes first, and below 0 may be shed.
    pub priority: i32,
    /// Its fairness id.
    pub flow: String,
    pub subset: Option<Subset>,
    /// With names in lower case, for the stages that a config points at a header.
    pub headers: Vec<(String, String)>,
    /// The client's objectives for the first token, and for each later one.
    pub first_token_target: Option<Seconds>,
    pub token_target: Option<Seconds>,
    pub max_output: Option<Tokens>,
    /// It should run only where part of its prompt is cached.
    pub only_if_cached: bool,
}

impl Job {
    pub fn header(&self, name: &str) -> Option<&str> {
        let named = self.headers.iter().find(|(key, value)| key.eq_ignore_ascii_case(name) && !value.is_empty());
        named.map(|(_, value)| value.as_str())
    }

    pub(super) fn prompt_tokens(&self) -> Tokens {
        self.demand.tokens.as_ref().map_or(self.demand.prompt.tokens(), |ids| ids.tokens())
    }
}

pub type Outcome = Result<Decision, Rejection>;

/// Where a request goes. Every place is an `IP:PORT`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Decision {
    /// The choice, then its fallbacks.
    pub destinations: Vec<String>,
    /// The data-parallel rank that the destination should hand it to.
    pub rank: Option<String>,
    pub prefill: Option<String>,
    pub encode: Vec<String>,
    /// A peer that has more of the prompt cached than the worker that will compute it.
    pub source: Option<String>,
    /// Of every candidate for the destination, if the plan asks for them.
    pub scores: Vec<(String, f64)>,
    pub reply_headers: Vec<(String, String)>,
    /// At the choice.
    pub prefix: PrefixMatch,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Rejection {
    #[error("no endpoint can serve the request")]
    NoEndpoints,
    #[error("the filters left no endpoint")]
    Filtered,
    #[error("the request names no scheduling profile of this picker")]
    UnknownProfile,
    #[error("the pool is saturated, and the request is sheddable")]
    Shed,
    #[error("the request was not admitted")]
    Denied,
    #[error("the queue is full")]
    QueueFull,
    #[error("the request waited too long in the queue")]
    Expired,
    #[error("no decode worker has the prompt cached")]
    NotCached,
    /// Follows a decision.
    #[error("request evicted by flow control")]
    Evicted,
}
