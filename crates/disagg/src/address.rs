//! Where a worker is, as handshakes name it.

use std::fmt;
use std::str::FromStr;

use http::uri::Authority;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Address {
    /// An IPv6 address has no brackets here.
    pub host: String,
    pub port: Option<u16>,
}

#[derive(Debug, thiserror::Error)]
#[error("expected HOST:PORT")]
pub struct AddressError;

impl Address {
    pub fn with_port(&self, port: u16) -> Self {
        Self { host: self.host.clone(), port: Some(port) }
    }
}

impl From<&Authority> for Address {
    fn from(authority: &Authority) -> Self {
        Self { host: authority.host().trim_matches(['[', ']']).to_ascii_lowercase(), port: authority.port_u16() }
    }
}

/// `HOST[:PORT]`. A scheme before it is ignored.
impl FromStr for Address {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        let text = text.strip_prefix("http://").or_else(|| text.strip_prefix("https://")).unwrap_or(text);
        let address = Self::from(&text.parse::<Authority>().map_err(|_| AddressError)?);
        // `Authority` also takes a user name, and any text as a port.
        let is_all_of_it = !address.host.is_empty() && address.to_string().eq_ignore_ascii_case(text);
        is_all_of_it.then_some(address).ok_or(AddressError)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.host.contains(':') { write!(f, "[{}]", self.host) } else { f.write_str(&self.host) }?;
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}
