//! Which endpoints were last sent each prefix, so that a large fleet need not ask them all.

use crate::index::prompt::Block;
use crate::index::recency::Recency;
use crate::index::recency::recap::PackedRun;
use crate::{EndpointId, Prompt, Tokens};

/// The spans of a prompt whose holders are looked up.
const MAX_SPANS: usize = 16;

/// The endpoints that were sent a prefix, the latest first.
type Holders = [Option<EndpointId>; 4];

/// A directory only names candidates. What they hold is for their own indexes to say.
#[derive(Debug, Default)]
pub(crate) struct Directory(Recency<Holders>);

impl Directory {
    /// The holders of the longest prefix that was sent anywhere, and of the spans. Some may repeat.
    pub(crate) fn holders<'a>(&'a self, prompt: &'a Prompt) -> impl Iterator<Item = EndpointId> + 'a {
        let chains = [&prompt.blocks[..]].into_iter().chain(prompt.spans.chunks(1).take(MAX_SPANS));
        chains.flat_map(|chain| self.holders_of(chain)).flatten()
    }

    /// `fleet_tokens` is about what all the caches hold.
    pub(crate) fn record(&mut self, prompt: &Prompt, endpoint: EndpointId, fleet_tokens: Tokens) {
        self.grow(fleet_tokens);
        for chain in prompt.spans.chunks(1).take(MAX_SPANS).chain([&prompt.blocks[..]]) {
            let others = self.holders_of(chain).into_iter().filter(|&holder| holder != Some(endpoint));
            let mut holders = [Some(endpoint)].into_iter().chain(others);
            let serial = self.0.insert(chain, chain.len());
            self.0.set_note(serial, std::array::from_fn(|_| holders.next().flatten()));
        }
    }

    /// Takes in another replica's recap of what one endpoint holds.
    pub(crate) fn adopt(&mut self, runs: &[PackedRun], endpoint: EndpointId, fleet_tokens: Tokens) {
        // All of a recap counts as held, so it needs twice the room that `record` asks for.
        self.grow(2 * fleet_tokens);
        self.0.adopt(runs, [Some(endpoint), None, None, None]);
    }

    fn grow(&mut self, fleet_tokens: Tokens) {
        // The list remembers twice its capacity, and so half as much again as the caches: without that, the scheduler
        // would not see that conversations come back evicted.
        self.0.resize(self.0.capacity().max(fleet_tokens / 4 * 3));
    }

    fn holders_of(&self, chain: &[Block]) -> Holders {
        let (_, seen) = self.0.lookup(chain);
        self.0.note(seen.run).filter(|_| seen.tokens > 0).copied().unwrap_or_default()
    }
}
