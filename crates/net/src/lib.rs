//! HTTP plumbing for every command: the server, TLS, the client for workers, headers and keys. It knows no routing.
#![forbid(unsafe_code)]

mod base_url;
mod connector;
pub mod fetcher;
pub mod headers;
pub mod intake;
pub mod keys;
pub mod lifeline;
mod server;
mod tls;
mod tls_policy;
pub mod upstream;

pub use base_url::{BaseUrl, BaseUrlError};
pub use keys::{ApiKey, ApiKeyError, require_keys};
pub use lifeline::ReplyTimeouts;
pub use server::{Stream, Timeouts, accept, serve, serve_with};
pub use tls::{ServerTls, TlsError, Trust};
pub use tls_policy::TlsPolicy;
pub use upstream::{Dialer, TlsRootsError, Upstream};
