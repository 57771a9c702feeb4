//! The router's own metrics.

use std::fmt;
use std::sync::Arc;

use http::StatusCode;
use kvloom_route::{Coverage, Miss, MissReason, PrefixMatch, Status};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::TypedMetric;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use crate::fleet::{Fleet, Member};

type CountersBy<T> = Family<[(&'static str, T); 1], Counter>;

/// Of the whole fleet.
#[derive(Debug)]
pub struct Metrics {
    responses: CountersBy<u16>,
    misses: CountersBy<&'static str>,
    missed_tokens: CountersBy<&'static str>,
    broken_streams: CountersBy<&'static str>,
    pub shed: Counter,
    pub untokenized: Counter,
    pub queue_time: Histogram,
    pub first_token_time: Histogram,
}

impl Default for Metrics {
    fn default() -> Self {
        let seconds = || Histogram::new(exponential_buckets(0.001, 2.0, 18));
        let (responses, misses, missed_tokens, broken_streams, shed, untokenized) = Default::default();
        let metrics = Self {
            responses,
            misses,
            missed_tokens,
            broken_streams,
            shed,
            untokenized,
            queue_time: seconds(),
            first_token_time: seconds(),
        };
        for labels in MissReason::ALL.map(|reason| [("reason", reason.name())]) {
            metrics.misses.get_or_create(&labels).inc_by(0);
            metrics.missed_tokens.get_or_create(&labels).inc_by(0);
        }
        metrics
    }
}

impl Metrics {
    pub fn answered(&self, status: StatusCode) {
        self.responses.get_or_create(&[("status", status.as_u16())]).inc();
    }

    pub fn stream_broke(&self, resumed: bool) {
        self.broken_streams.get_or_create(&[("outcome", if resumed { "resumed" } else { "failed" })]).inc();
    }

    pub fn missed(&self, miss: Miss) {
        miss.reason().inspect(|reason| _ = self.misses.get_or_create(&[("reason", reason.name())]).inc());
        for reason in MissReason::ALL.into_iter().filter(|&reason| miss.tokens(reason) > 0) {
            self.missed_tokens.get_or_create(&[("reason", reason.name())]).inc_by(miss.tokens(reason));
        }
    }
}

/// Of one worker.
#[derive(Debug, Default)]
pub struct Counters {
    requests: Counter,
    prompt_tokens: Counter,
    matched_tokens: Counter,
    pub failures: Counter,
}

impl Counters {
    pub fn placed(&self, prefix: PrefixMatch) {
        self.requests.inc();
        self.prompt_tokens.inc_by(prefix.total);
        self.matched_tokens.inc_by(prefix.matched);
    }
}

pub fn register(fleet: &Arc<Fleet>, registry: &mut Registry) {
    registry.register_collector(Box::new(FleetCollector(fleet.clone())));
}

/// Reads the gauges from the router at each scrape, so there is no second copy to keep in step.
#[derive(Debug)]
struct FleetCollector(Arc<Fleet>);

impl Collector for FleetCollector {
    fn encode(&self, encoder: DescriptorEncoder) -> fmt::Result {
        let (metrics, queue) = (&self.0.metrics, self.0.read(|router, _| router.queue_size()));
        let mut page = Page { encoder, members: self.0.members() };
        page.add("responses", "Responses, by status.", &metrics.responses)?;
        page.add("cache_misses", "Requests not wholly cached, by their usage and their main reason.", &metrics.misses)?;
        page.add("cache_missed_tokens", "Estimated uncached tokens of those, by reason.", &metrics.missed_tokens)?;
        page.add("broken_streams", "Streams whose worker failed, by outcome.", &metrics.broken_streams)?;
        page.add("shed", "Requests refused because the queue was full.", &metrics.shed)?;
        page.add("queue_requests", "Requests held.", &ConstGauge::new(queue.requests as u64))?;
        page.add("queue_bytes", "The bodies of those.", &ConstGauge::new(queue.bytes))?;
        page.add("queue_time_seconds", "From arrival to placement.", &metrics.queue_time)?;
        page.add("time_to_first_token_seconds", "From arrival, for streams.", &metrics.first_token_time)?;

        page.count("requests", "Requests placed.", |counters| &counters.requests)?;
        page.count("failures", "Requests that the worker failed.", |counters| &counters.failures)?;
        page.count("prompt_tokens", "Estimated prompt tokens placed.", |counters| &counters.prompt_tokens)?;
        page.count("matched_tokens", "Those of them that the index matched.", |counters| &counters.matched_tokens)?;
        page.gauge("worker_up", "Whether the worker passes its health check.", |status| status.up.into())?;
        page.gauge("breaker_open", "Whether it is resting after failures.", |status| status.breaker_open.into())?;
        page.gauge("requests_in_flight", "Requests placed and not ended.", |status| status.load.requests)?;
        page.gauge("queued_prefill_tokens", "Tokens yet to be prefilled.", |status| status.load.queued_prefill)?;
        page.gauge("indexed_tokens", "Tokens in the prefix index.", |status| status.indexed_tokens)?;
        page.gauge("index_capacity_tokens", "What its cache is thought to hold.", |status| status.cache_capacity)?;
        page.gauge("pinned_tokens", "Tokens of the live conversations at home there.", |status| status.pinned)?;
        page.events(&metrics.untokenized)?;
        page.gauge("prefill_tokens_per_second", "Its learned speed.", |status| {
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

    /// Left out if no worker publishes any.
    fn events(&mut self, untokenized: &Counter) -> fmt::Result {
        if self.members.iter().all(|(member, _)| member.events.get().is_none()) {
            return Ok(());
        }
        self.add("untokenized", "Requests whose tokens no worker gave.", untokenized)?;
        self.gauge("kv_events_tokens", "Tokens in the precise index.", |status| status.reported_tokens)?;
        self.gauge("kv_events_complete", "Whether that is all that the worker holds.", |status| {
            (status.coverage == Coverage::Complete).into()
        })?;
        let of = |member: &Member| member.events.get().map(|events| events.counters().clone()).unwrap_or_default();
        self.by_worker("kv_events_connected", "Whether they are followed.", |member, _| of(member).connected)?;
        self.by_worker("kv_events_batches", "Batches of KV events applied.", |member, _| of(member).batches)?;
        self.by_worker("kv_events_replayed", "Those that came by replay.", |member, _| of(member).replayed)?;
        self.by_worker("kv_events_malformed", "Unreadable messages and events.", |member, _| of(member).malformed)?;
        self.by_worker("kv_events_gaps", "Times that batches were lost for good.", |member, _| of(member).gaps)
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
