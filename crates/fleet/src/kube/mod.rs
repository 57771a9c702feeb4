//! As much of a Kubernetes client as kvloom needs: list and watch, a lease, and access reviews.

mod credentials;
mod lease;
mod reflection;
mod review;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use http::{Method, StatusCode};
use kvloom_net::upstream::root_cause;
use reqwest::{RequestBuilder, Response};
use serde::de::DeserializeOwned;
use serde_json::Value;

use self::credentials::Access;
pub use self::lease::Election;
pub(crate) use self::reflection::{Object, Query, Reflection};

const CALL_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
pub enum KubeError {
    #[error("cannot reach Kubernetes: {0}")]
    Setup(String),
    #[error("{0}")]
    Transport(String),
    #[error("{0}: {1}")]
    Refused(StatusCode, String),
}

impl KubeError {
    fn is(&self, wanted: StatusCode) -> bool {
        matches!(self, Self::Refused(status, _) if *status == wanted)
    }
}

impl From<reqwest::Error> for KubeError {
    fn from(error: reqwest::Error) -> Self {
        Self::Transport(root_cause(&error))
    }
}

/// The way to an API server.
#[derive(Clone)]
pub struct Cluster(Arc<Access>);

impl Cluster {
    /// By `kubeconfig`, else `$KUBECONFIG`, else the pod's service account, else `~/.kube/config`.
    pub fn find(kubeconfig: Option<&Path>) -> Result<Self, KubeError> {
        Access::find(kubeconfig)
            .map(|access| Self(Arc::new(access)))
            .map_err(|error| KubeError::Setup(error.to_string()))
    }

    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let request = self.0.client.request(method, format!("{}{path}", self.0.server)).timeout(CALL_TIMEOUT);
        self.0.token().into_iter().fold(request, RequestBuilder::bearer_auth)
    }

    async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        body: Option<&Value>,
    ) -> Result<T, KubeError> {
        let request = body.into_iter().fold(self.request(method, path), RequestBuilder::json);
        Ok(send(request).await?.json().await?)
    }
}

async fn send(request: RequestBuilder) -> Result<Response, KubeError> {
    let response = request.send().await?;
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }
    let reason = response.json::<Value>().await.unwrap_or_default();
    Err(KubeError::Refused(status, reason["message"].as_str().unwrap_or("no reason given").to_owned()))
}
