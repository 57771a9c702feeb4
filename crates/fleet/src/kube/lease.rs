//! Leader election on a Lease, kept as client-go keeps it, so that llm-d's replicas and kvloom's can share one.

use std::pin::pin;
use std::time::Duration;

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::Api;
use kube::api::PostParams;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use super::cluster::Cluster;

const LEASE_SECONDS: i32 = 15;
const PATIENCE: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(2);

pub struct Election {
    leases: Api<Lease>,
    name: String,
    identity: String,
    /// The lease's last version, and when it was first seen. Others' clocks are never believed.
    seen: (Option<String>, Instant),
}

impl Election {
    pub fn new(cluster: Cluster, namespace: &str, name: String, candidate: &str) -> Self {
        let leases = Api::namespaced(cluster.client, namespace);
        let identity = format!("{candidate}_{:016x}", fastrand::u64(..));
        Self { leases, name, identity, seen: (None, Instant::now()) }
    }

    /// Keeps `leads` true while this candidate leads. At `stop`, it frees the lease.
    ///
    /// A leader stands down only when it sees a successor. Two pickers for a moment do little harm, and none at all
    /// whenever the API server is away would do much.
    pub async fn run(mut self, leads: watch::Sender<bool>, stop: impl Future<Output = ()>) {
        let mut stop = pin!(stop);
        loop {
            match timeout(PATIENCE, self.claim()).await {
                Ok(Ok(is_held)) if leads.send_replace(is_held) == is_held => {}
                Ok(Ok(is_held)) => tracing::info!("{} the leader", if is_held { "became" } else { "no longer" }),
                Ok(Err(kube::Error::Api(status))) if status.code == 409 => {}
                Ok(Err(error)) => tracing::warn!("cannot claim the lease {}: {error}", self.name),
                Err(_) => tracing::warn!("cannot claim the lease {} in time", self.name),
            }
            tokio::select! {
                () = sleep(RETRY) => {}
                () = &mut stop => break,
            }
        }
        leads.send_replace(false);
        if !matches!(timeout(PATIENCE, self.release()).await, Ok(Ok(()))) {
            tracing::warn!("cannot free the lease {}; it will run out", self.name);
        }
    }

    /// Returns whether the lease is ours. A write names the version that was read, so of two candidates one fails.
    async fn claim(&mut self) -> kube::Result<bool> {
        let now = MicroTime(Timestamp::now());
        let mut lease = self.leases.get_opt(&self.name).await?.unwrap_or_default();
        if self.seen.0 != lease.metadata.resource_version {
            self.seen = (lease.metadata.resource_version.clone(), Instant::now());
        }
        let spec = lease.spec.get_or_insert_default();
        if spec.holder_identity.as_ref() != Some(&self.identity) {
            let lasts = Duration::from_secs(spec.lease_duration_seconds.unwrap_or(LEASE_SECONDS).unsigned_abs().into());
            if spec.holder_identity.as_ref().is_some_and(|holder| !holder.is_empty()) && self.seen.1.elapsed() < lasts {
                return Ok(false);
            }
            spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
            (spec.holder_identity, spec.acquire_time) = (Some(self.identity.clone()), Some(now.clone()));
        }
        (spec.lease_duration_seconds, spec.renew_time) = (Some(LEASE_SECONDS), Some(now));
        let is_new = lease.metadata.name.replace(self.name.clone()).is_none();
        if is_new {
            self.leases.create(&PostParams::default(), &lease).await?;
        } else {
            self.leases.replace(&self.name, &PostParams::default(), &lease).await?;
        }
        Ok(true)
    }

    async fn release(&self) -> kube::Result<()> {
        let mut lease = self.leases.get(&self.name).await?;
        let holder = &mut lease.spec.get_or_insert_default().holder_identity;
        if holder.as_ref() == Some(&self.identity) {
            *holder = Some(String::new());
            self.leases.replace(&self.name, &PostParams::default(), &lease).await?;
        }
        Ok(())
    }
}
