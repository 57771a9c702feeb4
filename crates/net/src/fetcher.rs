//! An HTTP client for pages and APIs, as opposed to requests that are passed on.

use std::io;
use std::path::Path;
use std::time::Duration;

use reqwest::redirect::Policy;
use reqwest::{Certificate, Client, Identity};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// The TLS credentials of a client, in PEM.
#[derive(Default)]
pub struct Credentials {
    /// The root certificates. With none, the system's are trusted.
    pub roots: Vec<u8>,
    /// A certificate and its key.
    pub identity: Vec<u8>,
    pub verifies: bool,
}

impl Credentials {
    pub fn client(&self) -> reqwest::Result<Client> {
        let mut builder = Client::builder().no_proxy().redirect(Policy::none()).connect_timeout(CONNECT_TIMEOUT);
        if !self.verifies {
            builder = builder.tls_danger_accept_invalid_certs(true);
        } else if !self.roots.is_empty() {
            builder = builder.tls_certs_only(Certificate::from_pem_bundle(&self.roots)?);
        }
        if !self.identity.is_empty() {
            builder = builder.identity(Identity::from_pem(&self.identity)?);
        }
        builder.http1_only().build()
    }
}

/// The empty path is an empty file. An error names the path.
pub fn read_file(path: &Path) -> io::Result<Vec<u8>> {
    if path.as_os_str().is_empty() {
        return Ok(Vec::new());
    }
    let named = |error: io::Error| io::Error::new(error.kind(), format!("cannot read {}: {error}", path.display()));
    std::fs::read(path).map_err(named)
}
