//! Asks the API server who a bearer token is and whether they may read a path, and remembers the answer for a while.

use std::error::Error;
use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use http::StatusCode;
use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec};
use k8s_openapi::api::authorization::v1::{NonResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec};
use kube::api::PostParams;
use kube::{Api, Client};
use lru::LruCache;
use parking_lot::Mutex;
use sha2::{Digest, Sha256};

const CACHED_REVIEWS: NonZeroUsize = NonZeroUsize::new(4096).unwrap();
/// How long a revoked token may still be let in.
const ALLOWED_FOR: Duration = Duration::from_secs(60);
/// How long a token may still be refused after it has been granted access.
const REFUSED_FOR: Duration = Duration::from_secs(10);
const TIMEOUT: Duration = Duration::from_secs(30);

/// The verdict and its expiry, by the digest of a path and a token. An entry's size does not depend on the token.
type Cache = LruCache<[u8; 32], (StatusCode, Instant)>;

pub(super) struct Reviewer {
    client: Client,
    cache: Mutex<Cache>,
}

impl Reviewer {
    pub(super) fn new(client: Client) -> Self {
        Self { client, cache: Mutex::new(LruCache::new(CACHED_REVIEWS)) }
    }

    /// 200, 401 or 403. An error is not cached.
    pub(super) async fn review(&self, token: &str, path: &str) -> Result<StatusCode, Box<dyn Error + Send + Sync>> {
        let key = Sha256::new().chain_update(path).chain_update("\n").chain_update(token).finalize().into();
        let cached = self.cache.lock().get(&key).copied();
        if let Some((verdict, _)) = cached.filter(|&(_, expiry)| Instant::now() < expiry) {
            return Ok(verdict);
        }
        let verdict = tokio::time::timeout(TIMEOUT, self.ask(token, path)).await??;
        let lifetime = if verdict == StatusCode::OK { ALLOWED_FOR } else { REFUSED_FOR };
        self.cache.lock().put(key, (verdict, Instant::now() + lifetime));
        Ok(verdict)
    }

    async fn ask(&self, token: &str, path: &str) -> kube::Result<StatusCode> {
        let spec = TokenReviewSpec { token: token.to_owned().into(), ..Default::default() };
        let question = TokenReview { spec, ..Default::default() };
        let answer = Api::all(self.client.clone()).create(&PostParams::default(), &question).await?;
        let Some(status) = answer.status.filter(|status| status.authenticated == Some(true)) else {
            return Ok(StatusCode::UNAUTHORIZED);
        };
        let user = status.user.unwrap_or_default();
        let spec = SubjectAccessReviewSpec {
            user: user.username,
            uid: user.uid,
            groups: user.groups,
            extra: user.extra,
            non_resource_attributes: Some(NonResourceAttributes { path: Some(path.into()), verb: Some("get".into()) }),
            ..Default::default()
        };
        let question = SubjectAccessReview { spec, ..Default::default() };
        let answer = Api::all(self.client.clone()).create(&PostParams::default(), &question).await?;
        Ok(if answer.status.is_some_and(|status| status.allowed) { StatusCode::OK } else { StatusCode::FORBIDDEN })
    }
}
