//! HTTP plumbing for every command: the server, TLS, the client for workers, headers, keys and the access log.
//! It knows no routing.
#![forbid(unsafe_code)]

pub mod access;
mod base_url;
mod connector;
pub mod cors;
pub mod fetcher;
pub mod headers;
pub mod intake;
pub mod keys;
pub mod legs;
pub mod lifeline;
mod server;
mod tls;
mod tls_policy;
pub mod upstream;

pub use base_url::{BaseUrl, BaseUrlError};
pub use keys::{ApiKey, ApiKeyError, ApiKeys, NamedKey, require_keys};
pub use lifeline::ReplyTimeouts;
pub use server::{Stream, Timeouts, accept, serve, serve_with};
pub use tls::{ServerTls, TlsError, Trust};
pub use tls_policy::TlsPolicy;
pub use upstream::{Dialer, TlsRootsError, Upstream};
