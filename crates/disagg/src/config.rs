//! Which connectors a proxy speaks, and their settings.

use std::fmt;
use std::num::NonZeroU64;
use std::str::FromStr;
use std::time::Duration;

use crate::{Call, EcConnector, MoriioConfig, P2pPorts, Retries};

/// How KV gets from the prefill worker to the decode worker. It must match the workers' own configuration.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Connector {
    #[default]
    NixlV2,
    SharedStorage,
    Mooncake,
    Offloading,
    Sglang,
}

impl Connector {
    pub const ALL: [Self; 5] = [Self::NixlV2, Self::SharedStorage, Self::Mooncake, Self::Offloading, Self::Sglang];

    pub const fn name(self) -> &'static str {
        match self {
            Self::NixlV2 => "nixlv2",
            Self::SharedStorage => "shared-storage",
            Self::Mooncake => "mooncake",
            Self::Offloading => "offloading",
            Self::Sglang => "sglang",
        }
    }

    /// Whether the request gets the same answer split as whole.
    pub(crate) fn can_split(self, call: &Call) -> bool {
        match self {
            // Their handshakes name one prompt's KV, which the decode worker would take for that of every prompt.
            Self::NixlV2 | Self::Mooncake | Self::Offloading => {
                !call.needs_stored_state() && !call.has_several_prompts()
            }
            Self::SharedStorage => !call.needs_stored_state(),
            // An SGLang decode worker cannot prefill.
            Self::Sglang => true,
        }
    }
}

impl FromStr for Connector {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let found = Self::ALL.into_iter().find(|connector| connector.name() == name);
        found.ok_or_else(|| format!("expected one of {}", Self::ALL.map(Self::name).join(", ")))
    }
}

impl fmt::Display for Connector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// The settings of a [`crate::Protocol`]. The defaults are llm-d's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Config {
    pub connector: Connector,
    /// How embeddings leave an encoder. `None` means that encoders are not used.
    pub ec_connector: Option<EcConnector>,
    /// Retries of a `nixlv2` prefill leg that is sent before its decode leg.
    pub retries: Retries,
    /// Makes `nixlv2` speak MoRIIO's write mode.
    pub moriio: Option<MoriioConfig>,
    /// Says that `nixlv2` workers also have the peer-to-peer tier that `offloading` workers have.
    pub p2p_pull: bool,
    pub p2p_ports: P2pPorts,
    pub mooncake_bootstrap_port: u16,
    pub sglang_bootstrap_port: u16,
    /// If set, a chat answer is requested in chunks of this many tokens.
    pub decode_chunk: Option<NonZeroU64>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            connector: Connector::default(),
            ec_connector: None,
            retries: Retries { max: 0, backoff: Duration::from_millis(200) },
            moriio: None,
            p2p_pull: false,
            p2p_ports: P2pPorts { first: 7777, serving: 0..0 },
            mooncake_bootstrap_port: 8998,
            sglang_bootstrap_port: 8998,
            decode_chunk: None,
        }
    }
}
