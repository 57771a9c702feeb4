//! What a driver tells the scheduler about a request.

use std::sync::Arc;

use hashbrown::HashSet;

use crate::{ConversationId, Prompt, ResponseId, Seconds, TokenPrompt, Tokens};

/// All that the scheduler knows of a request.
#[derive(Clone, Debug, Default)]
pub struct RoutingRequest {
    pub prompt: Prompt,
    /// The prompt as the workers' token ids, for the precise index. A prompt with images or spans has none.
    pub tokens: Option<Arc<TokenPrompt>>,
    /// The images and sounds that encode workers could compute, each as a prompt of its own.
    pub media: Vec<Prompt>,
    pub conversation: Option<ConversationId>,
    /// The stored response that it continues.
    pub previous_response: Option<ResponseId>,
    /// Whether its worker will store the response.
    pub stores_response: bool,
    /// The data-parallel rank that the client asked for. Only a conversation's home overrides it.
    pub rank: Option<usize>,
    /// The endpoints that the gateway allows, if it says.
    pub subset: Option<Subset>,
    /// The model that a worker must serve. With none, any worker will do.
    pub model: Option<String>,
    /// Whether the driver will report the first token. If not, the scheduler predicts it.
    pub streamed: bool,
    /// Whether the decode worker must compute the prompt itself, because the KV connector cannot split this request.
    pub never_split: bool,
    /// Whether it is for a route whose prompt is not read, such as `/tokenize`.
    pub is_utility: bool,
    /// Whether its worker cannot be told to pull the prompt from another.
    pub never_pull: bool,
    /// Higher goes first, as in llm-d. A body's `priority`, where lower goes first, is negated when it is read.
    pub priority: i64,
    /// Whether the request may be refused or evicted when the workers are saturated.
    pub sheddable: bool,
    /// The fairness id. Tenants of one priority share the workers equally.
    pub tenant: String,
    /// The memory that the driver spends on holding the request.
    pub bytes: u64,
    /// The request's headers, for the plugins that a config points at one.
    pub headers: Vec<(String, String)>,
    /// The client's objective for the time to the first token.
    pub first_token_target: Option<Seconds>,
    /// The client's objective for the time between later tokens.
    pub token_target: Option<Seconds>,
    pub max_output: Option<Tokens>,
    /// Whether to refuse the request unless its decode worker has part of the prompt cached.
    pub only_if_cached: bool,
}

impl RoutingRequest {
    pub(crate) fn header(&self, name: &str) -> Option<&str> {
        let named = self.headers.iter().find(|(key, value)| key.eq_ignore_ascii_case(name) && !value.is_empty());
        named.map(|(_, value)| value.as_str())
    }

    pub(crate) fn prompt_tokens(&self) -> Tokens {
        self.tokens.as_ref().map_or(self.prompt.tokens(), |ids| ids.tokens())
    }
}

/// Some endpoints, each as `IP:PORT`, or as `IP` for all of a pod's ports.
#[derive(Clone, Debug, Default)]
pub struct Subset(pub(crate) HashSet<String>);

impl Subset {
    /// Each of `lists` may have several entries, between commas.
    pub fn new<'a>(lists: impl IntoIterator<Item = &'a str>) -> Self {
        Self(lists.into_iter().flat_map(|list| list.split(',')).map(|entry| entry.trim().to_owned()).collect())
    }
}

/// A worker's count of a request, in its own tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Usage {
    pub prompt: Tokens,
    pub cached: Option<Tokens>,
    pub output: Tokens,
}

/// How a leg of a request ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Ending {
    Served(Option<Usage>),
    /// The client left, or the worker found fault with the request. Neither says anything of the worker.
    Abandoned,
    /// The worker failed.
    Failed,
}
