//! Session affinity: by a token that names the endpoint, or by a table of session ids.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;

use super::cycle::Cycle;
use crate::{ConversationId, EndpointId, Pod, RoutingRequest, Seconds};

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Session {
    strategy: Strategy,
    encoded_endpoint_header_config: TokenConfig,
    session_id_config: IdConfig,
    /// The profile that it is listed in. Each has its own bindings.
    #[serde(skip)]
    pub profile: String,
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Strategy {
    #[default]
    EncodedEndpointHeader,
    SessionId,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct TokenConfig {
    header: String,
}

impl Default for TokenConfig {
    fn default() -> Self {
        Self { header: "x-session-token".into() }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct IdConfig {
    sources: Vec<Source>,
    eviction_ttl_seconds: Seconds,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct Source {
    header: String,
}

impl Default for IdConfig {
    fn default() -> Self {
        Self { sources: vec![Source { header: "x-session-id".into() }], eviction_ttl_seconds: 300.0 }
    }
}

impl Session {
    /// The endpoint that the request is bound to.
    pub(crate) fn bound(&self, cycle: &Cycle) -> Option<EndpointId> {
        match self.strategy {
            Strategy::EncodedEndpointHeader => {
                let token = cycle.request.header(&self.encoded_endpoint_header_config.header)?;
                let name = BASE64_STANDARD.decode(token).ok()?;
                cycle.pool.iter().find(|facts| facts.pod.name.as_bytes() == name).map(|facts| facts.id)
            }
            Strategy::SessionId => {
                let since = cycle.now - self.session_id_config.eviction_ttl_seconds;
                cycle.balancer.homes.session(self.key(cycle.request)?, since).map(EndpointId)
            }
        }
    }

    pub(crate) fn key(&self, request: &RoutingRequest) -> Option<ConversationId> {
        let mut sources =
            self.session_id_config.sources.iter().filter(|_| matches!(self.strategy, Strategy::SessionId));
        let id = sources.find_map(|source| request.header(&source.header))?;
        Some(ConversationId::new(&self.profile, id.as_bytes()))
    }

    /// The header that binds a client's next request to `pod`.
    pub(crate) fn token(&self, pod: &Pod) -> Option<(String, String)> {
        let header = self.encoded_endpoint_header_config.header.to_lowercase();
        matches!(self.strategy, Strategy::EncodedEndpointHeader).then(|| (header, BASE64_STANDARD.encode(&pod.name)))
    }
}
