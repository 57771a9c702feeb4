//! A copy of some objects that is kept fresh: list them, then watch. While the server is away, the last copy stands.

use std::collections::BTreeMap;
use std::time::Duration;

use http::{Method, StatusCode};
use kvloom_route::profiles::Labels;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use tokio::sync::watch;
use tokio::task::AbortHandle;

use super::{CALL_TIMEOUT, Cluster, KubeError, send};

/// A connection that has died in silence is found out within this.
const WATCH_TIME: Duration = Duration::from_secs(60);
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(3);
/// Between looks for an optional kind that is not installed.
const ABSENT_PAUSE: Duration = Duration::from_secs(30);

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Metadata {
    pub name: String,
    resource_version: String,
    pub labels: Labels,
    pub annotations: Labels,
    pub creation_timestamp: Option<String>,
    pub deletion_timestamp: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Object<T: Default> {
    pub metadata: Metadata,
    #[serde(flatten)]
    pub content: T,
}

#[derive(Deserialize)]
struct List<T: Default> {
    metadata: Metadata,
    items: Option<Vec<Object<T>>>,
}

#[derive(Deserialize)]
struct Event<'a> {
    r#type: &'a str,
    #[serde(borrow)]
    object: &'a RawValue,
}

pub(crate) struct Query {
    /// Of the collection. The first that the server has is used from then on.
    pub paths: Vec<String>,
    pub selectors: Vec<(&'static str, String)>,
    /// Whether there are simply no objects if the kind is not installed, or may not be read.
    pub optional: bool,
}

/// By name. `None` until the first list.
type Objects<T> = Option<BTreeMap<String, Object<T>>>;

/// Dropping it ends the watch.
pub(crate) struct Reflection<T: Default> {
    pub objects: watch::Receiver<Objects<T>>,
    task: AbortHandle,
}

impl<T: Default + DeserializeOwned + Send + Sync + 'static> Reflection<T> {
    pub(crate) fn start(cluster: &Cluster, query: Query) -> Self {
        let (copy, objects) = watch::channel(None);
        Self { objects, task: tokio::spawn(Reflector { cluster: cluster.clone(), query, copy }.run()).abort_handle() }
    }
}

impl<T: Default> Drop for Reflection<T> {
    fn drop(&mut self) {
        self.task.abort();
    }
}

struct Reflector<T: Default> {
    cluster: Cluster,
    query: Query,
    copy: watch::Sender<Objects<T>>,
}

impl<T: Default + DeserializeOwned> Reflector<T> {
    async fn run(mut self) {
        let (mut pause, mut last_complaint) = (FIRST_PAUSE, String::new());
        loop {
            let error = match self.list().await {
                Ok(mut version) => loop {
                    pause = FIRST_PAUSE;
                    if let Err(error) = self.watch(&mut version).await {
                        break error;
                    }
                    tokio::time::sleep(FIRST_PAUSE).await;
                },
                Err(error) => error,
            };
            if self.query.optional && is_absent(&error) {
                self.copy.send_if_modified(|copy| copy.replace(BTreeMap::new()).is_none_or(|old| !old.is_empty()));
                pause = ABSENT_PAUSE;
            }
            let is_routine = error.is(StatusCode::GONE) || self.query.optional && error.is(StatusCode::NOT_FOUND);
            if !is_routine && std::mem::replace(&mut last_complaint, error.to_string()) != last_complaint {
                tracing::warn!("cannot follow {}: {error}", self.query.paths[0]);
            }
            tokio::time::sleep(pause).await;
            pause = LONGEST_PAUSE.min(2 * pause);
        }
    }

    /// Returns the version to watch from.
    async fn list(&mut self) -> Result<String, KubeError> {
        let mut position = 0;
        let response = loop {
            match send(self.cluster.request(Method::GET, &self.query.paths[position]).query(&self.query.selectors))
                .await
            {
                Err(error) if is_absent(&error) && position + 1 < self.query.paths.len() => position += 1,
                response => break response?,
            }
        };
        // A server that is starting denies having kinds that it has.
        (self.query.paths, self.query.optional) = (vec![self.query.paths.swap_remove(position)], false);
        let List { metadata, items } = response.json().await?;
        let objects = items.into_iter().flatten().map(|object: Object<T>| (object.metadata.name.clone(), object));
        self.copy.send_replace(Some(objects.collect()));
        Ok(metadata.resource_version)
    }

    async fn watch(&self, version: &mut String) -> Result<(), KubeError> {
        let request = self.cluster.request(Method::GET, &self.query.paths[0]).query(&self.query.selectors);
        let request =
            request.query(&[("watch", "true"), ("allowWatchBookmarks", "true"), ("resourceVersion", version)]);
        let request = request.query(&[("timeoutSeconds", WATCH_TIME.as_secs())]).timeout(WATCH_TIME + CALL_TIMEOUT);
        let (mut response, mut lines) = (send(request).await?, Vec::new());
        while let Some(chunk) = response.chunk().await? {
            for piece in chunk.split_inclusive(|&byte| byte == b'\n') {
                lines.extend_from_slice(piece);
                if !piece.ends_with(b"\n") {
                    continue;
                }
                let line = std::mem::take(&mut lines);
                let unreadable =
                    |error: serde_json::Error| KubeError::Transport(format!("an event is malformed: {error}"));
                let event: Event = serde_json::from_slice(&line).map_err(unreadable)?;
                if event.r#type == "ERROR" {
                    return Err(KubeError::Refused(StatusCode::GONE, event.object.to_string()));
                }
                let object: Object<T> = serde_json::from_str(event.object.get()).map_err(unreadable)?;
                version.clone_from(&object.metadata.resource_version);
                self.copy.send_if_modified(|copy| match (event.r#type, copy) {
                    ("BOOKMARK", _) | (_, None) => false,
                    ("DELETED", Some(copy)) => copy.remove(&object.metadata.name).is_some(),
                    (_, Some(copy)) => {
                        copy.insert(object.metadata.name.clone(), object);
                        true
                    }
                });
            }
        }
        Ok(())
    }
}

fn is_absent(error: &KubeError) -> bool {
    error.is(StatusCode::NOT_FOUND) || error.is(StatusCode::FORBIDDEN)
}
