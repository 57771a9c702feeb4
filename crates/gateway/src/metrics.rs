//! The router's own metrics, each labelled by worker.

use std::fmt;
use std::sync::Arc;

use axum::routing::{MethodRouter, get};
use kvloom_api::metrics_response;
use kvloom_route::PrefixMatch;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::TypedMetric;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;

use crate::fleet::{Fleet, Member};

pub(crate) fn metrics_page<S: Clone + Send + Sync + 'static>(registry: Registry) -> MethodRouter<S> {
    let registry = Arc::new(registry);
    get(async move || metrics_response(&registry))
}

#[derive(Debug, Default)]
pub(crate) struct Counters {
    requests: Counter,
    prompt_tokens: Counter,
    matched_tokens: Counter,
    pub failures: Counter,
}

impl Counters {
    pub(crate) fn placed(&self, prefix: PrefixMatch) {
        self.requests.inc();
        self.prompt_tokens.inc_by(prefix.total);
        self.matched_tokens.inc_by(prefix.matched);
    }
}

/// Reads the gauges from the router at each scrape, so there is no second copy to keep in step.
#[derive(Debug)]
pub(crate) struct FleetCollector(pub Arc<Fleet>);

impl Collector for FleetCollector {
    fn encode(&self, encoder: DescriptorEncoder) -> fmt::Result {
        let fleet = &*self.0;
        let mut page = Page { encoder, members: &fleet.members };
        page.add("requests", "Requests placed.", |member| member.counters.requests.clone())?;
        page.add("failures", "Requests that got no reply.", |member| member.counters.failures.clone())?;
        page.add("prompt_tokens", "Estimated prompt tokens placed.", |member| member.counters.prompt_tokens.clone())?;
        page.add("matched_tokens", "Estimated prompt tokens placed where they were cached.", |member| {
            member.counters.matched_tokens.clone()
        })?;
        page.add("worker_up", "Whether the worker takes requests.", |member| {
            ConstGauge::new(u64::from(fleet.router().is_up(member.id)))
        })?;
        page.add("requests_in_flight", "Requests placed and not ended.", |member| {
            ConstGauge::new(fleet.router().load(member.id).requests)
        })?;
        page.add("queued_prefill_tokens", "Uncached prompt tokens of requests with no output yet.", |member| {
            ConstGauge::new(fleet.router().load(member.id).queued_prefill)
        })?;
        page.add("indexed_tokens", "Tokens in the prefix index.", |member| {
            ConstGauge::new(fleet.router().indexed_tokens(member.id))
        })
    }
}

struct Page<'a, 'e> {
    encoder: DescriptorEncoder<'e>,
    members: &'a [Member],
}

impl Page<'_, '_> {
    fn add<M: EncodeMetric + TypedMetric>(
        &mut self,
        name: &str,
        help: &str,
        read: impl Fn(&Member) -> M,
    ) -> fmt::Result {
        let name = format!("kvloom_router_{name}");
        let mut family = self.encoder.encode_descriptor(&name, help, None, M::TYPE)?;
        for member in self.members {
            read(member).encode(family.encode_family(&[("worker", member.upstream.name())])?)?;
        }
        Ok(())
    }
}
