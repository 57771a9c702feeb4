//! The `kvloom_router_*` series.

use std::fmt;
use std::sync::Arc;

use kvloom_route::{Coverage, Need, Sizer, Status};
use parking_lot::Mutex;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::{MetricType, TypedMetric};
use prometheus_client::registry::Registry;

use crate::metrics::Counters;
use crate::{Fleet, Member};

pub fn register_metrics(fleet: &Arc<Fleet>, registry: &mut Registry) {
    registry.register_collector(Box::new(FleetCollector(fleet.clone(), Mutex::new(Sizer::new(fleet.config.scaling)))));
}

/// Reads the gauges from the router at each scrape, so there is no second copy to keep in step.
#[derive(Debug)]
struct FleetCollector(Arc<Fleet>, Mutex<Sizer>);

impl Collector for FleetCollector {
    fn encode(&self, encoder: DescriptorEncoder) -> fmt::Result {
        let (metrics, queue) = (&self.0.metrics, self.0.peek(|scheduler, _| scheduler.queue_size()));
        let mut page = Page { encoder, members: self.0.members() };
        page.add("responses", "Responses, by status.", &metrics.responses)?;
        page.add("cache_misses", "Requests not wholly cached, by their usage and their main reason.", &metrics.misses)?;
        page.add("cache_missed_tokens", "Estimated uncached tokens of requests, by reason.", &metrics.missed_tokens)?;
        page.add("broken_streams", "Streams whose worker failed, by outcome.", &metrics.broken_streams)?;
        page.add("shed", "Requests refused because the queue was full.", &metrics.shed)?;
        page.add("handed_over_tokens", "Cached tokens that leaving workers passed on.", &metrics.handed_over_tokens)?;
        page.add("warmed_tokens", "Tokens of popular prefixes that new workers pulled.", &metrics.warmed_tokens)?;
        page.add("queue_requests", "Requests held.", &ConstGauge::new(queue.requests as u64))?;
        page.add("queue_bytes", "The bodies of the held requests.", &ConstGauge::new(queue.bytes))?;
        page.add("queue_time_seconds", "From arrival to placement.", &metrics.queue_time)?;
        page.add("time_to_first_token_seconds", "From arrival, for streams.", &metrics.first_token_time)?;
        page.sharing(&self.0)?;
        page.scaling(&self.0, &self.0.needs(&mut self.1.lock()))?;

        page.count("requests", "Requests placed.", |counters| &counters.requests)?;
        page.count("failures", "Requests that the worker failed.", |counters| &counters.failures)?;
        page.count("prompt_tokens", "Estimated prompt tokens placed.", |counters| &counters.prompt_tokens)?;
        page.count("matched_tokens", "Placed prompt tokens that the index matched.", |counters| {
            &counters.matched_tokens
        })?;
        page.gauge("worker_up", "Whether the worker passes its health check.", |status| status.up.into())?;
        page.gauge("breaker_open", "Whether the worker's circuit breaker is open.", |status| {
            status.breaker_open.into()
        })?;
        page.gauge("requests_in_flight", "Requests placed and not ended.", |status| status.load.requests)?;
        page.gauge("queued_prefill_tokens", "Tokens yet to be prefilled.", |status| status.load.queued_prefill)?;
        page.gauge("indexed_tokens", "Tokens in the prefix index.", |status| status.indexed_tokens)?;
        page.gauge("index_capacity_tokens", "What the worker's cache is thought to hold.", |status| {
            status.cache_capacity
        })?;
        page.gauge("pinned_tokens", "Tokens of the live conversations at home there.", |status| status.pinned)?;
        page.events(&metrics.untokenized)?;
        page.transfers()?;
        page.gauge("prefill_tokens_per_second", "The worker's learned prefill speed.", |status| {
            status.prefill_rate.unwrap_or(0.0) as u64
        })
    }
}

struct Page<'e> {
    encoder: DescriptorEncoder<'e>,
    members: Vec<(Arc<Member>, Status)>,
}

