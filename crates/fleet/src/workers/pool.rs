//! Keeps the members in step with a pool.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;

use kvloom_net::{Dialer, Trust};
use kvloom_route::Role;
use tokio::task::JoinHandle;

use crate::discovery::{Endpoint, Pool};
use crate::{Fleet, Member};

/// The members that the pool has brought, by their addresses.
#[derive(Default)]
struct Enlisted {
    /// Each one's name, and its ranks.
    present: HashMap<SocketAddr, (String, Vec<Arc<Member>>)>,
    /// The ranks of each that has left the pool, and the task that hands its cache over and then removes it.
    leaving: HashMap<SocketAddr, (Vec<Arc<Member>>, JoinHandle<()>)>,
}

impl Fleet {
    /// Applies the pool as it is now, and then each change of it.
    pub(super) fn follow_pool(self: &Arc<Self>) {
        let Some(mut pool) = self.config.pool.clone() else { return };
        let (dialer, mut enlisted) =
            (Dialer::new(Trust::Nobody, usize::MAX).expect("it loads no certificates"), Enlisted::default());
        let mut is_settled = self.apply(pool.borrow_and_update().clone(), &dialer, &mut enlisted);
        let (fleet, interval) = (Arc::downgrade(self), self.config.health_interval);
        tokio::spawn(async move {
            loop {
                tokio::select! {
                    Ok(()) = pool.changed() => {}
                    () = tokio::time::sleep(interval), if !is_settled => {}
                    else => return,
                }
                let (Some(fleet), current) = (fleet.upgrade(), pool.borrow_and_update().clone()) else { return };
                is_settled = fleet.apply(current, &dialer, &mut enlisted);
            }
        });
    }

    /// Returns whether every endpoint has its members. One whose role has changed must first finish draining.
    fn apply(self: &Arc<Self>, pool: Option<Arc<Pool>>, dialer: &Dialer, enlisted: &mut Enlisted) -> bool {
        let endpoints = pool.as_ref().map_or(&[][..], |pool| &pool.endpoints);
        let wanted: HashMap<_, _> = endpoints.iter().rev().map(|endpoint| (endpoint.address, endpoint)).collect();
        let leaving: Vec<_> = self.peek(|scheduler, _| {
            scheduler.count_revisions(pool.as_ref().map_or(&[], |pool| &pool.rollout));
            let mut stays = |address: &SocketAddr, (name, ranks): &(String, Vec<Arc<Member>>)| {
                let same = wanted.get(address).filter(|endpoint| endpoint.name == *name);
                same.is_some_and(|endpoint| ranks.iter().all(|rank| scheduler.relabel(rank.id, &endpoint.labels)))
            };
            enlisted.present.extract_if(|address, known| !stays(address, known)).collect()
        });
        if self.config.checks_health {
            leaving.iter().for_each(|(_, (_, ranks))| _ = self.set_draining(ranks[0].upstream.worker(), true));
        }
        let mut is_settled = true;
        for endpoint in endpoints {
            if !enlisted.present.contains_key(&endpoint.address) {
                let ranks = self.enlist_found(dialer, endpoint);
                is_settled &= ranks.is_some();
                enlisted.present.extend(ranks.map(|ranks| (endpoint.address, (endpoint.name.clone(), ranks))));
            }
        }
        // The old leave after the new have come, so that no waiting request is refused in between.
        if !self.config.checks_health {
            let mut gone = Vec::new();
            for (address, (_, ranks)) in leaving {
                if ranks[0].hands_over() && !wanted.contains_key(&address) {
                    enlisted.leaving.insert(address, (ranks.clone(), self.leave_after_handover(ranks)));
                } else {
                    gone.extend(ranks);
                }
            }
            let has_ended = |address: &SocketAddr, (_, task): &mut (_, JoinHandle<()>)| {
                task.is_finished() || wanted.contains_key(address)
            };
            for (_, (ranks, task)) in enlisted.leaving.extract_if(has_ended) {
                task.abort();
                gone.extend(ranks);
            }
            self.change(|state, now| self.remove(state, now, &gone));
        }
        self.pool.send_replace(pool);
        is_settled
    }

    /// Until it is removed, the worker gets no requests, but those that are placed elsewhere can pull from it.
    fn leave_after_handover(self: &Arc<Self>, ranks: Vec<Arc<Member>>) -> JoinHandle<()> {
        self.set_draining(ranks[0].upstream.worker(), true);
        let (fleet, handover) = (self.clone(), self.hand_over(&ranks, true));
        tokio::spawn(async move {
            handover.await;
            fleet.change(|state, now| fleet.remove(state, now, &ranks));
        })
    }

    /// A worker that is known at that address, and has the same roles, stops draining and is kept.
    fn enlist_found(self: &Arc<Self>, dialer: &Dialer, endpoint: &Endpoint) -> Option<Vec<Arc<Member>>> {
        let upstream = dialer.upstream(format!("http://{}", endpoint.address).parse().ok()?);
        match self.enlist(upstream, &endpoint.labels, None, Some(endpoint)) {
            Ok(ranks) => {
                if self.config.checks_health {
                    tokio::spawn(self.watch(ranks.clone()));
                }
                Some(ranks)
            }
            Err(known) => {
                let has_same_roles = known.stages == Role::ALL.map(|role| role.is_taken_by(&endpoint.labels));
                (has_same_roles && self.set_draining(known.upstream.worker(), false)).then(|| vec![known])
            }
        }
    }
}
