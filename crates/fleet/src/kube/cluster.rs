//! Where the API server is, and who we are to it.

use std::env;
use std::error::Error;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use http::StatusCode;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{Patch, PatchParams};
use kube::config::{Kubeconfig, KubeconfigError};
use kube::{Api, Client, Config};
use serde_json::json;

use super::review::Reviewer;

#[derive(Debug, thiserror::Error)]
#[error("cannot reach Kubernetes: {0}")]
pub struct KubeError(String);

/// A client of one API server. Clones share its connections and its cache of reviews.
#[derive(Clone)]
pub struct Cluster {
    pub(super) client: Client,
    reviewer: Arc<Reviewer>,
}

impl Cluster {
    /// By `kubeconfig`, else `$KUBECONFIG`, else the pod's service account, else `~/.kube/config`.
    pub fn find(kubeconfig: Option<&Path>) -> Result<Self, KubeError> {
        let client = connect(kubeconfig).map_err(|error| KubeError(error.to_string()))?;
        Ok(Self { reviewer: Arc::new(Reviewer::new(client.clone())), client })
    }

    /// Whether the holder of a bearer token may get `path`: 200, 401 or 403.
    pub async fn review(&self, token: &str, path: &str) -> Result<StatusCode, KubeError> {
        self.reviewer.review(token, path).await.map_err(|error| KubeError(error.to_string()))
    }

    /// A pod that is gone is no error.
    pub(crate) async fn annotate_pod(&self, namespace: &str, pod: &str, key: &str, value: &str) -> kube::Result<()> {
        let pods = Api::<Pod>::namespaced(self.client.clone(), namespace);
        let patch = Patch::Merge(json!({"metadata": {"annotations": {key: value}}}));
        match pods.patch_metadata(pod, &PatchParams::default(), &patch).await {
            Err(kube::Error::Api(status)) if status.code == 404 => Ok(()),
            outcome => outcome.map(drop),
        }
    }
}

fn connect(kubeconfig: Option<&Path>) -> Result<Client, Box<dyn Error>> {
    let mut files: Vec<PathBuf> = match kubeconfig {
        Some(file) => vec![file.to_owned()],
        None => env::split_paths(&env::var_os("KUBECONFIG").unwrap_or_default()).collect(),
    };
    files.retain(|file| !file.as_os_str().is_empty());
    if files.is_empty() && env::var_os("KUBERNETES_SERVICE_HOST").is_none() {
        let at_home = env::home_dir().map(|home| home.join(".kube/config")).filter(|file| file.exists());
        files.push(at_home.ok_or("this is no pod, and there is no kubeconfig")?);
    }
    let mut config = match files.first() {
        None => Config::incluster()?,
        Some(first) => from_files(&files).map_err(|error| match error {
            KubeconfigError::CurrentContextNotSet => format!("{}: it has no current context", first.display()),
            error => format!("{}: {error}", first.display()),
        })?,
    };
    // The API server is dialled directly, as workers are, whatever `HTTPS_PROXY` says.
    config.proxy_url = None;
    // Each caller has its own pause between tries.
    config.default_retry = false;
    Ok(Client::try_from(config)?)
}

/// Merges the files as kubectl does, which passes over those of a list that do not exist.
fn from_files(files: &[PathBuf]) -> Result<Config, KubeconfigError> {
    let none_exists = !files.iter().any(|file| file.exists());
    let mut files = files.iter().filter(|file| none_exists || file.exists());
    files.try_fold(Kubeconfig::default(), |merged, file| merged.merge(Kubeconfig::read_from(file)?))?.try_into()
}