impl Page<'_> {
    fn add(&mut self, name: &str, help: &str, metric: &impl EncodeMetric) -> fmt::Result {
        metric.encode(self.encoder.encode_descriptor(&full_name(name), help, None, metric.metric_type())?)
    }

    /// The series about the shared state, which are left out if there is none.
    fn sharing(&mut self, fleet: &Fleet) -> fmt::Result {
        if fleet.config.shared_state.is_none() {
            return Ok(());
        }
        let (sharing, peers) = (&fleet.sharing, fleet.peek(|scheduler, _| scheduler.peers() as u64));
        self.add("shared_state_up", "Whether the replica is sharing state through its store.", &sharing.up)?;
        self.add("shared_state_losses", "Times that the store was unreachable or emptied.", &sharing.losses)?;
        self.add("shared_state_malformed", "Unreadable entries in the store.", &sharing.malformed)?;
        self.add("shared_state_peers", "Other replicas that are alive.", &ConstGauge::new(peers))
    }

    /// The series for an autoscaler.
    fn scaling(&mut self, fleet: &Fleet, needs: &[(Need, usize)]) -> fmt::Result {
        let mut by_role = |name, help, read: fn(&(Need, usize)) -> u64| {
            let name = full_name(name);
            let mut family = self.encoder.encode_descriptor(&name, help, None, MetricType::Gauge)?;
            needs.iter().try_for_each(|one| {
                ConstGauge::new(read(one)).encode(family.encode_family(&[("role", one.0.role.name())])?)
            })
        };
        by_role("workers_needed", "The workers that the role needs to meet the targets.", |one| one.1 as u64)?;
        by_role("working_set_tokens", "Tokens of the live conversations.", |one| one.0.working_set)?;
        self.by_worker("cache_worth_tokens", "Tokens of the live conversations that it served last.", |member, _| {
            ConstGauge::new(fleet.cache_worth(member))
        })
    }

    /// The series about KV events, which are left out if no worker publishes any.
    fn events(&mut self, untokenized: &Counter) -> fmt::Result {
        if self.members.iter().all(|(member, _)| member.events.get().is_none()) {
            return Ok(());
        }
        self.add("untokenized", "Requests whose tokens no worker gave.", untokenized)?;
        self.gauge("kv_events_tokens", "Tokens in the precise index.", |status| status.reported_tokens)?;
        self.gauge("kv_events_complete", "Whether the precise index has all that the worker holds.", |status| {
            (status.coverage == Coverage::Complete).into()
        })?;
        let of = |member: &Member| member.events.get().map(|events| events.counters().clone()).unwrap_or_default();
        self.by_worker("kv_events_connected", "Whether the worker's KV events are followed.", |member, _| {
            of(member).connected
        })?;
        self.by_worker("kv_events_batches", "Batches of KV events applied.", |member, _| of(member).batches)?;
        self.by_worker("kv_events_replayed", "Batches of KV events that came by replay.", |member, _| {
            of(member).replayed
        })?;
        self.by_worker("kv_events_malformed", "Unreadable messages and events.", |member, _| of(member).malformed)?;
        self.by_worker("kv_events_gaps", "Times that batches were lost for good.", |member, _| of(member).gaps)
    }

    /// The series about pulls and slower tiers.
    fn transfers(&mut self) -> fmt::Result {
        self.count("pulled_tokens", "Matched tokens that the worker was told to pull.", |all| &all.pulled_tokens)?;
        self.count("loaded_tokens", "Matched tokens that were in the worker's slower tier.", |all| &all.loaded_tokens)?;
        self.gauge("tier_tokens", "Indexed tokens that only the slower tier holds.", |status| status.offloaded_tokens)?;
        self.gauge("pull_tokens_per_second", "The learned speed of the worker's pulls.", |status| {
            status.pull_rate.unwrap_or(0.0) as u64
        })?;
        self.gauge("load_tokens_per_second", "The learned speed of the worker's slower tier.", |status| {
            status.load_rate.unwrap_or(0.0) as u64
        })
    }

    fn count(&mut self, name: &str, help: &str, read: fn(&Counters) -> &Counter) -> fmt::Result {
        self.by_worker(name, help, |member, _| read(&member.counters).clone())
    }

    fn gauge(&mut self, name: &str, help: &str, read: fn(&Status) -> u64) -> fmt::Result {
        self.by_worker(name, help, |_, status| ConstGauge::new(read(status)))
    }

    fn by_worker<M: EncodeMetric + TypedMetric>(
        &mut self,
        name: &str,
        help: &str,
        read: impl Fn(&Member, &Status) -> M,
    ) -> fmt::Result {
        let name = full_name(name);
        let mut family = self.encoder.encode_descriptor(&name, help, None, M::TYPE)?;
        for (member, status) in &self.members {
            read(member, status).encode(family.encode_family(&[("worker", member.name())])?)?;
        }
        Ok(())
    }
}

fn full_name(name: &str) -> String {
    format!("kvloom_router_{name}")
}
