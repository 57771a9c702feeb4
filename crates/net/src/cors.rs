//! Which web pages may call a server from a browser.

use std::str::FromStr;
use std::time::Duration;

use http::{HeaderMap, HeaderValue, Uri};
use tower_http::cors::{AllowHeaders, AllowMethods, AllowOrigin, Any, CorsLayer};

/// How long a browser may reuse the answer to a preflight.
const PREFLIGHT_LIFE: Duration = Duration::from_secs(600);

/// An origin as a browser writes it in `Origin`, or `*` for all.
#[derive(Clone, Debug)]
pub struct Origin(HeaderValue);

#[derive(Debug, thiserror::Error)]
#[error("an origin is `*`, or SCHEME://HOST or SCHEME://HOST:PORT with no path and no wildcard")]
pub struct OriginError;

impl FromStr for Origin {
    type Err = OriginError;

    fn from_str(text: &str) -> Result<Self, OriginError> {
        let text = text.trim().to_ascii_lowercase();
        if text == "*" {
            return Ok(Self(HeaderValue::from_static("*")));
        }
        let uri = text.parse::<Uri>().map_err(|_| OriginError)?;
        let (scheme, authority) = uri.scheme_str().zip(uri.authority()).ok_or(OriginError)?;
        if uri.path() != "/" || text.contains(['*', '@', '?', '#']) {
            return Err(OriginError);
        }
        let is_default_port = matches!((scheme, authority.port_u16()), ("http", Some(80)) | ("https", Some(443)));
        let authority = if is_default_port { authority.host() } else { authority.as_str() };
        format!("{scheme}://{authority}").try_into().map(Self).map_err(|_| OriginError)
    }
}

/// Lets pages of `origins` call every route of `app`, and read every header of its replies. Preflights are answered
/// before any key is asked for, since a browser sends them without one. Cookies are not allowed.
pub fn allow_origins(app: axum::Router, origins: &[Origin]) -> axum::Router {
    let allowed = match origins {
        [] => return app,
        _ if origins.iter().any(|origin| origin.0 == "*") => AllowOrigin::any(),
        _ => AllowOrigin::list(origins.iter().map(|origin| origin.0.clone())),
    };
    // A wildcard would not cover `Authorization`.
    let cors = CorsLayer::new().allow_origin(allowed).allow_headers(AllowHeaders::mirror_request());
    app.layer(cors.allow_methods(AllowMethods::mirror_request()).expose_headers(Any).max_age(PREFLIGHT_LIFE))
}

/// Removes a worker's own CORS headers from its reply. vLLM, SGLang and llama.cpp allow every origin by default.
pub fn strip(headers: &mut HeaderMap) {
    for name in Vec::from_iter(headers.keys().filter(|name| name.as_str().starts_with("access-control-")).cloned()) {
        headers.remove(name);
    }
}
