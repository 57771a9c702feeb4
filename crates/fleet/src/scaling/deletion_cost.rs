//! Keeps each pod's deletion cost near the worth of its cache, so that a ReplicaSet removes the cheapest first.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Weak};
use std::time::Duration;

use kvloom_route::Tokens;
use tokio::time::{sleep, timeout};

use crate::{Cluster, Fleet};

const ANNOTATION: &str = "controller.kubernetes.io/pod-deletion-cost";
/// The most pods that one round writes to. Every write reaches all that watch the pod.
const MAX_WRITES: usize = 8;
/// A cost stands until it is off by this factor, or for so many rounds, since another replica may have replaced it.
const DRIFT: f64 = 1.25;
const MAX_ROUNDS: u64 = 20;
const PATIENCE: Duration = Duration::from_secs(10);

/// Where the pool's pods are, and how often their costs are brought up to date.
#[derive(Clone)]
pub struct DeletionCosts {
    pub cluster: Cluster,
    pub namespace: String,
    pub interval: Duration,
}

impl fmt::Debug for DeletionCosts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DeletionCosts in {} every {:?}", self.namespace, self.interval)
    }
}

/// The cost that each pod was last given, and in which round.
type Written = BTreeMap<String, (Tokens, u64)>;

impl Fleet {
    /// Starts the task, if the config asks for it. It ends with the fleet.
    pub(crate) fn keep_deletion_costs(self: &Arc<Self>) {
        if let Some(costs) = self.config.deletion_costs.clone() {
            tokio::spawn(costs.keep(Arc::downgrade(self)));
        }
    }
}

impl DeletionCosts {
    async fn keep(self, fleet: Weak<Fleet>) {
        let (mut written, mut placed) = (Written::new(), 0);
        for round in 0.. {
            sleep(self.interval).await;
            let Some(fleet) = fleet.upgrade() else { return };
            // A replica that gets no requests may be a standby, which knows nothing of the caches.
            let placed_now: u64 = fleet.members().iter().map(|(member, _)| member.counters.requests.get()).sum();
            if std::mem::replace(&mut placed, placed_now) == placed_now {
                continue;
            }
            let worths = fleet.worth_by_pod();
            drop(fleet);
            written.retain(|pod, _| worths.contains_key(pod));
            for (pod, worth) in outdated(&worths, &written, round) {
                let cost = worth.min(i32::MAX as Tokens).to_string();
                match timeout(PATIENCE, self.cluster.annotate_pod(&self.namespace, pod, ANNOTATION, &cost)).await {
                    Ok(Ok(())) => _ = written.insert(pod.clone(), (worth, round)),
                    Ok(Err(error)) => tracing::warn!("cannot set the deletion cost of {pod}: {error}"),
                    Err(_) => {
                        tracing::warn!("cannot set the deletion cost of {pod} in time");
                        break;
                    }
                }
            }
        }
    }
}

/// The pods to write to in this round, those whose costs are furthest off first.
fn outdated<'a>(worths: &'a BTreeMap<String, Tokens>, written: &Written, round: u64) -> Vec<(&'a String, Tokens)> {
    let drift = |(pod, &worth): (&'a String, &Tokens)| {
        let Some(&(cost, since)) = written.get(pod) else { return Some((f64::INFINITY, pod, worth)) };
        let factor = (worth.max(cost) as f64 + 1.0) / (worth.min(cost) as f64 + 1.0);
        (factor > DRIFT || round - since >= MAX_ROUNDS).then_some((factor, pod, worth))
    };
    let mut pods = Vec::from_iter(worths.iter().filter_map(drift));
    pods.sort_by(|a, b| b.0.total_cmp(&a.0));
    pods.into_iter().take(MAX_WRITES).map(|(_, pod, worth)| (pod, worth)).collect()
}
