//! A copy of some objects that is kept fresh: list them, then watch. While the server is away, the last copy stands.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::pin::pin;
use std::time::Duration;

use futures_util::TryStreamExt;
use kube::api::{ApiResource, ListParams, WatchEvent, WatchParams};
use kube::core::DynamicResourceScope;
use kube::{Api, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use super::cluster::Cluster;

const LIST_TIMEOUT: Duration = Duration::from_secs(30);
/// The server is asked to end each watch after this, so that a connection that has died in silence is found out.
const WATCH_TIME: Duration = Duration::from_secs(60);
/// A watch that the server ends sooner than this counts as a failure.
const SHORTEST_WATCH: Duration = Duration::from_secs(1);
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(8);
/// A failure after this long without one is followed by the first pause again.
const CALM: Duration = Duration::from_secs(30);
/// After this many failures in a row the objects are listed again, in case the watch can never be resumed.
const FAILURES_BEFORE_LISTING: u32 = 10;
/// Between looks for an optional kind that is not installed.
const ABSENT_PAUSE: Duration = Duration::from_secs(30);

pub(crate) struct Query {
    pub namespace: String,
    /// The API version and plural name of the kind. The first that the server has is used from then on.
    pub kinds: Vec<(String, &'static str)>,
    pub selectors: ListParams,
    /// Whether there are simply no objects if the kind is not installed, or may not be read.
    pub optional: bool,
}

/// By name. `None` until the first list.
type Objects<K> = Option<BTreeMap<String, K>>;

/// Dropping it ends the watch.
pub(crate) struct Reflection<K> {
    pub objects: watch::Receiver<Objects<K>>,
    _task: JoinSet<()>,
}

impl<K> Reflection<K>
where
    K: Resource<DynamicType = ApiResource, Scope = DynamicResourceScope>,
    K: Clone + Debug + DeserializeOwned + Send + Sync + 'static,
{
    pub(crate) fn start(cluster: &Cluster, query: Query) -> Self {
        let Query { namespace, kinds, selectors, optional } = query;
        let api = |(api_version, plural): (String, &str)| {
            let (group, version) = api_version.split_once('/').unwrap_or(("", &api_version));
            let (group, version) = (group.into(), version.into());
            let resource = ApiResource { group, version, api_version, kind: String::new(), plural: plural.into() };
            Api::namespaced_with(cluster.client.clone(), &namespace, &resource)
        };
        let (copy, objects) = watch::channel(None);
        let reflector = Reflector { copy, selectors, optional, backoff: Backoff::new() };
        Self { objects, _task: JoinSet::from_iter([reflector.run(kinds.into_iter().map(api).collect())]) }
    }
}

struct Reflector<K> {
    copy: watch::Sender<Objects<K>>,
    selectors: ListParams,
    /// False once the kind has been listed: a server that is starting denies having kinds that it has.
    optional: bool,
    backoff: Backoff,
}

impl<K: Resource + Clone + Debug + DeserializeOwned> Reflector<K> {
    async fn run(mut self, apis: Vec<Api<K>>) {
        loop {
            for api in &apis {
                self.follow(api).await;
            }
            self.copy.send_if_modified(|copy| copy.replace(BTreeMap::new()).is_none());
            sleep(ABSENT_PAUSE).await;
        }
    }

    /// Returns only if the kind is optional and the server does not have it, or does not let it be read.
    async fn follow(&mut self, api: &Api<K>) {
        // The resource version from which to watch. Without one, the objects must be listed.
        let mut version = None;
        loop {
            let outcome = match &mut version {
                None => self.list(api).await.map(|listed| version = Some(listed)),
                Some(version) => self.watch(api, version).await,
            };
            let Err(error) = outcome else { continue };
            let status = if let kube::Error::Api(status) = &error { status.code } else { 0 };
            let is_routine = status == 410 || self.optional && status == 404;
            if !is_routine && self.backoff.is_new_complaint(error.to_string()) {
                tracing::warn!("cannot follow {}: {error}", api.resource_url());
            }
            if self.optional && matches!(status, 403 | 404) {
                return;
            }
            let failures = self.backoff.pause().await;
            version.take_if(|_| status == 410 || failures.is_multiple_of(FAILURES_BEFORE_LISTING));
        }
    }

    /// Returns the version to watch from.
    async fn list(&mut self, api: &Api<K>) -> kube::Result<String> {
        let list = timeout(LIST_TIMEOUT, api.list(&self.selectors)).await;
        let list = list.map_err(|elapsed| kube::Error::Service(elapsed.into()))??;
        self.optional = false;
        self.copy.send_replace(Some(list.items.into_iter().map(entry).collect()));
        Ok(list.metadata.resource_version.unwrap_or_default())
    }

    /// Applies changes, and advances `version` past them, until the watch ends.
    async fn watch(&self, api: &Api<K>, version: &mut String) -> kube::Result<()> {
        let ListParams { label_selector, field_selector, .. } = self.selectors.clone();
        let params = WatchParams { label_selector, field_selector, ..WatchParams::default() };
        let (params, began, from) = (params.timeout(WATCH_TIME.as_secs() as u32), Instant::now(), version.clone());
        let watch = async {
            let mut events = pin!(api.watch(&params, &from).await?);
            while let Some(event) = events.try_next().await? {
                *version = self.apply(event)?;
            }
            match began.elapsed() < SHORTEST_WATCH {
                true => Err(kube::Error::Service("the server ended the watch at once".into())),
                false => Ok(()),
            }
        };
        timeout(WATCH_TIME + LIST_TIMEOUT, watch).await.unwrap_or(Ok(()))
    }

    /// Returns the event's resource version.
    fn apply(&self, event: WatchEvent<K>) -> kube::Result<String> {
        let (object, exists) = match event {
            WatchEvent::Added(object) | WatchEvent::Modified(object) => (object, true),
            WatchEvent::Deleted(object) => (object, false),
            WatchEvent::Bookmark(bookmark) => return Ok(bookmark.metadata.resource_version),
            WatchEvent::Error(status) => return Err(kube::Error::Api(status)),
        };
        let (version, (name, object)) = (object.resource_version().unwrap_or_default(), entry(object));
        self.copy.send_modify(|copy| {
            let copy = copy.get_or_insert_default();
            _ = if exists { copy.insert(name, object) } else { copy.remove(&name) };
        });
        Ok(version)
    }
}

/// An object under its name, without the record of who set each field, which is most of its size.
fn entry<K: Resource>(mut object: K) -> (String, K) {
    object.meta_mut().managed_fields = None;
    (object.name_any(), object)
}

/// Exponential backoff with jitter. Only time resets it: a list that succeeds says nothing of the watch that follows.
struct Backoff {
    failures: u32,
    last_try: Instant,
    last_complaint: String,
}

impl Backoff {
    fn new() -> Self {
        Self { failures: 0, last_try: Instant::now(), last_complaint: String::new() }
    }

    fn is_new_complaint(&mut self, complaint: String) -> bool {
        std::mem::replace(&mut self.last_complaint, complaint) != self.last_complaint || self.last_try.elapsed() > CALM
    }

    /// Waits after a failure, and returns how many have come in a row.
    async fn pause(&mut self) -> u32 {
        if self.last_try.elapsed() > CALM {
            self.failures = 0;
        }
        let pause = FIRST_PAUSE.saturating_mul(2_u32.saturating_pow(self.failures)).min(LONGEST_PAUSE);
        sleep(pause.mul_f64(1.0 + fastrand::f64() / 4.0)).await;
        (self.failures, self.last_try) = (self.failures.saturating_add(1), Instant::now());
        self.failures
    }
}
