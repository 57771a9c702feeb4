//! Further demands on a TLS port: versions, cipher suites, clients' certificates and HTTP/2.

use std::path::PathBuf;
use std::sync::Arc;

use rustls::crypto::aws_lc_rs;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig, SupportedCipherSuite, version};

use crate::tls::read_pem;
use crate::{ServerTls, TlsError};

#[derive(Clone, Debug, Default)]
pub struct TlsPolicy {
    pub only_tls13: bool,
    /// IANA's names. As in Go, they narrow TLS 1.2 alone, and none means all.
    pub cipher_suites: Vec<String>,
    /// Clients must show a certificate that one of those in this file has signed.
    pub client_roots: Option<PathBuf>,
    pub http2: bool,
}

impl TlsPolicy {
    /// From Go's names, as llm-d's flags take them. An empty name says nothing.
    pub fn named(min_version: &str, cipher_suites: &[String]) -> Result<Self, TlsError> {
        let only_tls13 = match min_version {
            "" | "VersionTLS10" | "VersionTLS11" | "VersionTLS12" => false,
            "VersionTLS13" => true,
            other => return Err(TlsError(format!("{other:?} is no TLS version: give VersionTLS12 or VersionTLS13"))),
        };
        let cipher_suites = cipher_suites.iter().map(|name| name.trim().to_owned()).filter(|name| !name.is_empty());
        Ok(Self { only_tls13, cipher_suites: cipher_suites.collect(), ..Self::default() })
    }
}

impl ServerTls {
    pub fn under(self, policy: &TlsPolicy) -> Result<Self, TlsError> {
        let failed = |error: &dyn std::fmt::Display| TlsError(format!("cannot set up TLS: {error}"));
        let mut provider = aws_lc_rs::default_provider();
        if !policy.cipher_suites.is_empty() {
            let is_listed = |suite: &SupportedCipherSuite| {
                suite.suite().as_str().is_some_and(|name| policy.cipher_suites.iter().any(|listed| listed == name))
            };
            if !policy.only_tls13 && !provider.cipher_suites.iter().any(is_listed) {
                return Err(failed(
                    &"no listed cipher suite is known; kvloom has those with ECDHE and GCM or ChaCha20",
                ));
            }
            provider.cipher_suites.retain(|suite| suite.tls13().is_some() || is_listed(suite));
        }
        let provider = Arc::new(provider);
        let versions = [&version::TLS13, &version::TLS12];
        let versions = &versions[..if policy.only_tls13 { 1 } else { 2 }];
        let builder = ServerConfig::builder_with_provider(provider.clone()).with_protocol_versions(versions);
        let clients = match &policy.client_roots {
            None => WebPkiClientVerifier::no_client_auth(),
            Some(path) => {
                let mut roots = RootCertStore::empty();
                let certificates: Vec<_> = read_pem(path, |pem| CertificateDer::pem_slice_iter(pem).collect())?;
                roots.add_parsable_certificates(certificates);
                let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider).build();
                verifier.map_err(|error| failed(&error))?
            }
        };
        let builder = builder.map_err(|error| failed(&error))?.with_client_cert_verifier(clients);
        let mut config = builder.with_cert_resolver(self.0.config().cert_resolver.clone());
        config.alpn_protocols.extend(policy.http2.then(|| b"h2".to_vec()));
        Ok(Self(Arc::new(config).into()))
    }
}
