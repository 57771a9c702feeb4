//! TLS, for the ports that we serve and for the workers that we call.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use hyper_rustls::ConfigBuilderExt;
use parking_lot::Mutex;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{self, CryptoProvider, aws_lc_rs};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, ServerConfig, SignatureScheme};
use tokio_rustls::TlsAcceptor;

/// How stale a folder's certificate may be when a connection opens.
const RELOAD_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct TlsError(pub(crate) String);

/// The server's side of TLS 1.2 and 1.3.
#[derive(Clone)]
pub struct ServerTls(pub TlsAcceptor);

impl ServerTls {
    /// A new certificate for `localhost`, which no client can verify. Its key is RSA, as llm-d's is: with its
    /// default settings, Envoy refuses the elliptic curve that the library would choose.
    pub fn self_signed() -> Result<Self, TlsError> {
        let failed = |error: &dyn std::error::Error| TlsError(format!("cannot make a certificate: {error}"));
        let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_RSA_SHA256).map_err(|error| failed(&error))?;
        let made = rcgen::CertificateParams::new(["localhost".to_owned()]).and_then(|names| names.self_signed(&key));
        let (made, key) = (made.map_err(|error| failed(&error))?, PrivateKeyDer::Pkcs8(key.serialize_der().into()));
        let pair = CertifiedKey::from_der(vec![made.into()], key, &provider()).map_err(|error| failed(&error))?;
        Ok(Self::with(SingleCertAndKey::from(pair)))
    }

    /// Serves the `tls.crt` and `tls.key` in `folder`, which may be replaced while the server runs.
    pub fn from_folder(folder: &Path) -> Result<Self, TlsError> {
        let latest = Mutex::new((Instant::now(), read_pair(folder)?));
        Ok(Self::with(Reloading { folder: folder.to_owned(), latest }))
    }

    fn with(certificate: impl ResolvesServerCert + 'static) -> Self {
        let builder = ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
        let builder = builder.expect("the provider has both versions").with_no_client_auth();
        Self(Arc::new(builder.with_cert_resolver(Arc::new(certificate))).into())
    }
}

#[derive(Debug)]
struct Reloading {
    folder: PathBuf,
    latest: Mutex<(Instant, Arc<CertifiedKey>)>,
}

impl ResolvesServerCert for Reloading {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let (read_at, pair) = &mut *self.latest.lock();
        if read_at.elapsed() >= RELOAD_INTERVAL {
            *read_at = Instant::now();
            match read_pair(&self.folder) {
                Ok(new) => *pair = new,
                Err(error) => tracing::warn!("keeping the last certificate: {error}"),
            }
        }
        Some(pair.clone())
    }
}

fn read_pair(folder: &Path) -> Result<Arc<CertifiedKey>, TlsError> {
    let chain = read_pem(&folder.join("tls.crt"), |pem| CertificateDer::pem_slice_iter(pem).collect())?;
    let key = read_pem(&folder.join("tls.key"), PrivateKeyDer::from_pem_slice)?;
    let unusable = |error| TlsError(format!("cannot use tls.crt and tls.key in {}: {error}", folder.display()));
    CertifiedKey::from_der(chain, key, &provider()).map(Arc::new).map_err(unusable)
}

pub(crate) fn read_pem<T>(
    path: &Path,
    parse: impl Fn(&[u8]) -> Result<T, rustls::pki_types::pem::Error>,
) -> Result<T, TlsError> {
    let failed = |error: &dyn std::error::Error| TlsError(format!("cannot read {}: {error}", path.display()));
    let text = std::fs::read_to_string(path).map_err(|error| failed(&error))?;
    parse(text.trim_start_matches('\u{feff}').as_bytes()).map_err(|error| failed(&error))
}

/// Which workers' certificates are accepted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trust {
    /// No server is trusted. That suits plain HTTP, since root certificates are slow to load.
    Nobody,
    SystemRoots,
    /// The traffic is encrypted, but the worker could be anyone.
    Anybody,
}

impl Trust {
    pub(crate) fn client_config(self) -> io::Result<ClientConfig> {
        let builder = ClientConfig::builder_with_provider(provider());
        let builder = builder.with_safe_default_protocol_versions().map_err(io::Error::other)?;
        let builder = match self {
            Self::Nobody => builder.with_root_certificates(RootCertStore::empty()),
            Self::SystemRoots => builder.with_native_roots()?,
            Self::Anybody => builder.dangerous().with_custom_certificate_verifier(Arc::new(AnyCertificate(provider()))),
        };
        Ok(builder.with_no_client_auth())
    }
}

#[derive(Debug)]
struct AnyCertificate(Arc<CryptoProvider>);

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.0.signature_verification_algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.0.signature_verification_algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.signature_verification_algorithms.supported_schemes()
    }
}

fn provider() -> Arc<CryptoProvider> {
    Arc::new(aws_lc_rs::default_provider())
}
