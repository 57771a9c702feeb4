//! Leader election on a Lease, kept as client-go keeps it, so that llm-d's replicas and kvloom's can share one.

use std::pin::pin;
use std::time::{Duration, SystemTime};

use http::{Method, StatusCode};
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use super::{Cluster, KubeError};

const LEASE_SECONDS: u64 = 15;
const PATIENCE: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(2);

pub struct Election {
    cluster: Cluster,
    collection: String,
    name: String,
    identity: String,
    /// The lease's last version, and when it was first seen. Others' clocks are never believed.
    seen: (Value, Instant),
}

impl Election {
    pub fn new(cluster: Cluster, namespace: &str, name: String, candidate: &str) -> Self {
        let collection = format!("/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases");
        let identity = format!("{candidate}_{:016x}", fastrand::u64(..));
        Self { cluster, collection, name, identity, seen: (Value::Null, Instant::now()) }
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
                Ok(Err(error)) if error.is(StatusCode::CONFLICT) => {}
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

    /// Returns whether it is ours. A write names the version that was read, so of two rivals one fails.
    async fn claim(&mut self) -> Result<bool, KubeError> {
        let now = humantime::format_rfc3339_micros(SystemTime::now()).to_string();
        let (mut lease, method, path) = match self.read().await {
            Err(error) if error.is(StatusCode::NOT_FOUND) => {
                (json!({"metadata": {"name": self.name}}), Method::POST, self.collection.clone())
            }
            lease => (lease?, Method::PUT, self.path()),
        };
        if self.seen.0 != lease["metadata"]["resourceVersion"] {
            self.seen = (lease["metadata"]["resourceVersion"].clone(), Instant::now());
        }
        let spec = &mut lease["spec"];
        if spec["holderIdentity"] != self.identity {
            let lasts = Duration::from_secs(spec["leaseDurationSeconds"].as_u64().unwrap_or(LEASE_SECONDS));
            if spec["holderIdentity"].as_str().is_some_and(|holder| !holder.is_empty()) && self.seen.1.elapsed() < lasts
            {
                return Ok(false);
            }
            spec["leaseTransitions"] = spec["leaseTransitions"].as_u64().map_or(0, |count| count + 1).into();
            spec["holderIdentity"] = self.identity.as_str().into();
            spec["acquireTime"] = now.as_str().into();
        }
        spec["leaseDurationSeconds"] = LEASE_SECONDS.into();
        spec["renewTime"] = now.into();
        self.cluster.call::<Value>(method, &path, Some(&lease)).await.map(|_| true)
    }

    async fn release(&self) -> Result<(), KubeError> {
        let mut lease = self.read().await?;
        if lease["spec"]["holderIdentity"] == self.identity {
            lease["spec"]["holderIdentity"] = "".into();
            self.cluster.call::<Value>(Method::PUT, &self.path(), Some(&lease)).await?;
        }
        Ok(())
    }

    async fn read(&self) -> Result<Value, KubeError> {
        self.cluster.call(Method::GET, &self.path(), None).await
    }

    fn path(&self) -> String {
        format!("{}/{}", self.collection, self.name)
    }
}
