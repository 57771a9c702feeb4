//! The flags that say where a pool of workers is described. `route` and `epp` share them.

use std::num::NonZeroU16;
use std::path::PathBuf;

use anyhow::{bail, ensure};
use kvloom_config::EndpointsFile;
use kvloom_fleet::Cluster;
use kvloom_fleet::discovery::{PoolQuery, PoolWatch, Selection, watch_cluster, watch_file};
use kvloom_route::SchedulerConfig;

const GROUPS: [&str; 2] = ["inference.networking.k8s.io", "inference.networking.x-k8s.io"];
const MAX_PORTS: usize = 8;

#[derive(clap::Args)]
#[command(next_help_heading = "Discovery")]
pub(crate) struct PoolFlags {
    /// Follow the pods, objectives and model rewrites of this InferencePool
    #[arg(long, value_name = "NAME", conflicts_with_all = ["endpoint_selector", "endpoints_file"])]
    pool_name: Option<String>,
    /// The namespace of the pool or the pods
    #[arg(long, value_name = "NAME", env = "NAMESPACE", default_value = "default")]
    pool_namespace: String,
    /// The pool's API group
    #[arg(long, value_name = "GROUP", default_value = GROUPS[0])]
    pool_group: String,
    /// Follow the pods that match this label selector, such as app=vllm
    #[arg(long, value_name = "SELECTOR", requires = "endpoint_target_ports", conflicts_with = "endpoints_file")]
    endpoint_selector: Option<String>,
    /// The ports of the pods that --endpoint-selector matches. Each is an endpoint
    #[arg(long, value_name = "PORTS", value_delimiter = ',')]
    endpoint_target_ports: Vec<NonZeroU16>,
    /// Follow the endpoints that this YAML file lists, with no Kubernetes
    #[arg(long, value_name = "FILE")]
    endpoints_file: Option<PathBuf>,
    /// The kubeconfig file [default: $KUBECONFIG, the pod's service account, or ~/.kube/config]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
}

pub(crate) struct Found {
    pub pool: PoolWatch,
    pub name: String,
    /// Tells it from other pools, and is the same in every replica.
    pub identity: String,
    /// With the pool's namespace.
    pub cluster: Option<(Cluster, String)>,
}

impl PoolFlags {
    /// `None` if no pool is named. A config's `file` stands over the flags for Kubernetes, which charts always pass.
    pub(crate) fn open(
        &self,
        file: Option<EndpointsFile>,
        scheduler: &SchedulerConfig,
    ) -> anyhow::Result<Option<Found>> {
        let flagged = self.endpoints_file.clone().map(|path| EndpointsFile { path, watch_file: true });
        if let Some(file) = flagged.or(file) {
            let name = self.pool_name.clone().unwrap_or_else(|| "file".to_owned());
            return Ok(Some(Found {
                pool: watch_file(&file.path, file.watch_file)?,
                identity: name.clone(),
                name,
                cluster: None,
            }));
        }
        let namespace = Some(self.pool_namespace.as_str()).filter(|name| !name.is_empty()).unwrap_or("default");
        let query = match (&self.pool_name, &self.endpoint_selector) {
            (Some(name), _) => named_pool("--pool-name", name, namespace, Some(self.pool_group.clone()))?,
            (None, Some(selector)) => self.selected_pods(selector, namespace)?,
            (None, None) if scheduler.rollout.is_some() => {
                bail!("the rollout screener needs a pool or a file of endpoints")
            }
            (None, None) => return Ok(None),
        };
        let query =
            PoolQuery { rollout_scope: scheduler.rollout.as_ref().map(|rollout| rollout.scope.clone()), ..query };
        let (name, selected) = match &query.selection {
            Selection::Pool { name, .. } => (name.clone(), name),
            // A Deployment's pod is called after it, with two hashes.
            Selection::Pods { selector, .. } => {
                (pod_name().rsplitn(3, '-').last().unwrap_or_default().to_owned(), selector)
            }
        };
        let cluster = Cluster::find(self.kubeconfig.as_deref())?;
        let (namespace, identity) = (query.namespace.clone(), format!("{}/{selected}", query.namespace));
        Ok(Some(Found { pool: watch_cluster(&cluster, query), name, identity, cluster: Some((cluster, namespace)) }))
    }

    fn selected_pods(&self, selector: &str, namespace: &str) -> anyhow::Result<PoolQuery> {
        let mut ports: Vec<u16> = Vec::new();
        for port in self.endpoint_target_ports.iter().map(|port| port.get()) {
            ports.extend(Some(port).filter(|port| !ports.contains(port)));
        }
        ensure!(ports.len() <= MAX_PORTS, "--endpoint-target-ports takes at most {MAX_PORTS} ports");
        ensure!(!selector.trim().is_empty(), "--endpoint-selector is empty");
        ensure!(is_name(namespace), "--pool-namespace is not a name: {namespace:?}");
        let selection = Selection::Pods { selector: selector.to_owned(), ports };
        Ok(PoolQuery { namespace: namespace.to_owned(), selection, with_policies: false, rollout_scope: None })
    }
}

pub(crate) fn pod_name() -> String {
    std::env::var("POD_NAME").or_else(|_| std::env::var("HOSTNAME")).unwrap_or_else(|_| "kvloom".to_owned())
}

/// `pool` is the value of `flag`: `NAMESPACE/NAME`, or a name in `namespace`.
pub(crate) fn named_pool(flag: &str, pool: &str, namespace: &str, group: Option<String>) -> anyhow::Result<PoolQuery> {
    let (namespace, name) = pool.split_once('/').unwrap_or((namespace, pool));
    ensure!(
        is_name(namespace) && is_name(name),
        "{flag} must be NAME or NAMESPACE/NAME, not {pool:?} in {namespace:?}"
    );
    if let Some(group) = group.as_deref().filter(|group| !GROUPS.contains(group)) {
        bail!("--pool-group must be {}, not {group:?}", GROUPS.join(" or "));
    }
    let selection = Selection::Pool { name: name.to_owned(), group };
    Ok(PoolQuery { namespace: namespace.to_owned(), selection, with_policies: true, rollout_scope: None })
}

/// It goes into URLs as it is.
fn is_name(name: &str) -> bool {
    name.starts_with(char::is_alphanumeric) && name.chars().all(|one| one.is_ascii_alphanumeric() || "-.".contains(one))
}
