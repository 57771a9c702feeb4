//! API keys, and the middleware that asks clients for one.

mod table;
mod tenant;
mod usage;

use std::fmt;
use std::str::FromStr;

use axum::extract::{Request, State};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use http::header::{AUTHORIZATION, WWW_AUTHENTICATE};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use kvloom_api::{ApiError, ApiType};
use subtle::ConstantTimeEq;

pub use self::table::{ApiKeys, NamedKey, NamedKeyError};
pub use self::tenant::Tenant;
use crate::access::{TenantSlot, record_requests};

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
    fn secret(&self) -> &[u8] {
        &self.0.as_bytes()[BEARER.len()..]
    }

    pub fn is_in(&self, headers: &HeaderMap) -> bool {
        shown_keys(headers).any(|key| key.ct_eq(self.secret()).into())
    }
}

/// A request's bearer token, and then its `x-api-key`.
fn shown_keys(headers: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    let bearer = headers.get(AUTHORIZATION).and_then(|value| value.as_bytes().split_at_checked(BEARER.len()));
    let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case(BEARER.as_bytes())).map(|(_, key)| key);
    bearer.into_iter().chain(headers.get(X_API_KEY).map(HeaderValue::as_bytes))
}

/// Which of several tenants a request's key belongs to. Unlike a header, a client cannot make one up.
#[derive(Clone, Copy, Debug)]
pub struct KeyHolder(pub u64);

/// If keys are required, the routes that `app` has so far need one, but for `/health`. Named keys' usage is counted.
pub fn require_keys<S: Clone + Send + Sync + 'static>(app: axum::Router<S>, keys: &ApiKeys) -> axum::Router<S> {
    let app = if keys.are_required() { app.layer(from_fn_with_state(keys.clone(), require_key)) } else { app };
    if keys.takes_named() { record_requests(app) } else { app }
}

async fn require_key(State(keys): State<ApiKeys>, mut request: Request, next: Next) -> Response {
    if request.uri().path() == "/health" {
        return next.run(request).await;
    }
    let Some(tenant) = keys.tenant_in(request.headers()) else {
        return unauthorized(&request, "A valid API key is required, as a bearer token or in `x-api-key`.");
    };
    let extensions = request.extensions_mut();
    extensions.get().inspect(|TenantSlot(slot)| _ = slot.set(tenant.clone()));
    if let Some(holder) = tenant.holder {
        extensions.insert(holder);
        extensions.insert(tenant);
    }
    next.run(request).await
}

pub fn unauthorized(request: &Request, message: &str) -> Response {
    let error = ApiError::new(StatusCode::UNAUTHORIZED, message);
    ([(WWW_AUTHENTICATE, "Bearer")], ApiType::detect(request.uri().path()).error_response(error)).into_response()
}
