//! Where a modelled worker can get KV without computing it.

use kvloom_route::{EndpointId, Scheduler, Seconds, TierSize, Tokens, TransferTotals};

/// The default has no slower tier, and cannot pull.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Transfers {
    /// The time to pull one token's KV over an idle link, if workers can pull from each other.
    pub pull_token_s: Option<Seconds>,
    pub tier: Option<SlowTier>,
}

/// A slower tier beside each cache, which keeps a copy of all that its worker computes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SlowTier {
    pub tokens: Tokens,
    /// The time to load one token's KV while nothing else is loaded.
    pub load_token_s: Seconds,
}

impl Transfers {
    /// Tells a scheduler what a new worker's metrics would.
    pub(crate) fn announce(self, scheduler: &mut Scheduler, id: EndpointId) {
        scheduler.set_kv_format(id, self.pull_token_s.map(|_| "simulated"));
        scheduler.set_tier(id, self.tier.map(|tier| TierSize { tokens: tier.tokens, persists: false }));
        scheduler.report_transfers(id, TransferTotals::default());
    }
}
