//! Fetches each endpoint's pages, again and again. A failure leaves what was known, which then grows stale.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use kvloom_api::scrape::Scrape;
use kvloom_config::{DataLayer, Engine, Extractor, Feed, Source};
use kvloom_fleet::scrape::{cache_size, model_entries, model_ids};
use kvloom_net::fetcher::{Credentials, read_file};
use kvloom_net::upstream::root_cause;
use kvloom_route::CacheSize;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};

use crate::PickerError;
use crate::dispatcher::Dispatcher;
use crate::members::Member;
use crate::page::{Figures, gpu_use};

const TIMEOUT: Duration = Duration::from_secs(2);
const MAX_PAGE_BYTES: usize = 8 << 20;
/// For what seldom changes: a worker's models, the size of its cache, and whether it has restarted.
const SLOW_INTERVAL: Duration = Duration::from_secs(1);
const GPU_ATTRIBUTE: &str = "GPUUtilization";

pub(crate) struct Feeds {
    feeds: Vec<(Feed, reqwest::Client)>,
    interval: Duration,
    sizes_caches: bool,
}

impl Feeds {
    pub(crate) fn new(data: &DataLayer, interval: Duration) -> Result<Self, PickerError> {
        let with_client = |feed: &Feed| match client(&feed.source) {
            Ok(client) => Ok((feed.clone(), client)),
            Err(error) => Err(PickerError(format!("cannot set up a data source: {error}"))),
        };
        let feeds = data.feeds.iter().map(with_client).collect::<Result<_, _>>()?;
        Ok(Self { feeds, interval, sizes_caches: !data.cache.is_fixed })
    }

    pub(crate) fn start(&self, dispatcher: &Arc<Dispatcher>, member: &Arc<Member>) -> JoinSet<()> {
        let (endpoint, mut tasks) = (&member.endpoint, JoinSet::new());
        for (Feed { source, extractor }, client) in &self.feeds {
            let (reader, usual) = match extractor {
                Extractor::Metrics(engines) => {
                    let engine = Box::new(engines.of(&endpoint.labels).unwrap_or_default());
                    (Reader::Metrics { engine, last: None, sizes_caches: self.sizes_caches }, self.interval)
                }
                Extractor::Models => (Reader::Models, SLOW_INTERVAL),
                Extractor::Gpu => (Reader::Gpu, self.interval),
            };
            let host = match endpoint.node.filter(|_| source.use_node_address).unwrap_or(endpoint.address.ip()) {
                IpAddr::V4(address) => address.to_string(),
                IpAddr::V6(address) => format!("[{address}]"),
            };
            let url = source.url(&host, endpoint.address.port());
            let scraper =
                Scraper { dispatcher: dispatcher.clone(), member: member.clone(), client: client.clone(), url, reader };
            tasks.spawn(scraper.run(source.interval().unwrap_or(usual).max(self.interval)));
        }
        tasks
    }
}

fn client(source: &Source) -> Result<reqwest::Client, Box<dyn std::error::Error>> {
    let identity = [read_file(&source.client_cert_path)?, read_file(&source.client_key_path)?].concat();
    Ok(Credentials { roots: read_file(&source.ca_cert_path)?, identity, verifies: source.verifies() }.client()?)
}

enum Reader {
    Metrics { engine: Box<Engine>, last: Option<(Instant, Scrape)>, sizes_caches: bool },
    Models,
    Gpu,
}

struct Scraper {
    dispatcher: Arc<Dispatcher>,
    member: Arc<Member>,
    client: reqwest::Client,
    url: String,
    reader: Reader,
}

impl Scraper {
    async fn run(mut self, interval: Duration) {
        let mut was_answering = true;
        // A pool that is found all at once is not then scraped all at once.
        sleep(interval.min(Duration::from_millis(50)).mul_f64(fastrand::f64())).await;
        loop {
            let next = Instant::now() + interval;
            match self.fetch().await {
                Ok(page) => {
                    self.read(&String::from_utf8_lossy(&page));
                    was_answering = true;
                }
                Err(cause) if std::mem::take(&mut was_answering) => {
                    tracing::warn!("cannot fetch {}: {cause}", self.url)
                }
                Err(_) => {}
            }
            sleep_until(next).await;
        }
    }

    async fn fetch(&self) -> Result<bytes::Bytes, String> {
        let response =
            self.client.get(&self.url).timeout(TIMEOUT).send().await.and_then(reqwest::Response::error_for_status);
        let body = axum::body::Body::from_stream(response.map_err(|error| root_cause(&error))?.bytes_stream());
        axum::body::to_bytes(body, MAX_PAGE_BYTES).await.map_err(|error| root_cause(&error))
    }

    fn read(&mut self, page: &str) {
        let (dispatcher, member) = (&self.dispatcher, &self.member);
        match &mut self.reader {
            Reader::Metrics { engine, last, sizes_caches } => {
                let figures = Figures::read(engine, page);
                if last.as_ref().is_none_or(|(when, _)| when.elapsed() >= SLOW_INTERVAL) {
                    let scrape = Scrape::read(page);
                    let has_restarted = last.as_ref().is_some_and(|(_, last)| scrape.restarted_since(last));
                    note_cache(
                        dispatcher,
                        member,
                        has_restarted,
                        figures.cache.or(cache_size(&scrape)).filter(|_| *sizes_caches),
                    );
                    *last = Some((Instant::now(), scrape));
                }
                dispatcher.peek(|scheduler, now| scheduler.pod_mut(member.id).map(|pod| figures.apply(now, pod)));
            }
            Reader::Models => {
                let Some(entries) = model_entries(page.as_bytes()) else { return };
                if **member.models.borrow() != entries {
                    dispatcher
                        .update(|scheduler, now| scheduler.router().set_models(now, member.id, model_ids(&entries)));
                    member.models.send_replace(entries.into());
                }
            }
            Reader::Gpu => {
                let Some(share) = gpu_use(page, &member.endpoint.pod) else { return };
                dispatcher
                    .peek(|scheduler, _| scheduler.pod_mut(member.id)?.attributes.insert(GPU_ATTRIBUTE.into(), share));
            }
        }
    }
}

fn note_cache(dispatcher: &Dispatcher, member: &Member, has_restarted: bool, size: Option<CacheSize>) {
    if has_restarted {
        tracing::info!("{} has restarted", member.endpoint.name);
        dispatcher.peek(|scheduler, _| scheduler.router().clear_cache(member.id));
        member.events.iter().for_each(|events| events.restart());
    }
    size.inspect(|&size| dispatcher.peek(|scheduler, _| scheduler.router().set_cache_size(member.id, size)));
}
