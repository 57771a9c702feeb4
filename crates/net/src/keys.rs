//! API keys, and the middleware that asks clients for one.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use http::header::{AUTHORIZATION, WWW_AUTHENTICATE};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use kvloom_api::{ApiError, ApiType};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

/// Where Anthropic's clients put their key.
pub const X_API_KEY: HeaderName = HeaderName::from_static("x-api-key");
const BEARER: &str = "Bearer ";

/// Kept as the value of an `Authorization` header.
#[derive(Clone)]
pub struct ApiKey(pub HeaderValue);

#[derive(Debug, thiserror::Error)]
#[error("a key must be printable ASCII with no spaces, and not empty")]
pub struct ApiKeyError;

impl FromStr for ApiKey {
    type Err = ApiKeyError;

    fn from_str(key: &str) -> Result<Self, ApiKeyError> {
        if key.is_empty() || !key.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(ApiKeyError);
        }
        [BEARER, key].concat().try_into().map(Self).map_err(|_| ApiKeyError)
    }
}

impl fmt::Debug for ApiKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ApiKey")
    }
}

impl ApiKey {
    /// A name for the key's holder that does not give the key away.
    pub fn fingerprint(&self) -> HeaderValue {
        hex::encode(&Sha256::digest(self.0.as_bytes())[..16]).try_into().expect("hex digits are a header value")
    }

    pub fn is_in(&self, headers: &HeaderMap) -> bool {
        let bearer = headers.get(AUTHORIZATION).and_then(|value| value.as_bytes().split_at_checked(BEARER.len()));
        let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case(BEARER.as_bytes())).map(|(_, key)| key);
        let mut shown = bearer.into_iter().chain(headers.get(X_API_KEY).map(HeaderValue::as_bytes));
        shown.any(|key| key.ct_eq(&self.0.as_bytes()[BEARER.len()..]).into())
    }
}

/// Which of several keys a request came with. Unlike a header, a client cannot make one up.
#[derive(Clone, Copy, Debug)]
pub struct KeyHolder(pub u64);

pub fn key_number(keys: &[ApiKey], headers: &HeaderMap) -> Option<usize> {
    keys.iter().position(|key| key.is_in(headers))
}

/// If there are any keys, the routes that `app` has so far need one of them, but for `/health`.
pub fn require_keys<S: Clone + Send + Sync + 'static>(app: axum::Router<S>, keys: &[ApiKey]) -> axum::Router<S> {
    if keys.is_empty() { app } else { app.layer(from_fn_with_state(keys.into(), require_key)) }
}

async fn require_key(State(keys): State<Arc<[ApiKey]>>, mut request: Request, next: Next) -> Response {
    if request.uri().path() == "/health" {
        return next.run(request).await;
    }
    let Some(number) = key_number(&keys, request.headers()) else {
        return unauthorized(&request, "A valid API key is required, as a bearer token or in `x-api-key`.");
    };
    if keys.len() > 1 {
        request.extensions_mut().insert(KeyHolder(number as u64));
    }
    next.run(request).await
}

pub fn unauthorized(request: &Request, message: &str) -> Response {
    let error = ApiError::new(StatusCode::UNAUTHORIZED, message);
    ([(WWW_AUTHENTICATE, "Bearer")], ApiType::detect(request.uri().path()).error_response(error)).into_response()
}
