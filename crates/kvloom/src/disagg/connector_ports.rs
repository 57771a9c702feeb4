//! The ports, other than HTTP's, on which workers meet to transfer KV. The router and the sidecar share them.

use anyhow::ensure;
use kvloom_disagg::Config;

use crate::cli::environment::Env;

/// vLLM's default for `VLLM_P2P_SIDE_CHANNEL_PORT`. llm-d's deployments that split requests set 7777 instead.
const VLLM_P2P_PORT: u16 = 5710;

#[derive(clap::Args)]
pub(crate) struct ConnectorPorts {
    /// The port on which mooncake prefill workers list their engines [env: MOONCAKE_BOOTSTRAP_PORT] [default: 8998]
    #[arg(long, value_name = "PORT")]
    pub mooncake_bootstrap_port: Option<u16>,
    /// The port of an sglang prefill worker's bootstrap server [env: SGLANG_BOOTSTRAP_PORT] [default: 8998]
    #[arg(long, value_name = "PORT")]
    pub sglang_bootstrap_port: Option<u16>,
    /// The port of the workers' peer-to-peer KV tier [env: P2P_CONNECTOR_PORT] [default: 7777, or vLLM's 5710 on
    /// a router with no prefill workers]
    #[arg(long, value_name = "PORT")]
    pub p2p_connector_port: Option<u16>,
}

impl ConnectorPorts {
    /// The default config with these ports. A flag wins over the environment. Each of a worker's `ranks` has a
    /// peer-to-peer port of its own.
    pub(crate) fn config(&self, env: &Env, ranks: u16) -> anyhow::Result<Config> {
        let mut config = Config::default();
        for (port, given, flag, count) in [
            (&mut config.mooncake_bootstrap_port, self.mooncake_bootstrap_port, "mooncake-bootstrap-port", 1),
            (&mut config.sglang_bootstrap_port, self.sglang_bootstrap_port, "sglang-bootstrap-port", 1),
            (&mut config.p2p_ports.first, self.p2p_connector_port, "p2p-connector-port", ranks),
        ] {
            *port = given.or_else(|| env.parsed(&flag.replace('-', "_").to_uppercase())).unwrap_or(*port);
            check_ports(&format!("--{flag}"), *port, count)?;
        }
        let is_given = self.p2p_connector_port.or_else(|| env.parsed("P2P_CONNECTOR_PORT")).is_some();
        Ok(Config { unsplit_p2p_port: (!is_given).then_some(VLLM_P2P_PORT), ..config })
    }
}

/// Fails unless `count` consecutive ports exist from `first`, which is the value of `flag`.
pub(crate) fn check_ports(flag: &str, first: u16, count: u16) -> anyhow::Result<()> {
    let last = u16::MAX - (count - 1);
    ensure!((1..=last).contains(&first), "{flag} must be from 1 to {last}, not {first}");
    Ok(())
}
