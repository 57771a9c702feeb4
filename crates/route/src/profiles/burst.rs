//! Places the requests of one short window together, so that those with one prompt compute it once.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::num::NonZeroU64;

use serde::Deserialize;

use crate::endpoint::Endpoint;
use crate::{EndpointId, RequestId, Role, RoutingRequest, Seconds, Tokens};

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Burst {
    window_duration_ms: Option<NonZeroU64>,
    /// The most requests with one prompt that one endpoint gets. Below 1, there is no limit.
    max_per_replica: i64,
    /// The most requests in one window. Below 1, there is no limit.
    max_batch_size: i64,
    block_size_tokens: Tokens,
    min_colocate_blocks: Tokens,
    max_prefix_tokens_to_match: Tokens,
    balance_by: Balance,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Balance {
    Requests,
    Tokens,
}

impl Default for Burst {
    fn default() -> Self {
        Self {
            window_duration_ms: None,
            max_per_replica: -1,
            max_batch_size: 1000,
            block_size_tokens: 64,
            min_colocate_blocks: 0,
            max_prefix_tokens_to_match: 0,
            balance_by: Balance::Requests,
        }
    }
}

fn limit(most: i64) -> usize {
    usize::try_from(most).ok().filter(|&most| most > 0).unwrap_or(usize::MAX)
}

impl Burst {
    pub(crate) fn window(&self) -> Seconds {
        self.window_duration_ms.map_or(100, NonZeroU64::get) as f64 / 1000.0
    }

    pub(crate) fn batch(&self) -> usize {
        limit(self.max_batch_size)
    }

    /// A request that shares its prompt with no other is given no place.
    pub(crate) fn place(
        &self,
        requests: &[(RequestId, &RoutingRequest)],
        endpoints: &[Endpoint],
    ) -> BTreeMap<RequestId, EndpointId> {
        let whole = if self.max_prefix_tokens_to_match == 0 { Tokens::MAX } else { self.max_prefix_tokens_to_match };
        let shared = self.min_colocate_blocks.saturating_mul(self.block_size_tokens);
        // By the prefix that they share, then by their whole prompts.
        let mut families = BTreeMap::<u64, BTreeMap<u64, Vec<(RequestId, &RoutingRequest)>>>::new();
        for &(id, request) in requests {
            let key_at = |tokens| request.prompt.key_at(tokens);
            if let Some((family, own)) = key_at(if shared == 0 { whole } else { shared }).zip(key_at(whole)) {
                families.entry(family).or_default().entry(own).or_default().push((id, request));
            }
        }
        let size =
            |family: &BTreeMap<u64, Vec<(RequestId, &RoutingRequest)>>| family.values().map(Vec::len).sum::<usize>();
        let mut families: Vec<_> = families.into_values().filter(|family| size(family) > 1).collect();
        families.sort_by_key(|family| Reverse(size(family)));

        let mut loads: Vec<_> = endpoints
            .iter()
            .filter(|one| one.pod.takes(Role::Decode) && one.takes_requests())
            .map(|one| (one, 0, 0))
            .collect();
        let fair_share = requests.len().div_ceil(loads.len().max(1));
        let mut places = BTreeMap::new();
        for family in &families {
            let mut home: Option<usize> = None;
            for group in family.values() {
                for (part, members) in group.chunks(limit(self.max_per_replica)).enumerate() {
                    let lightest = (0..loads.len()).min_by_key(|&one| (loads[one].2, loads[one].0.pod.tokens));
                    home = home.filter(|&home| part == 0 && loads[home].1 < fair_share).or(lightest);
                    let Some((endpoint, count, weight)) = home.map(|home| &mut loads[home]) else { return places };
                    *count += members.len();
                    *weight += match self.balance_by {
                        Balance::Requests => members.len() as Tokens,
                        Balance::Tokens => members[0].1.prompt_tokens(),
                    };
                    places.extend(members.iter().map(|&(id, _)| (id, endpoint.id)));
                }
            }
        }
        places
    }
}
