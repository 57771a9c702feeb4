//! Which connectors a proxy speaks, and their settings.

use std::num::NonZeroU64;
use std::time::Duration;

use strum::{Display, EnumString, VariantArray, VariantNames};

use crate::{Call, EcConnector, MoriioConfig, P2pPorts, Retries};

/// How KV gets from the prefill worker to the decode worker. It must match the workers' own configuration.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Display, EnumString, VariantArray, VariantNames)]
#[strum(serialize_all = "kebab-case", parse_err_ty = String, parse_err_fn = expected_one_of::<Connector>)]
pub enum Connector {
    #[default]
    #[strum(serialize = "nixlv2")]
    NixlV2,
    SharedStorage,
    Mooncake,
    Offloading,
    Sglang,
}

impl Connector {
    /// Whether the decode worker refuses a request that has no prefill leg.
    pub fn needs_prefill(self) -> bool {
        self == Self::Sglang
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

pub(crate) fn expected_one_of<T: VariantNames>(_: &str) -> String {
    format!("expected one of {}", T::VARIANTS.join(", "))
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
    /// Stands for the first of `p2p_ports` in a fleet that has no prefill workers.
    pub unsplit_p2p_port: Option<u16>,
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
            unsplit_p2p_port: None,
            mooncake_bootstrap_port: 8998,
            sglang_bootstrap_port: 8998,
            decode_chunk: None,
        }
    }
}
