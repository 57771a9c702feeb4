//! Where an OpenAI-compatible server is.

use std::fmt;
use std::str::FromStr;

use http::Uri;
use http::uri::{Authority, Scheme};
use kvloom_disagg::Address;

/// `http[s]://host[:port][/prefix]`. A final `/v1`, which clients' settings often carry, is dropped.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BaseUrl {
    scheme: Scheme,
    authority: Authority,
    prefix: String,
}

#[derive(Debug, thiserror::Error)]
#[error("expected http://HOST[:PORT][/PATH] or https://HOST[:PORT][/PATH]")]
pub struct BaseUrlError;

impl BaseUrl {
    pub fn is_https(&self) -> bool {
        self.scheme == Scheme::HTTPS
    }

    pub fn address(&self) -> Address {
        Address::from(&self.authority)
    }

    pub fn join(&self, path_and_query: &str) -> Result<Uri, http::Error> {
        let origin = Uri::builder().scheme(self.scheme.clone()).authority(self.authority.clone());
        origin.path_and_query([&self.prefix, path_and_query].concat()).build()
    }
}

impl FromStr for BaseUrl {
    type Err = BaseUrlError;

    fn from_str(text: &str) -> Result<Self, BaseUrlError> {
        // The URL names its worker in headers, logs and metric labels, so it may hold no secret and no quoting.
        if !text.bytes().all(|byte| byte.is_ascii_graphic() && !br#"@?#"\"#.contains(&byte)) {
            return Err(BaseUrlError);
        }
        let uri: Uri = text.parse().map_err(|_| BaseUrlError)?;
        let scheme = uri.scheme().filter(|&scheme| [Scheme::HTTP, Scheme::HTTPS].contains(scheme));
        let authority = uri.authority().filter(|authority| is_host_and_port(authority));
        let (scheme, authority) = scheme.zip(authority).ok_or(BaseUrlError)?;
        let path = uri.path().trim_end_matches('/');
        let prefix = path.strip_suffix("/v1").unwrap_or(path).to_owned();
        Ok(Self { scheme: scheme.clone(), authority: authority.clone(), prefix })
    }
}

/// `Authority` accepts any text as a port, and a client would then use the scheme's default.
fn is_host_and_port(authority: &Authority) -> bool {
    !authority.host().is_empty() && (authority.port().is_some() || authority.as_str() == authority.host())
}

impl fmt::Display for BaseUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}{}", self.scheme, self.authority, self.prefix)
    }
}
