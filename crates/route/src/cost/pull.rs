//! For each candidate, the peer from which it would pull the part of a prompt that it lacks.

use std::cmp::Reverse;

use crate::cost::balancer::{Balancer, PendingLeg};
use crate::cost::price::Candidate;
use crate::cost::transfer::FetchSpeed;
use crate::endpoint::Endpoint;
use crate::index::recency::Fork;
use crate::{EndpointId, PrefixMatch, Role, Seconds, Tokens};

/// Fewer tokens are within the index's error, and not worth a connection.
const MIN_PULL: Tokens = 64;
/// The holders of each format among which a source is chosen.
const MAX_OFFERS: usize = 4;
/// An endpoint is new to the fleet while its cache is less than this share as full as the source's.
const NEW_FILL: f64 = 0.75;

/// A pull that one candidate could make.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pull {
    pub source: EndpointId,
    /// The candidate's match once it has pulled.
    pub prefix: PrefixMatch,
    /// The transfer, and the wait for others on the two links.
    pub time: Seconds,
    /// The chance that the tokens arrive.
    pub delivery: f64,
    /// Whether it should take less time than it saves. If not, it is made only as a probe.
    pub pays: bool,
    /// Whether the source could take the leg itself, so that the pull makes a second live copy.
    pub is_copy: bool,
    /// The tokens that the candidate's cache evicts to make room.
    pub displaced: Tokens,
    /// Whether it moves load to an endpoint that is new to the fleet.
    pub fills_newcomer: bool,
}

/// What one endpoint holds of a prompt.
#[derive(Clone, Copy)]
struct Offer<'a> {
    holder: &'a Endpoint,
    prefix: PrefixMatch,
}

impl Balancer {
    /// The best pull for each of `candidates`. The list is empty if none has one. `prefill` is the typical time to
    /// compute a token.
    pub(super) fn pulls(
        &self,
        now: Seconds,
        leg: &PendingLeg,
        prefill: Seconds,
        candidates: &[Candidate],
    ) -> Vec<Option<Pull>> {
        if !self.endpoints.any_pulls() || !leg.may_pull {
            return Vec::new();
        }
        let offers = self.offers(now, leg, candidates);
        if offers.is_empty() {
            return Vec::new();
        }
        let endpoints = candidates.iter().filter_map(|candidate| self.endpoints.find(candidate.id));
        let usual = FetchSpeed::typical(endpoints.map(|endpoint| &endpoint.transfers), prefill);
        let best = |candidate: &Candidate| {
            let puller = self.endpoints.find(candidate.id)?;
            let prefill = candidate.per_token.unwrap_or(prefill);
            let weigh = |&Offer { holder, prefix: held }: &Offer| {
                let prefix = candidate.prefix.pulling(held);
                (prefix.pulled >= MIN_PULL && puller.can_pull_from(holder)).then(|| {
                    let (theirs, ours) = (&holder.transfers, &puller.transfers);
                    let time = (theirs.sending_until.max(ours.receiving_until) - now).max(0.0)
                        + theirs.speed(usual).load * held.offloaded.min(prefix.pulled) as f64
                        + ours.speed(usual).pull * prefix.pulled as f64;
                    let gain = ours.delivery * prefill * (candidate.prefix.work() - prefix.work()) as f64 - time;
                    let pull = Pull {
                        source: holder.id,
                        prefix,
                        time,
                        delivery: ours.delivery,
                        pays: gain > 0.0,
                        is_copy: holder.role == puller.role && holder.takes_requests(),
                        displaced: prefix.pulled.saturating_sub(puller.index.room()),
                        fills_newcomer: puller.index.fill() < NEW_FILL * holder.index.fill()
                            && puller.load().requests < holder.load().requests,
                    };
                    (gain, pull)
                })
            };
            offers.iter().filter_map(weigh).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, pull)| pull)
        };
        candidates.iter().map(best).collect()
    }

    /// The endpoints that hold the most of a prompt, and more than some candidate does. One that is draining, full or
    /// in another role is no candidate, but may be a source.
    fn offers(&self, now: Seconds, leg: &PendingLeg, candidates: &[Candidate]) -> Vec<Offer<'_>> {
        let request = &leg.request;
        let least = candidates.iter().map(|candidate| candidate.prefix.matched).min().unwrap_or(0) + MIN_PULL;
        let can_serve = |holder: &&Endpoint| {
            let has_failed = leg.avoid.binary_search(&holder.id).is_ok() || holder.breaker.is_open(now);
            holder.format.is_some() && holder.up && holder.role != Some(Role::Encode) && !has_failed
        };
        let mut offers =
            Vec::from_iter(candidates.iter().filter(|one| one.prefix.matched >= least).filter_map(|one| {
                self.endpoints.find(one.id).filter(can_serve).map(|holder| Offer { holder, prefix: one.prefix })
            }));
        if candidates.len() < self.endpoints.len() {
            let mut priced = Vec::from_iter(candidates.iter().map(|candidate| candidate.id));
            priced.sort_unstable();
            let (others, mut fork) = (self.possible_holders(request).into_iter(), Fork::default());
            let others = others.filter(|id| priced.binary_search(id).is_err()).filter_map(|id| self.endpoints.find(id));
            let offer = |holder| Offer { holder, prefix: holder.prefix_match(now, request, &mut fork) };
            offers.extend(others.filter(can_serve).map(offer).filter(|offer| offer.prefix.matched >= least));
        }
        let rank = |offer: &Offer| (offer.holder.format, Reverse(offer.prefix.matched), offer.prefix.offloaded);
        let busy = |offer: &Offer| offer.holder.transfers.sending_until;
        offers.sort_by(|a, b| rank(a).cmp(&rank(b)).then(busy(a).total_cmp(&busy(b))));
        let best =
            offers.chunk_by(|a, b| a.holder.format == b.holder.format).flat_map(|all| all.iter().take(MAX_OFFERS));
        best.map(|&Offer { holder, prefix }| Offer { holder, prefix: holder.computed_part(request, prefix) }).collect()
    }

    /// Notes that an endpoint has been told to pull so many tokens, which will keep both links busy.
    pub(crate) fn occupy_links(&mut self, now: Seconds, puller: EndpointId, source: EndpointId, tokens: Tokens) {
        let time = self.endpoints.update(puller, |endpoint| {
            let time = endpoint.fetch_speed().pull * tokens as f64;
            endpoint.transfers.receiving_until = endpoint.transfers.receiving_until.max(now) + time;
            time
        });
        self.endpoints.update(source, |Endpoint { transfers, .. }| {
            transfers.sending_until = transfers.sending_until.max(now) + time.unwrap_or(0.0);
        });
    }
}
