//! ZeroMQ endpoints, as vLLM reads them.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use http::uri::Authority;

/// Displays in the form that a socket takes.
#[derive(Clone, Debug, PartialEq, Eq, serde::Deserialize)]
#[serde(try_from = "String")]
pub enum Address {
    /// The host may be `*`, and an IPv6 one has its brackets.
    Tcp {
        host: String,
        port: u16,
    },
    Ipc(PathBuf),
}

#[derive(Debug, thiserror::Error)]
pub enum BadAddress {
    #[error("{0:?} is neither tcp://HOST:PORT nor ipc://PATH")]
    Form(String),
    #[error("{0} has no port for rank {1}")]
    Rank(Address, usize),
}

impl Address {
    /// Whether a publisher listens here. Otherwise it dials a subscriber that does.
    pub fn is_for_binding(&self) -> bool {
        match self {
            Self::Tcp { host, .. } => host == "*" || host.contains("::"),
            Self::Ipc(_) => true,
        }
    }

    /// Ranks take consecutive ports. Port 0 stays, as it asks for any.
    pub fn for_rank(&self, rank: usize) -> Result<Self, BadAddress> {
        Ok(match self {
            Self::Tcp { host, port: port @ 1.. } => {
                let port =
                    u16::try_from(usize::from(*port) + rank).map_err(|_| BadAddress::Rank(self.clone(), rank))?;
                Self::Tcp { host: host.clone(), port }
            }
            Self::Ipc(path) if rank > 0 => Self::Ipc(format!("{}_dp{rank}", path.display()).into()),
            _ => self.clone(),
        })
    }
}

impl FromStr for Address {
    type Err = BadAddress;

    fn from_str(text: &str) -> Result<Self, BadAddress> {
        let address = match text.split_once("://") {
            Some(("tcp", rest)) => rest
                .parse::<Authority>()
                .ok()
                .and_then(|authority| Some(Self::Tcp { host: authority.host().into(), port: authority.port_u16()? })),
            Some(("ipc", path)) if !matches!(path, "" | "*") => Some(Self::Ipc(path.into())),
            _ => None,
        };
        address.ok_or_else(|| BadAddress::Form(text.into()))
    }
}

impl TryFrom<String> for Address {
    type Error = BadAddress;

    fn try_from(text: String) -> Result<Self, BadAddress> {
        text.parse()
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp { host, port } if host == "*" => write!(f, "tcp://0.0.0.0:{port}"),
            Self::Tcp { host, port } => write!(f, "tcp://{host}:{port}"),
            Self::Ipc(path) => write!(f, "ipc://{}", path.display()),
        }
    }
}
