//! Moves the KV that modelled workers load and pull, and tells the routers what the workers' counters would.

use std::collections::VecDeque;

use kvloom_route::{EndpointId, Placement, Seconds};

use super::agenda::Slot;
use super::cache::Block;
use super::links::{Hop, Links};
use super::worker::{Fetch, Offer};
use super::{Event, Simulation};

/// The fetches that are under way.
#[derive(Default)]
pub(super) struct Fetches {
    links: Links<Cargo>,
    alarm: Option<Slot>,
}

/// A worker loads from its own tier first, and then pulls.
struct Cargo {
    endpoint: EndpointId,
    fetch: Fetch,
    since: Seconds,
}

impl Simulation<'_> {
    /// What the source of a leg can give of a prompt.
    pub(super) fn offer(&self, leg: &Placement, blocks: &[Block]) -> Option<Offer> {
        let source = leg.source.filter(|_| self.speeds.transfers.pull_token_s.is_some())?.index();
        Some(self.workers[source].0.offer(source, blocks))
    }

    /// Starts the fetches that a worker has asked for.
    pub(super) fn start_fetches(&mut self, worker: usize) {
        for fetch in std::mem::take(&mut self.workers[worker].0.fetches) {
            let leg = self.flights[fetch.flight].legs.last().expect("it is running");
            self.start_fetch(leg.endpoint, fetch);
        }
    }

    /// Ends the fetches that are due.
    pub(super) fn end_fetches(&mut self) {
        for Cargo { endpoint, mut fetch, since } in self.fetches.links.advance(self.now) {
            let (number, is_measured) = (endpoint.index(), self.is_measured());
            let (worker, alarm) = &mut self.workers[number];
            let (tokens, counter, total) = match fetch.loaded {
                0 => (&mut fetch.pulled, &mut worker.totals.pulled, &mut self.run.pulled_tokens),
                _ => (&mut fetch.loaded, &mut worker.totals.loaded, &mut self.run.loaded_tokens),
            };
            let tokens = std::mem::take(tokens);
            (counter.tokens, counter.seconds) = (counter.tokens + tokens as f64, counter.seconds + self.now - since);
            *total += if is_measured { tokens } else { 0 };
            self.replicas.iter_mut().for_each(|replica| replica.scheduler.report_transfers(endpoint, worker.totals));
            if fetch.pulled > 0 {
                self.start_fetch(endpoint, fetch);
            } else {
                worker.resume(self.now, fetch.flight, &mut self.rng);
                self.agenda.reset(alarm, worker.due(), Event::Step(number));
                self.start_fetches(number);
            }
        }
        self.agenda.reset(&mut self.fetches.alarm, self.fetches.links.due(), Event::Fetched);
    }

    fn start_fetch(&mut self, endpoint: EndpointId, fetch: Fetch) {
        let (transfers, to) = (self.speeds.transfers, endpoint.index());
        let load = |worker, tokens| {
            transfers
                .tier
                .filter(|_| tokens > 0)
                .map(|tier| Hop::Load { worker, time: tier.load_token_s * tokens as f64 })
        };
        let hops = match load(to, fetch.loaded) {
            Some(own) => VecDeque::from([own]),
            None => {
                let time = transfers.pull_token_s.unwrap_or(0.0) * fetch.pulled as f64;
                let send = Hop::Send { from: fetch.source, to, time };
                load(fetch.source, fetch.from_tier).into_iter().chain([send]).collect()
            }
        };
        self.fetches.links.start(self.now, Cargo { endpoint, fetch, since: self.now }, hops);
        self.agenda.reset(&mut self.fetches.alarm, self.fetches.links.due(), Event::Fetched);
    }
}
