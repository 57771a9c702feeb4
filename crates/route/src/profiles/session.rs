//! Session affinity: by a token that names the endpoint, or by a table of session ids.

use base64::prelude::{BASE64_STANDARD, Engine};
use lru::LruCache;
use serde::Deserialize;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::round::Round;
use super::{Job, Pod};
use crate::{EndpointId, Seconds};

/// Beyond this, the session that has been silent longest is forgotten.
const MAX_SESSIONS: usize = 1 << 18;

/// For a session in a profile, its endpoint and the time of its last request.
pub(super) type Sessions = LruCache<u64, (EndpointId, Seconds)>;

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
    pub(super) fn bound(&self, round: &Round) -> Option<EndpointId> {
        match self.strategy {
            Strategy::EncodedEndpointHeader => {
                let token = round.job.header(&self.encoded_endpoint_header_config.header)?;
                let name = BASE64_STANDARD.decode(token).ok()?;
                round.pool.iter().find(|facts| facts.pod.name.as_bytes() == name).map(|facts| facts.pod.id)
            }
            Strategy::SessionId => {
                let &(id, seen) = round.sessions.peek(&self.key(round.job)?)?;
                (round.now - seen <= self.session_id_config.eviction_ttl_seconds).then_some(id)
            }
        }
    }

    pub(super) fn key(&self, job: &Job) -> Option<u64> {
        let mut sources =
            self.session_id_config.sources.iter().filter(|_| matches!(self.strategy, Strategy::SessionId));
        let id = sources.find_map(|source| job.header(&source.header))?;
        Some(xxh3_64_with_seed(id.as_bytes(), xxh3_64(self.profile.as_bytes())))
    }

    /// The header that binds a client's next request to `pod`.
    pub(super) fn token(&self, pod: &Pod) -> Option<(String, String)> {
        let header = self.encoded_endpoint_header_config.header.to_lowercase();
        matches!(self.strategy, Strategy::EncodedEndpointHeader).then(|| (header, BASE64_STANDARD.encode(&pod.name)))
    }
}

pub(super) fn bind(sessions: &mut Sessions, now: Seconds, key: u64, endpoint: EndpointId) {
    sessions.put(key, (endpoint, now));
    if sessions.len() > MAX_SESSIONS {
        sessions.pop_lru();
    }
}
