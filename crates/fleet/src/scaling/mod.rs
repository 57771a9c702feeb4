//! What a fleet tells an autoscaler: how many workers each role needs, and which pods to remove first.

mod deletion_cost;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use kvloom_route::{Need, Role, Sizer, Tokens};

pub use self::deletion_cost::DeletionCosts;
use crate::{Fleet, Member};

impl Fleet {
    /// Each role's need, and that as a number of workers. The scheduler is locked only while its notes are copied.
    pub(crate) fn needs(&self, sizer: &mut Sizer) -> Vec<(Need, usize)> {
        let needs = sizer.review(&self.peek(|scheduler, now| scheduler.demand(now)));
        let members = self.members_by_worker();
        let ranks_per_worker = |role: Role| {
            let of_role = members.iter().filter(|(member, _)| member.role == Some(role));
            let workers: HashSet<_> = of_role.clone().map(|(_, worker)| worker).collect();
            of_role.count().max(1) as f64 / workers.len().max(1) as f64
        };
        needs.into_iter().map(|need| (need, need.workers(ranks_per_worker(need.role)))).collect()
    }

    pub(crate) fn cache_worth(&self, member: &Member) -> Tokens {
        self.peek(|scheduler, now| scheduler.cache_worth(now, member.id))
    }

    /// The worth of the caches of each of the pool's pods, by its name.
    fn worth_by_pod(&self) -> BTreeMap<String, Tokens> {
        let mut worths = BTreeMap::new();
        for (member, worker) in self.members_by_worker() {
            if let Worker::Pod(pod) = worker {
                *worths.entry(pod).or_default() += self.cache_worth(&member);
            }
        }
        worths
    }

    fn members_by_worker(&self) -> Vec<(Arc<Member>, Worker)> {
        let pool = self.pool().unwrap_or_default();
        let pods: HashMap<_, _> = pool.endpoints.iter().map(|found| (found.address.to_string(), &found.pod)).collect();
        let staying = self.members().into_iter().filter(|(_, status)| !status.draining);
        let with_worker = |(member, _): (Arc<Member>, _)| {
            let by_hand = || Worker::ByHand(member.upstream.worker().to_owned());
            let worker = pods.get(&member.address).map_or_else(by_hand, |&pod| Worker::Pod(pod.clone()));
            (member, worker)
        };
        staying.map(with_worker).collect()
    }
}

/// What an autoscaler adds or removes. It has a member for each of its ranks.
#[derive(PartialEq, Eq, Hash)]
enum Worker {
    Pod(String),
    ByHand(String),
}
