//! The headers in which an endpoint picker names the workers for a request.

use http::{HeaderMap, HeaderValue};
use kvloom_disagg::Address;
use kvloom_net::headers::{ENCODERS, PREFILLERS, RANK, RoutingHeader, SOURCE};

use super::error::ErrorReply;

pub(super) struct Targets {
    prefillers: Vec<String>,
    encoders: Vec<String>,
    source: Option<HeaderValue>,
    rank: Option<HeaderValue>,
}

impl Targets {
    /// A worker with a sidecar of its own would act on these headers again, so they go no further.
    pub(super) fn take(headers: &mut HeaderMap) -> Self {
        let (prefillers, encoders) = (take_list(headers, PREFILLERS), take_list(headers, ENCODERS));
        let [source, rank] = [SOURCE, RANK].map(|header| header.take(headers).into_iter().next());
        Self { prefillers, encoders, source, rank }
    }

    pub(super) fn prefiller(&self, sample: bool) -> Result<Option<Address>, ErrorReply> {
        let chosen = if sample { fastrand::choice(&self.prefillers) } else { self.prefillers.first() };
        chosen.map(|entry| entry.parse().map_err(|_| ErrorReply::malformed_header(PREFILLERS))).transpose()
    }

    pub(super) fn encoders(&self) -> Result<Vec<Address>, ErrorReply> {
        self.encoders.iter().map(|entry| entry.parse().map_err(|_| ErrorReply::malformed_header(ENCODERS))).collect()
    }

    /// A source is only a hint, so a malformed one is no error.
    pub(super) fn source(&self) -> Option<Address> {
        let source: Address = self.source.as_ref()?.to_str().ok()?.trim().parse().ok()?;
        source.port.is_some().then_some(source)
    }

    pub(super) fn rank_address(&self) -> Option<&HeaderValue> {
        self.rank.as_ref()
    }
}

fn take_list(headers: &mut HeaderMap, header: RoutingHeader) -> Vec<String> {
    let lists = header.take(headers);
    let entries = lists.iter().flat_map(|list| list.as_bytes().split(|&byte| byte == b','));
    let entries = entries.map(<[u8]>::trim_ascii).filter(|entry| !entry.is_empty());
    entries.map(|entry| String::from_utf8_lossy(entry).into_owned()).collect()
}
