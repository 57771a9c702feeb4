//! Workers that are several data-parallel ranks behind one address, and what a request says about its place.

use std::sync::Arc;

use http::HeaderMap;
use kvloom_api::{ApiError, DATA_PARALLEL_RANK, conversation_name, requested_rank};
use kvloom_fleet::WorkerSpec;
use kvloom_fleet::fleet::Member;
use kvloom_route::{ConversationId, Demand};

use crate::{Gateway, GatewayConfig};

impl Gateway {
    /// Adds a member for each of a worker's ranks. If the worker is known, it fails with its first member.
    pub(super) fn enlist(&self, worker: WorkerSpec) -> Result<Vec<Arc<Member>>, Arc<Member>> {
        let worker = WorkerSpec { upstream: worker.upstream.with_timeouts(self.config.reply_timeouts), ..worker };
        let of_rank = |rank| WorkerSpec { upstream: worker.upstream.for_rank(rank), ..worker };
        let ranks = match self.config.data_parallel_size {
            0 | 1 => vec![worker],
            size => (0..size).map(of_rank).collect(),
        };
        ranks.into_iter().map(|rank| self.fleet.add(rank).inspect(|member| self.follow(member))).collect()
    }

    /// Of every rank of the worker of that name. Returns whether there is one.
    pub(super) fn set_draining(&self, worker: &str, draining: bool) -> bool {
        let ranks = self.fleet.members().into_iter().filter(|(member, _)| member.upstream.worker() == worker);
        ranks.map(|(rank, _)| self.fleet.update(|router, now| router.set_draining(now, rank.id, draining))).count() > 0
    }
}

/// What the router has no use for is left to the worker.
pub(super) fn read_wishes(
    config: &GatewayConfig,
    headers: &HeaderMap,
    body: &[u8],
    demand: &mut Demand,
) -> Result<(), ApiError> {
    if config.data_parallel_size > 1 {
        demand.rank = requested_rank(headers, &DATA_PARALLEL_RANK, config.data_parallel_size)?;
    }
    // A request that has no prompt is no turn.
    if config.router.affinity.is_some() && demand.prompt.tokens() > 0 {
        let model = demand.model.as_deref().unwrap_or_default();
        demand.conversation = conversation_name(headers, body)?.map(|name| ConversationId::new(model, &name));
    }
    Ok(())
}
