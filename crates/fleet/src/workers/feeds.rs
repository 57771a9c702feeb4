//! Fetches the pages that an llm-d config names, again and again. A failure leaves what was known to grow stale.

use std::net::IpAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use http::HeaderMap;
use http::response::Parts;
use kvloom_api::scrape::Scrape;
use kvloom_config::{Engine, Extractor, Feed, Source};
use kvloom_net::fetcher::{Credentials, read_file};
use kvloom_net::upstream::root_cause;
use kvloom_route::Labels;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};

use super::figures::{Figures, gpu_use};
use super::reports::{MAX_PAGE_BYTES, model_entries};
use crate::discovery::Endpoint;
use crate::metrics::FeedErrors;
use crate::{Fleet, Member};

const TIMEOUT: Duration = Duration::from_secs(2);
/// The pause between readings of what seldom changes: a worker's models, its cache's size, and whether it restarted.
const SLOW_INTERVAL: Duration = Duration::from_secs(1);
const GPU_ATTRIBUTE: &str = "GPUUtilization";

pub(super) fn client(source: &Source) -> Result<reqwest::Client, Box<dyn std::error::Error + Send + Sync>> {
    let identity = [read_file(&source.client_cert_path)?, read_file(&source.client_key_path)?].concat();
    Ok(Credentials { roots: read_file(&source.ca_cert_path)?, identity, verifies: source.verifies() }.client()?)
}

impl Fleet {
    /// Starts a scraper for each feed of one worker.
    pub(super) fn start_feeds(
        self: &Arc<Self>,
        ranks: &[Arc<Member>],
        labels: &Labels,
        found: Option<&Endpoint>,
    ) -> JoinSet<()> {
        let (refresh, mut tasks) = (self.config.refresh_interval, JoinSet::new());
        for (Feed { source, extractor }, client) in self.config.data.feeds.iter().zip(&self.feed_clients) {
            let (reader, usual) = match extractor {
                Extractor::Metrics(engines) => {
                    let engine = Box::new(engines.of(labels).unwrap_or_default());
                    (Reader::Metrics { engine, last: Scrape::default(), slow_due: Instant::now() }, refresh)
                }
                Extractor::Models => (Reader::Models, SLOW_INTERVAL),
                Extractor::Gpu => {
                    (Reader::Gpu { pod: found.map(|found| found.pod.clone()).unwrap_or_default() }, refresh)
                }
            };
            let page = match (source.own_path(), ranks[0].address.rsplit_once(':')) {
                (Some(path), _) => Page::Own(path),
                (None, Some((host, port))) => {
                    let host = match found.and_then(|found| found.node).filter(|_| source.use_node_address) {
                        Some(IpAddr::V4(node)) => node.to_string(),
                        Some(IpAddr::V6(node)) => format!("[{node}]"),
                        None => host.to_owned(),
                    };
                    Page::Elsewhere(client.clone(), source.url(&host, port.parse().unwrap_or_default()))
                }
                (None, None) => continue,
            };
            let scraper = Scraper { ranks: ranks.to_vec(), page, reader, errors: self.metrics.feed_errors(extractor) };
            tasks.spawn(scraper.run(Arc::downgrade(self), source.interval().unwrap_or(usual).max(refresh)));
        }
        tasks
    }
}

enum Page {
    /// A path on the worker's own address.
    Own(String),
    /// A URL, on another port or host or with TLS.
    Elsewhere(reqwest::Client, String),
}

enum Reader {
    Metrics { engine: Box<Engine>, last: Scrape, slow_due: Instant },
    Models,
    Gpu { pod: String },
}

struct Scraper {
    ranks: Vec<Arc<Member>>,
    page: Page,
    reader: Reader,
    errors: FeedErrors,
}

impl Scraper {
    async fn run(mut self, fleet: Weak<Fleet>, interval: Duration) {
        let mut was_answering = true;
        // A pool that is found all at once is not then scraped all at once.
        sleep(interval.min(Duration::from_millis(50)).mul_f64(fastrand::f64())).await;
        while let Some(fleet) = fleet.upgrade() {
            let next = Instant::now() + interval;
            match self.fetch(&fleet).await.inspect_err(|_| _ = self.errors.polls.inc()) {
                Ok(page) => {
                    self.read(&fleet, &String::from_utf8_lossy(&page));
                    was_answering = true;
                }
                Err(cause) if std::mem::take(&mut was_answering) => match &self.page {
                    Page::Own(path) => {
                        tracing::warn!("cannot fetch {}{path}: {cause}", self.ranks[0].upstream.worker())
                    }
                    Page::Elsewhere(_, url) => tracing::warn!("cannot fetch {url}: {cause}"),
                },
                Err(_) => {}
            }
            drop(fleet);
            sleep_until(next).await;
        }
    }

    async fn fetch(&self, fleet: &Arc<Fleet>) -> Result<Bytes, String> {
        match &self.page {
            Page::Own(path) => {
                let (Parts { status, headers, .. }, page) =
                    fleet.get(&self.ranks[0], path, TIMEOUT).await.map_err(|error| error.to_string())?;
                if status.is_success() {
                    self.note_stopping(fleet, &headers);
                }
                page.filter(|_| status.is_success())
                    .ok_or_else(|| format!("it answered {status} with no readable page"))
            }
            Page::Elsewhere(client, url) => {
                let response =
                    client.get(url).timeout(TIMEOUT).send().await.and_then(reqwest::Response::error_for_status);
                let response = response.map_err(|error| root_cause(&error))?;
                // A page that is elsewhere may be another program's, which would never say so.
                if matches!(self.reader, Reader::Metrics { .. }) {
                    self.note_stopping(fleet, response.headers());
                }
                let body = axum::body::Body::from_stream(response.bytes_stream());
                axum::body::to_bytes(body, MAX_PAGE_BYTES).await.map_err(|error| root_cause(&error))
            }
        }
    }

    fn note_stopping(&self, fleet: &Arc<Fleet>, headers: &HeaderMap) {
        if !fleet.config.checks_health && fleet.note_stopping(&self.ranks, headers) {
            tokio::spawn(fleet.hand_over(&self.ranks, true));
        }
    }

    fn read(&mut self, fleet: &Arc<Fleet>, page: &str) {
        match &mut self.reader {
            Reader::Metrics { engine, last, slow_due } => {
                for member in &self.ranks {
                    // The engines in this process share one page, on which they are numbered as their members are.
                    let number =
                        if member.upstream.url().is_some() { member.upstream.rank() } else { Some(member.id.index()) };
                    let figures = Figures::read(engine, page, number);
                    self.errors.extracts.inc_by(figures.lacks_load(engine).into());
                    // Where there are health checks, they read the slow figures.
                    if !fleet.config.checks_health && Instant::now() >= *slow_due {
                        fleet.note_metrics(&self.ranks, page, last, figures.cache);
                        *slow_due = Instant::now() + SLOW_INTERVAL;
                    }
                    fleet.peek(|scheduler, now| scheduler.pod_mut(member.id).map(|pod| figures.apply(now, pod)));
                }
            }
            Reader::Models => _ = model_entries(page.as_bytes()).map(|entries| fleet.note_models(&self.ranks, entries)),
            Reader::Gpu { pod } => {
                let Some(share) = gpu_use(page, pod) else {
                    self.errors.extracts.inc();
                    return;
                };
                for member in &self.ranks {
                    fleet.peek(|scheduler, _| {
                        scheduler.pod_mut(member.id)?.attributes.insert(GPU_ATTRIBUTE.into(), share)
                    });
                }
            }
        }
    }
}
