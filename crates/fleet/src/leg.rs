//! A request's place in the scheduler's accounts, which is given back however the request ends.

use std::sync::Arc;

use http::StatusCode;
use kvloom_net::upstream::SendError;
use kvloom_route::{
    Ending, EndpointId, Placement, Prediction, Rejection, RequestId, Role, RoutingRequest, Seconds, Tokens,
};
use tokio::sync::oneshot;

use crate::driver::{Answer, Placed};
use crate::journal::{RequestRecord, tenant_hash};
use crate::stored::IdSearch;
use crate::{Fleet, Member};

/// The workers of one request. Dropping the decode leg ends all the legs.
#[derive(Debug)]
pub struct Route {
    pub decode: Leg,
    pub prefill: Option<Leg>,
    /// The encode workers take the request's media in turn.
    pub encode: Vec<Leg>,
    /// A peer from which the worker that computes the prompt could pull part of it.
    pub source: Option<Arc<Member>>,
    /// The next best decode workers.
    pub fallbacks: Vec<Arc<Member>>,
    /// The score of every candidate for the decode leg, if the config asks for them.
    pub scores: Vec<(Arc<Member>, f64)>,
    /// Headers to add to the reply.
    pub reply_headers: Vec<(String, String)>,
    pub prediction: Option<Prediction>,
    pub eviction: Eviction,
}

/// Tells when flow control has evicted a running request.
#[derive(Debug, Default)]
pub struct Eviction(Option<oneshot::Receiver<Answer>>);

/// One leg of a request. It counts against its worker until it is dropped.
#[derive(Debug)]
#[must_use]
pub struct Leg {
    guard: Guard,
    role: Role,
    pub placement: Placement,
    pub member: Arc<Member>,
    /// Set until the reply has shown the id under which the worker stores it.
    id_search: Option<IdSearch>,
}

/// Finishes a leg, or a request that still waits, when it is dropped.
#[derive(Debug)]
struct Guard {
    fleet: Arc<Fleet>,
    id: RequestId,
    submitted: Seconds,
    ending: Ending,
    /// The line ends in its reply. An event of a stream has two.
    line_ends: u64,
    /// Set if the request goes into the live page's journal.
    record: Option<RequestRecord>,
}

impl Drop for Guard {
    fn drop(&mut self) {
        let (now, miss) = self.fleet.change(|state, now| {
            state.waiters.remove(&self.id);
            state.scheduler.count_events(self.id, self.line_ends / 2);
            (now, state.scheduler.finish(now, self.id, self.ending))
        });
        miss.inspect(|&miss| self.fleet.metrics.missed(miss));
        if let Some(record) = self.record.take() {
            self.fleet.journal.record(now, RequestRecord { miss: miss.unwrap_or(record.miss), ..record }, self.ending);
        }
    }
}

impl Fleet {
    /// Hands a request to the scheduler at once. The future resolves when it should be sent, to workers that are none
    /// of `avoid`, and dropping the future withdraws it.
    pub fn submit(
        self: &Arc<Self>,
        request: Arc<RoutingRequest>,
        avoid: &[EndpointId],
    ) -> impl Future<Output = Result<Route, Rejection>> + use<> {
        let id_search = request.stores_response.then(IdSearch::default);
        let (id, submitted, answer) = self.change(|state, now| {
            let id = state.scheduler.submit(now, request, avoid);
            (id, now, state.wait_for(id))
        });
        let guard = Guard { fleet: self.clone(), id, submitted, ending: Ending::Abandoned, line_ends: 0, record: None };
        async move {
            let Placed { decision, decode, others, eviction } = answer.await.unwrap_or(Err(Rejection::NoEndpoint))?;
            guard.fleet.metrics.queue_time.observe(guard.fleet.now() - submitted);
            let decode = Leg { id_search, ..Leg::new(guard, Role::Decode, decision.decode, decode) };
            let member = |id: &EndpointId| others[id].clone();
            let early = |role, leg: &Placement| decode.sibling(role, *leg, member(&leg.endpoint));
            Ok(Route {
                prefill: decision.prefill.map(|leg| early(Role::Prefill, &leg)),
                encode: decision.encode.iter().map(|leg| early(Role::Encode, leg)).collect(),
                source: decision.source.as_ref().map(member),
                fallbacks: decision.fallbacks.iter().map(member).collect(),
                scores: decision.scores.iter().map(|(id, score)| (member(id), *score)).collect(),
                reply_headers: decision.reply_headers,
                prediction: decision.prediction,
                eviction: Eviction(eviction),
                decode,
            })
        }
    }
}

impl Route {
    /// Replaces the prefill or the encode legs with ones that are not on `failed`, or with none if there are none.
    pub async fn retry(&mut self, role: Role, failed: &[EndpointId]) -> Result<(), Rejection> {
        let Guard { fleet, id, .. } = &self.decode.guard;
        let answer = fleet.change(|state, now| {
            let is_live = state.scheduler.retry(now, *id, role, failed);
            is_live.then(|| state.wait_for(*id)).ok_or(Rejection::Evicted)
        })?;
        let Placed { decision, others, eviction, decode } = answer.await.unwrap_or(Err(Rejection::NoEndpoint))?;
        if decode.id != self.decode.member.id {
            return Err(Rejection::NoEndpoint);
        }
        let early = |leg: &Placement| self.decode.sibling(role, *leg, others[&leg.endpoint].clone());
        match role {
            Role::Encode => self.encode = decision.encode.iter().map(early).collect(),
            Role::Prefill | Role::Decode => self.prefill = decision.prefill.as_ref().map(early),
        }
        self.source = decision.source.map(|id| others[&id].clone());
        self.eviction = Eviction(eviction);
        Ok(())
    }
}

