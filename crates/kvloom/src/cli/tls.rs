//! The TLS of the picker's, the sidecar's and the coordinator's ports.

use kvloom_net::{ServerTls, TlsError, TlsPolicy};

/// Where a port's certificate comes from.
#[derive(Debug)]
pub(crate) enum Serving {
    Plain,
    SelfSigned,
    /// A folder with `tls.crt` and `tls.key`.
    Certificate(String),
}

impl Serving {
    /// For a program's main port, which makes its own certificate if `folder` is missing or empty.
    pub(crate) fn new(is_secure: bool, folder: Option<&str>) -> Self {
        match Self::if_given(folder) {
            _ if !is_secure => Self::Plain,
            Self::Plain => Self::SelfSigned,
            given => given,
        }
    }

    /// For a metrics port, which has TLS only if `folder` is given and not empty.
    pub(crate) fn if_given(folder: Option<&str>) -> Self {
        folder.filter(|folder| !folder.is_empty()).map_or(Self::Plain, |folder| Self::Certificate(folder.to_owned()))
    }

    pub(crate) fn open(&self, policy: &TlsPolicy) -> Result<Option<ServerTls>, TlsError> {
        match self {
            Self::Plain => return Ok(None),
            Self::SelfSigned => ServerTls::self_signed()?,
            Self::Certificate(folder) => ServerTls::from_folder(folder.as_ref())?,
        }
        .under(policy)
        .map(Some)
    }
}

pub(crate) fn scheme(tls: &Option<ServerTls>) -> &'static str {
    if tls.is_some() { "https" } else { "http" }
}
