//! Placement by a config's admitters and profiles.

use std::sync::Arc;

use super::Scheduler;
use crate::profiles::handler::Rankings;
use crate::profiles::round::{Facts, Ranking, Round};
use crate::profiles::scorer::is_cold;
use crate::profiles::{Decision, Filter, Job, JobId, Rejection, Scorer, Session, session};
use crate::{EndpointId, Seconds, Tokens};

/// What is left of a round once it has let go of the pool.
struct Conclusion {
    decision: Decision,
    picks: Vec<EndpointId>,
    primary: Booking,
    prefill: Option<Booking>,
    encode: Vec<EndpointId>,
}

/// What one profile's choice changes.
struct Booking {
    endpoint: EndpointId,
    uncached: Tokens,
    is_cold: bool,
    sessions: Vec<u64>,
}

impl Scheduler {
    /// Only the admitters.
    pub(super) fn screen(&mut self, now: Seconds, id: JobId) -> Result<(), Rejection> {
        if self.plan.admitters.is_empty() { Ok(()) } else { self.in_round(now, id, None, |_| Ok(())) }
    }

    pub(super) fn run_profiles(&mut self, now: Seconds, id: JobId, burst: Option<EndpointId>) {
        match self.in_round(now, id, burst, conclude) {
            Ok(conclusion) => self.book(now, id, conclusion),
            Err(rejection) => self.reject(id, rejection),
        }
    }

    fn in_round<T>(
        &mut self,
        now: Seconds,
        id: JobId,
        burst: Option<EndpointId>,
        act: impl FnOnce(&mut Round) -> Result<T, Rejection>,
    ) -> Result<T, Rejection> {
        let Self { plan, ledger, sessions, .. } = self;
        let job = &self.jobs.get(&id).ok_or(Rejection::NoEndpoints)?.job;
        let pool = &ledger.facts(now, plan, job);
        if pool.is_empty() {
            return Err(Rejection::NoEndpoints);
        }
        let (router, rng) = (&ledger.router, self.rng.fork());
        let mut round = Round { now, plan, job, router, pool, sessions, burst, peer: None, rng };
        if !plan.admitters.iter().all(|admitter| admitter.admits(&mut round)) {
            return Err(Rejection::Denied);
        }
        act(&mut round)
    }

    fn book(&mut self, now: Seconds, id: JobId, Conclusion { decision, picks, primary, prefill, encode }: Conclusion) {
        let Some(entry) = self.jobs.get_mut(&id) else { return };
        let (ledger, demand) = (&mut self.ledger, &entry.job.demand);
        entry.split = prefill.is_some();
        let tokens = primary.uncached + self.plan.in_flight.output(&entry.job).unwrap_or(0);
        entry.primary = ledger.open(now, demand, primary.endpoint, tokens, entry.split);
        entry
            .early
            .extend(prefill.as_ref().and_then(|one| ledger.open(now, demand, one.endpoint, one.uncached, false)));
        // An encoder computes no KV, so it is sent no prompt.
        entry.early.extend(encode.iter().filter_map(|&encoder| ledger.open(now, &Arc::default(), encoder, 0, false)));
        let encoder = encode.first().copied().unwrap_or(prefill.as_ref().unwrap_or(&primary).endpoint);
        for endpoint in [encoder, primary.endpoint] {
            ledger.remember_media(endpoint, demand, self.plan.media_items);
        }
        for (stage, Booking { endpoint, is_cold, sessions, .. }) in (0..).zip([primary].into_iter().chain(prefill)) {
            sessions.into_iter().for_each(|key| session::bind(&mut self.sessions, now, key, endpoint));
            if let Some(pod) = ledger.pod_mut(endpoint).filter(|_| is_cold) {
                pod.last_cold = 2 * id.0 + stage;
            }
        }
        self.decide(id, decision, &picks);
    }
}

fn conclude(round: &mut Round) -> Result<Conclusion, Rejection> {
    let (plan, job) = (round.plan, round.job);
    let Rankings { primary, prefill, encode } = plan.handler.run(round)?;
    if job.only_if_cached && primary.best().matched == 0 {
        return Err(Rejection::NotCached);
    }
    let address = |facts: &Facts| facts.pod.address.clone();
    let computer = prefill.as_ref().unwrap_or(&primary).best();
    let source = plan.peer_source.and_then(|source| {
        let richest = round.pool.iter().max_by_key(|facts| facts.matched)?;
        (richest.matched - computer.matched >= source.min_cached_token_delta.max(1)).then(|| address(richest))
    });
    let encoders = encode.as_ref().map_or(&[][..], Ranking::picks);
    let tokens = |ranking| sessions_of(ranking).filter_map(|session| session.token(ranking.best().pod));
    let scored = primary.candidates.iter().take_while(|_| plan.emit_scores);
    let decision = Decision {
        destinations: primary.picks().iter().map(|pick| address(pick)).collect(),
        rank: None,
        prefill: prefill.as_ref().map(|prefill| address(prefill.best())),
        encode: encoders.iter().map(|pick| address(pick)).collect(),
        source,
        scores: scored.map(|candidate| (address(candidate), candidate.score)).collect(),
        reply_headers: prefill.iter().chain([&primary]).flat_map(tokens).collect(),
        prefix: primary.best().prefix(),
    };
    Ok(Conclusion {
        decision,
        picks: primary.picks().iter().map(|pick| pick.pod.id).collect(),
        primary: booking(job, &primary),
        prefill: prefill.as_ref().map(|prefill| booking(job, prefill)),
        encode: encoders.iter().map(|pick| pick.pod.id).collect(),
    })
}

fn booking(job: &Job, ranking: &Ranking) -> Booking {
    Booking {
        endpoint: ranking.best().pod.id,
        uncached: ranking.best().uncached,
        is_cold: is_cold(&ranking.candidates),
        sessions: sessions_of(ranking).filter_map(|session| session.key(job)).collect(),
    }
}

fn sessions_of<'a>(ranking: &Ranking<'a>) -> impl Iterator<Item = &'a Session> + use<'a> {
    let profile = ranking.profile;
    let filters =
        profile.filters.iter().filter_map(|one| if let Filter::Session(own) = one { Some(own) } else { None });
    filters.chain(
        profile.scorers.iter().filter_map(|one| if let Scorer::Session(own) = &one.0 { Some(own) } else { None }),
    )
}