impl Eviction {
    pub fn is_possible(&self) -> bool {
        self.0.is_some()
    }

    /// Resolves if the request is evicted, and otherwise never. Safe to cancel.
    pub async fn happens(&mut self) {
        if let Some(answer) = &mut self.0 {
            let is_evicted = answer.await.is_ok();
            self.0 = None;
            if is_evicted {
                return;
            }
        }
        std::future::pending().await
    }
}

impl Leg {
    fn new(guard: Guard, role: Role, placement: Placement, member: Arc<Member>) -> Self {
        member.counters.placed(placement.prefix);
        Self { guard, role, placement, member, id_search: None }
    }

    /// Another leg of the same request.
    fn sibling(&self, role: Role, placement: Placement, member: Arc<Member>) -> Self {
        let Guard { fleet, submitted, .. } = &self.guard;
        let guard = Guard {
            fleet: fleet.clone(),
            id: placement.leg,
            submitted: *submitted,
            ending: Ending::Abandoned,
            line_ends: 0,
            record: None,
        };
        Self::new(guard, role, placement, member)
    }

    /// The request will be shown on the live page when this, its decode leg, ends.
    pub fn show_on_live_page(&mut self, tenant: &str) {
        let Placement { prefix, miss, .. } = self.placement;
        self.guard.record = Some(RequestRecord {
            tenant: tenant_hash(tenant),
            arrived: self.guard.submitted,
            first_token: None,
            worker: self.member.name().into(),
            prefill_worker: None,
            prompt: prefix.total,
            cached: prefix.matched,
            repaired: 0,
            miss,
            status: None,
            is_complete: false,
            is_estimated: true,
        });
    }

    /// The router refuses the request after all, and the worker sees nothing of it.
    pub fn hide_from_live_page(&mut self) {
        self.guard.record = None;
    }

    /// Notes the worker's reply for the live page. Without a complete one, the request is shown as cancelled.
    pub fn note_reply(&mut self, status: Option<StatusCode>, is_complete: bool) {
        self.guard.record.iter_mut().for_each(|record| (record.status, record.is_complete) = (status, is_complete));
    }

    /// Notes for the live page that `member` has computed the prompt.
    pub fn prefilled_by(&mut self, member: &Member, Placement { prefix, miss, .. }: Placement) {
        if let Some(record) = &mut self.guard.record {
            (record.prefill_worker, record.cached, record.miss) = (Some(member.name().into()), prefix.matched, miss);
        }
    }

    pub(crate) fn repaired(&mut self, tokens: Tokens) {
        self.guard.record.iter_mut().for_each(|record| record.repaired = tokens);
    }

    /// Looks at the next chunk of a good reply, before the client can have it and follow it up.
    pub fn note_chunk(&mut self, chunk: &[u8]) {
        self.guard.line_ends += memchr::memchr_iter(b'\n', chunk).count() as u64;
        if let Some(found) = self.id_search.as_mut().and_then(|search| search.push(chunk)) {
            self.id_search = None;
            found
                .inspect(|&response| self.guard.fleet.update(|scheduler, _| scheduler.stored(self.guard.id, response)));
        }
    }

    pub fn first_token(&mut self) {
        let Guard { fleet, id, submitted, record, .. } = &mut self.guard;
        let now = fleet.update(|scheduler, now| {
            scheduler.first_token(now, *id);
            now
        });
        record.iter_mut().for_each(|record| record.first_token = Some(now));
        if self.role == Role::Decode {
            fleet.metrics.first_token_time.observe(now - *submitted);
        }
    }

    /// The decode worker will compute the prompt itself after all.
    pub fn unsplit(&self) {
        self.guard.fleet.update(|scheduler, now| scheduler.unsplit(now, self.guard.id));
    }

    /// The gateway says that the worker at `address` has answered, which may be a fallback.
    pub fn served_by(&self, address: &str) {
        self.guard.fleet.update(|scheduler, now| scheduler.served_by(now, self.guard.id, address));
    }

    pub(crate) fn not_answered(&mut self, error: &SendError) {
        match error {
            SendError::Exhausted(_) => self.hide_from_live_page(),
            SendError::Unreachable(_) | SendError::Failed(_) => self.set_ending(Ending::Failed),
        }
        if let SendError::Unreachable(cause) = error {
            self.guard.fleet.mark_down(&self.member, cause);
        }
    }

    /// What the scheduler will be told when the leg is dropped. Until this is called, the leg was abandoned.
    pub fn set_ending(&mut self, ending: Ending) {
        if ending == Ending::Failed {
            self.member.counters.failures.inc();
        }
        self.guard.ending = ending;
    }
}
