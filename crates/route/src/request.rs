//! What a driver tells the router about a request, and what it is told.

use std::cell::Cell;
use std::sync::Arc;

use crate::{ConversationId, EndpointId, Miss, PrefixMatch, Prompt, Role, Seconds, TokenPrompt, Tokens};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub(crate) u64);

/// All that the router knows of a request.
#[derive(Clone, Debug, Default)]
pub struct Demand {
    pub prompt: Prompt,
    /// The same in the workers' tokens, for the precise index. Only a plain prompt has them.
    pub tokens: Option<Arc<TokenPrompt>>,
    pub conversation: Option<ConversationId>,
    /// The data-parallel rank that the client asked for. Only a conversation's home overrides it.
    pub rank: Option<usize>,
    /// With none, any worker will do.
    pub model: Option<String>,
    /// Whether the driver will report the first token. If not, the router predicts it.
    pub streamed: bool,
    /// Lower goes first, as in vLLM.
    pub priority: i64,
    /// Tenants of one priority share the fleet equally.
    pub tenant: u64,
    /// The memory that the driver spends on holding the request.
    pub bytes: u64,
}

pub type Verdict = Result<Placement, Refusal>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Placement {
    pub endpoint: EndpointId,
    /// What the endpoint held before this request.
    pub prefix: PrefixMatch,
    pub miss: Miss,
    /// Whether an endpoint in the [`Role::Prefill`] should compute the prompt.
    pub split: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Refusal {
    UnknownModel,
    /// Every endpoint that could take the request is down, draining or to be avoided.
    NoEndpoint,
    QueueFull {
        retry_after: Seconds,
    },
}

/// A worker's count of a request, in its own tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub prompt: Tokens,
    pub cached: Option<Tokens>,
    pub output: Tokens,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Served(Option<Usage>),
    /// The client left, or the worker found fault with the request. Neither says anything of the worker.
    Abandoned,
    /// By the worker's fault.
    Failed,
}

/// How the router would place a request.
#[derive(Clone, Debug, PartialEq)]
pub struct Explanation {
    pub quotes: Vec<Quote>,
    pub choice: Placement,
}

/// One endpoint that could take a request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Quote {
    pub endpoint: EndpointId,
    pub prefix: PrefixMatch,
    pub first_token: Seconds,
    /// In the policy's own unit. The lowest wins.
    pub cost: f64,
}

/// A request that looks for an endpoint.
#[derive(Debug)]
pub(crate) struct Search {
    pub demand: Arc<Demand>,
    pub role: Role,
    /// In order.
    pub avoid: Vec<EndpointId>,
    /// From the last time that it was priced and had to wait.
    pub wish: Cell<Option<Wish>>,
}

impl Search {
    pub(crate) fn new(demand: Arc<Demand>, role: Role, mut avoid: Vec<EndpointId>) -> Self {
        avoid.sort_unstable();
        Self { demand, role, avoid, wish: Cell::new(None) }
    }
}

/// The endpoint that a held request waits for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Wish {
    pub endpoint: EndpointId,
    /// Its prefill there.
    pub work: Seconds,
    pub stands_until: Seconds,
}
