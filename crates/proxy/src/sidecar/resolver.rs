//! MoRIIO workers need addresses, and a pod's address changes when it restarts. This keeps names resolved.

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use kvloom_disagg::{MoriioHosts, Protocol};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::registry::Registry;

#[derive(Clone, Copy, Debug)]
pub struct DnsConfig {
    /// The pause between lookups of one name.
    pub ttl: Duration,
    pub timeout: Duration,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot resolve the MoRIIO host {0:?}")]
pub struct ResolveError(String, #[source] io::Error);

#[derive(Default)]
pub(super) struct Counters {
    resolved: Counter,
    changed: Counter,
    failed: Counter,
}

impl Counters {
    pub(super) fn register(registry: &mut Registry) -> Self {
        let counters = Self::default();
        let registry = registry.sub_registry_with_prefix("moriio_dns");
        registry.register("reresolve", "Later lookups of a MoRIIO host that succeeded", counters.resolved.clone());
        registry.register("ip_changed", "Lookups that gave a new address", counters.changed.clone());
        registry.register("lookup_failures", "Lookups that failed", counters.failed.clone());
        counters
    }
}

struct Resolver {
    hosts: MoriioHosts,
    config: DnsConfig,
    /// The last good address of each host that is a name.
    known: HashMap<String, IpAddr>,
}

/// Resolves every name once before it returns, then again for as long as `protocol` lives.
pub(super) async fn start(
    hosts: MoriioHosts,
    config: DnsConfig,
    counters: Counters,
    protocol: &Arc<Protocol>,
) -> Result<(), ResolveError> {
    let mut known = HashMap::new();
    let all = [&hosts.local].into_iter().chain(&hosts.prefill).chain(&hosts.decode);
    for name in all.filter(|host| host.parse::<IpAddr>().is_err()) {
        known.insert(name.clone(), look_up(name, config.timeout).await?);
    }
    let resolver = Resolver { hosts, config, known };
    protocol.set_moriio_hosts(resolver.addresses());
    tokio::spawn(resolver.refresh(counters, Arc::downgrade(protocol)));
    Ok(())
}

impl Resolver {
    fn addresses(&self) -> MoriioHosts {
        let address = |host: &String| self.known.get(host).map_or_else(|| host.clone(), IpAddr::to_string);
        let MoriioHosts { local, prefill, decode } = &self.hosts;
        let all = |hosts: &[String]| hosts.iter().map(address).collect();
        MoriioHosts { local: address(local), prefill: all(prefill), decode: all(decode) }
    }

    async fn refresh(mut self, counters: Counters, protocol: Weak<Protocol>) {
        loop {
            tokio::time::sleep(self.config.ttl).await;
            for (name, known) in &mut self.known {
                match look_up(name, self.config.timeout).await {
                    Ok(address) => {
                        counters.resolved.inc();
                        counters.changed.inc_by(u64::from(std::mem::replace(known, address) != address));
                    }
                    Err(error) => {
                        counters.failed.inc();
                        tracing::warn!("{error}, so it stays at {known}: {}", error.1);
                    }
                }
            }
            let Some(protocol) = protocol.upgrade() else { return };
            protocol.set_moriio_hosts(self.addresses());
        }
    }
}

/// Prefers IPv4.
async fn look_up(name: &str, timeout: Duration) -> Result<IpAddr, ResolveError> {
    let lookup = async {
        let found = tokio::time::timeout(timeout, tokio::net::lookup_host((name, 0))).await??;
        found.map(|socket| socket.ip()).min_by_key(IpAddr::is_ipv6).ok_or_else(|| io::Error::other("it has no address"))
    };
    lookup.await.map_err(|error| ResolveError(name.to_owned(), error))
}
