//! A pool that Kubernetes describes: an InferencePool or a selector, its pods, its objectives and its rewrites.

use std::future::pending;

use kube::ResourceExt;
use kube::api::ListParams;
use tokio::sync::watch;

use super::objects::{self, Custom, POOL_GROUP, Pod, PolicySpec, PoolSpec};
use super::rewrite::Rewrites;
use super::{Pool, PoolWatch, publish};
use crate::kube::{Cluster, Query, Reflection};

/// The API groups to try, in order of preference.
const POLICY_GROUPS: [&str; 2] = ["llm-d.ai", "inference.networking.x-k8s.io"];

#[derive(Clone, Debug)]
pub struct PoolQuery {
    pub namespace: String,
    pub selection: Selection,
    /// Whether objectives and rewrites are wanted, and not only pods.
    pub with_policies: bool,
    /// The label selector of the pods that a rollout screener counts.
    pub rollout_scope: Option<String>,
}

#[derive(Clone, Debug)]
pub enum Selection {
    /// An InferencePool. `None` is the current group.
    Pool { name: String, group: Option<String> },
    /// A label selector, and the ports of its pods.
    Pods { selector: String, ports: Vec<u16> },
}

type Policies = Reflection<Custom<PolicySpec>>;
/// The pods' selector, if it selects any, and their ports.
type Wanted = (Option<String>, Vec<u16>);

struct Follower {
    cluster: Cluster,
    query: PoolQuery,
    pool: Option<Reflection<Custom<PoolSpec>>>,
    /// The pods, with the selector that they were asked for by.
    pods: Option<(String, Reflection<Pod>)>,
    rollout: Option<Reflection<Pod>>,
    objectives: Option<Policies>,
    rewrites: Option<Policies>,
}

/// Some of the objects have not been listed yet.
struct NotSynced;

pub fn watch_cluster(cluster: &Cluster, query: PoolQuery) -> PoolWatch {
    let (mut pool, mut objectives, mut rewrites) = (None, None, None);
    if let Selection::Pool { name, group } = &query.selection {
        let query_of = |groups: &[&str], plural, selectors, optional| {
            let version = |group| if group == POOL_GROUP { "v1" } else { "v1alpha2" };
            let kinds = groups.iter().map(|&group| (format!("{group}/{}", version(group)), plural)).collect();
            Query { namespace: query.namespace.clone(), kinds, selectors, optional }
        };
        let by_name = ListParams::default().fields(&format!("metadata.name={name}"));
        let group = group.as_deref().unwrap_or(POOL_GROUP);
        pool = Some(Reflection::start(cluster, query_of(&[group], "inferencepools", by_name, false)));
        let policies = |plural| {
            let policies = query_of(&POLICY_GROUPS, plural, ListParams::default(), true);
            query.with_policies.then(|| Reflection::start(cluster, policies))
        };
        (objectives, rewrites) = (policies("inferenceobjectives"), policies("inferencemodelrewrites"));
    }
    let rollout = query.rollout_scope.as_ref().map(|scope| follow_pods(cluster, &query.namespace, scope));
    let mut follower = Follower { cluster: cluster.clone(), query, pool, pods: None, rollout, objectives, rewrites };
    let (sender, receiver) = watch::channel(None);
    tokio::spawn(async move {
        loop {
            if let Ok(pool) = follower.read() {
                publish(&sender, pool);
            }
            tokio::select! {
                () = sender.closed() => return,
                () = changed(follower.pool.as_mut()) => {}
                () = changed(follower.pods.as_mut().map(|(_, pods)| pods)) => {}
                () = changed(follower.rollout.as_mut()) => {}
                () = changed(follower.objectives.as_mut()) => {}
                () = changed(follower.rewrites.as_mut()) => {}
            }
        }
    });
    receiver
}

fn follow_pods(cluster: &Cluster, namespace: &str, selector: &str) -> Reflection<Pod> {
    let (namespace, kinds) = (namespace.to_owned(), vec![("v1".to_owned(), "pods")]);
    let selectors = ListParams::default().labels(selector);
    Reflection::start(cluster, Query { namespace, kinds, selectors, optional: false })
}

async fn changed<T>(reflection: Option<&mut Reflection<T>>) {
    match reflection {
        Some(reflection) => reflection.objects.changed().await.expect("its task runs until it is dropped"),
        None => pending().await,
    }
}

impl Follower {
    fn read(&mut self) -> Result<Option<Pool>, NotSynced> {
        let Some((selector, ports)) = self.selection()? else {
            self.pods = None;
            return Ok(None);
        };
        if self.pods.as_ref().map(|(asked, _)| asked) != selector.as_ref() {
            self.pods = selector.map(|selector| {
                let pods = follow_pods(&self.cluster, &self.query.namespace, &selector);
                (selector, pods)
            });
        }
        let mut pool = Pool::default();
        if let Some((_, pods)) = &self.pods {
            for pod in pods.objects.borrow().as_ref().ok_or(NotSynced)?.values() {
                pool.endpoints.extend(objects::endpoints(pod, &self.query.namespace, &ports));
                pool.hosts.extend(objects::hosts(pod));
            }
        }
        if let Some(pods) = &self.rollout {
            let pods = pods.objects.borrow();
            let ready = pods.as_ref().ok_or(NotSynced)?.values().filter(|pod| objects::is_ready(pod));
            pool.rollout.extend(ready.map(|pod| pod.labels().clone()));
        }
        let priority = |name, spec: &PolicySpec| (name, spec.priority.unwrap_or(0));
        pool.objectives = self.policies(self.objectives.as_ref(), priority)?.into_iter().collect();
        let rules = self.policies(self.rewrites.as_ref(), |_, spec| spec.rules.clone())?;
        pool.rewrites = Rewrites::new(rules.into_iter().flatten());
        Ok(Some(pool))
    }

    /// `None` if there is no such pool.
    fn selection(&self) -> Result<Option<Wanted>, NotSynced> {
        match (&self.query.selection, &self.pool) {
            (Selection::Pods { selector, ports }, _) => Ok(Some((Some(selector.clone()), ports.clone()))),
            (Selection::Pool { name, .. }, pools) => {
                let pools = pools.as_ref().ok_or(NotSynced)?.objects.borrow();
                let pool = pools.as_ref().ok_or(NotSynced)?.get(name);
                let pool = pool
                    .filter(|pool| pool.metadata.deletion_timestamp.is_none())
                    .map(|pool| pool.spec.clone().unwrap_or_default());
                if pool.is_none() {
                    tracing::warn!("there is no InferencePool {}/{name}", self.query.namespace);
                }
                Ok(pool.map(|spec| (spec.selector(), spec.ports())))
            }
        }
    }

    /// The objects that are about this pool, oldest first.
    fn policies<T>(
        &self,
        all: Option<&Policies>,
        read: impl Fn(String, &PolicySpec) -> T,
    ) -> Result<Vec<T>, NotSynced> {
        let (Some(all), Selection::Pool { name, group }) = (all, &self.query.selection) else { return Ok(Vec::new()) };
        let (all, group) = (all.objects.borrow(), group.as_deref().unwrap_or(POOL_GROUP));
        let mut own: Vec<_> = all.as_ref().ok_or(NotSynced)?.values().collect();
        own.retain(|one| one.metadata.deletion_timestamp.is_none());
        own.sort_by_key(|one| one.creation_timestamp());
        let specs = own.into_iter().filter_map(|one| Some((one.name_any(), one.spec.as_ref()?)));
        Ok(specs.filter(|(_, spec)| spec.is_for(group, name)).map(|(name, spec)| read(name, spec)).collect())
    }
}
