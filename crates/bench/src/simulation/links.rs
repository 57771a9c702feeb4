//! The links over which modelled workers fetch KV: each has one to its slower tier, and one each way to the network.
//!
//! Transfers share a link equally, and one that needs two links moves at the pace of the busier.

use std::collections::VecDeque;

use hashbrown::HashMap;
use kvloom_route::Seconds;

/// What is left of a transfer when it counts as over, since sums of times are not exact.
const NEGLIGIBLE: Seconds = 1e-9;

/// Each with its worker's number.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Link {
    Tier(usize),
    Out(usize),
    In(usize),
}

/// One movement of KV, with the time that it would take on idle links.
#[derive(Clone, Copy)]
pub(super) enum Hop {
    /// From a worker's slower tier.
    Load {
        worker: usize,
        time: Seconds,
    },
    Send {
        from: usize,
        to: usize,
        time: Seconds,
    },
}

impl Hop {
    fn links(self) -> [Option<Link>; 2] {
        match self {
            Self::Load { worker, .. } => [Some(Link::Tier(worker)), None],
            Self::Send { from, to, .. } => [Some(Link::Out(from)), Some(Link::In(to))],
        }
    }

    fn time(&mut self) -> &mut Seconds {
        let (Self::Load { time, .. } | Self::Send { time, .. }) = self;
        time
    }
}

struct Transfer<T> {
    cargo: T,
    /// The hops that are not over, the current one first. Invariant: not empty.
    hops: VecDeque<Hop>,
    /// The transfers on the current hop's busier link.
    sharers: f64,
}

pub(super) struct Links<T> {
    transfers: Vec<Transfer<T>>,
    /// The moment up to which the transfers' progress has been counted.
    counted: Seconds,
}

impl<T> Default for Links<T> {
    fn default() -> Self {
        Self { transfers: Vec::new(), counted: 0.0 }
    }
}

impl<T> Links<T> {
    /// `hops` run one after another. There is at least one.
    pub(super) fn start(&mut self, now: Seconds, cargo: T, hops: VecDeque<Hop>) {
        self.progress(now);
        self.transfers.push(Transfer { cargo, hops, sharers: 1.0 });
        self.share();
    }

    /// When the next hop ends.
    pub(super) fn due(&self) -> Option<Seconds> {
        let left = |Transfer { hops, sharers, .. }: &Transfer<T>| *{ hops[0] }.time() * sharers;
        self.transfers.iter().map(left).min_by(Seconds::total_cmp).map(|left| self.counted + left.max(0.0))
    }

    /// Ends the hops that are due. Returns the cargo of the transfers that had no further one.
    pub(super) fn advance(&mut self, now: Seconds) -> Vec<T> {
        self.progress(now);
        let slack = NEGLIGIBLE.max(4.0 * (now.next_up() - now));
        let is_over = |transfer: &mut Transfer<T>| {
            transfer.hops.pop_front_if(|hop| *hop.time() <= slack);
            transfer.hops.is_empty()
        };
        let arrived = self.transfers.extract_if(.., is_over).map(|transfer| transfer.cargo).collect();
        self.share();
        arrived
    }

    fn progress(&mut self, now: Seconds) {
        let passed = now - std::mem::replace(&mut self.counted, now);
        self.transfers.iter_mut().for_each(|transfer| *transfer.hops[0].time() -= passed / transfer.sharers);
    }

    fn share(&mut self) {
        let links = |transfer: &Transfer<T>| transfer.hops[0].links().into_iter().flatten();
        let mut users = HashMap::<Link, f64>::new();
        self.transfers.iter().flat_map(links).for_each(|link| *users.entry(link).or_default() += 1.0);
        for transfer in &mut self.transfers {
            transfer.sharers = links(transfer).map(|link| users[&link]).fold(1.0, f64::max);
        }
    }
}
