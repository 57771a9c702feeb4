//! For the endpoint picker, whose profiles choose endpoints themselves and use the router for its accounts.

use std::sync::Arc;

use super::Router;
use crate::endpoint::Endpoint;
use crate::fleet::Plan;
use crate::request::Search;
use crate::{Demand, EndpointId, Miss, Placement, Quote, RequestId, Role, Seconds};

impl Router {
    pub(crate) fn add_behind_sidecar(&mut self, role: Role) -> EndpointId {
        let id = self.add(role);
        self.change(id, |endpoint| endpoint.behind_sidecar = true);
        id
    }

    /// In order of id.
    pub(crate) fn endpoints(&self) -> &[Endpoint] {
        &self.fleet.endpoints
    }

    /// The policy's prices for the decode endpoints that are `wanted`, in order of id.
    pub(crate) fn quotes(&self, now: Seconds, demand: &Arc<Demand>, wanted: impl Fn(EndpointId) -> bool) -> Vec<Quote> {
        let avoid = self.endpoints().iter().map(|endpoint| endpoint.id).filter(|&id| !wanted(id)).collect();
        let choice = self.fleet.choose_of_all(now, &Search::new(demand.clone(), Role::Decode, avoid), &Plan::new());
        choice.map(|choice| self.fleet.explain(&choice).quotes).unwrap_or_default()
    }

    /// Places a request at once, wherever the caller says. It must be finished like any other.
    pub(crate) fn assign(
        &mut self,
        now: Seconds,
        demand: Arc<Demand>,
        id: EndpointId,
        split: bool,
    ) -> Option<RequestId> {
        self.requests_submitted += 1;
        let request = RequestId(self.requests_submitted);
        let flight = self.fleet.endpoints.update(id, |endpoint| {
            endpoint.backlog.expire(now);
            let prefix = endpoint.prefix_match(now, &demand, &mut Default::default());
            let miss = Miss::predict(prefix, [prefix].into_iter());
            let search = Search::new(demand, endpoint.role, Vec::new());
            endpoint.start(now, request, &search, Placement { endpoint: id, prefix, miss, split })
        })?;
        self.flights.insert(request, flight);
        Some(request)
    }
}
