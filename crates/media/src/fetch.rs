//! Downloading what a client's URL names, within limits on size, time, redirects and addresses.

use std::error::Error;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::header::CONTENT_TYPE;
use reqwest::{Client, ClientBuilder, StatusCode, redirect};
use url::{Host, Url};

use crate::Reach;

const MAX_REDIRECTS: usize = 10;
const UNKNOWN_TYPE: &str = "application/octet-stream";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FetchRules {
    /// For a whole download, its redirects included.
    pub timeout: Option<Duration>,
    pub max_bytes: u64,
    /// The exact hosts that may be asked, in any case. Empty allows all.
    pub domains: Vec<String>,
    pub reach: Reach,
}

/// Each completes a sentence such as "The image cannot be fetched: …".
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FetchError {
    #[error("its URL is not an http, https or data URL")]
    NotHttp,
    #[error("its host is not among the allowed domains")]
    Domain,
    #[error("its host's address is not public, and is not allowed")]
    Address,
    #[error("it is larger than the limit of {0} bytes")]
    TooLarge(u64),
    #[error("it redirects more than {MAX_REDIRECTS} times")]
    Redirects,
    #[error("the download timed out")]
    TimedOut,
    #[error("its server answered {0}")]
    Status(StatusCode),
    #[error("{0}")]
    Failed(String),
}

impl FetchError {
    /// Whether a rule forbids the download, which might otherwise have worked.
    pub fn is_refusal(&self) -> bool {
        matches!(self, Self::NotHttp | Self::Domain | Self::Address | Self::TooLarge(_))
    }
}

impl From<reqwest::Error> for FetchError {
    /// The resolver's and the redirect policy's own errors come back as causes.
    fn from(error: reqwest::Error) -> Self {
        let causes = || std::iter::successors(Some(&error as &(dyn Error + 'static)), |&cause| cause.source());
        match causes().find_map(|cause| cause.downcast_ref::<Self>()) {
            Some(ours) => ours.clone(),
            None if error.is_timeout() => Self::TimedOut,
            None => Self::Failed(causes().last().map(ToString::to_string).unwrap_or_default()),
        }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct Download {
    /// Without parameters.
    pub media_type: String,
    pub bytes: Vec<u8>,
}

/// Clones share their connections. It obeys the proxy variables, and sends nothing of the client's but the URL.
#[derive(Clone, Debug)]
pub struct Fetcher {
    rules: Arc<FetchRules>,
    client: Client,
}

impl Fetcher {
    pub fn new(rules: FetchRules) -> Result<Self, FetchError> {
        let rules = Arc::new(rules);
        let for_hops = rules.clone();
        let hops = redirect::Policy::custom(move |hop| match for_hops.check(hop.url()) {
            Err(refusal) => hop.error(refusal),
            Ok(()) if hop.previous().len() > MAX_REDIRECTS => hop.error(FetchError::Redirects),
            Ok(()) => hop.follow(),
        });
        let client = Client::builder()
            .user_agent(concat!("kvloom/", env!("CARGO_PKG_VERSION")))
            .referer(false)
            .redirect(hops)
            .dns_resolver(Arc::new(Resolver(rules.reach)));
        let client = rules.timeout.into_iter().fold(client, ClientBuilder::timeout);
        Ok(Self { client: client.build()?, rules })
    }

    pub async fn fetch(&self, url: &str) -> Result<Download, FetchError> {
        self.fetch_counted(url, |_| Ok(())).await
    }

    /// As [`Self::fetch`], but `count` is told the length of each chunk before it is kept, and may end the download.
    pub async fn fetch_counted<E: From<FetchError>>(
        &self,
        url: &str,
        mut count: impl FnMut(usize) -> Result<(), E>,
    ) -> Result<Download, E> {
        let url = Url::parse(url).map_err(|_| FetchError::NotHttp)?;
        self.rules.check(&url)?;
        let mut reply = self.client.get(url).send().await.map_err(FetchError::from)?;
        if !reply.status().is_success() {
            return Err(FetchError::Status(reply.status()).into());
        }
        let limit = self.rules.max_bytes;
        let within = |bytes: u64| if bytes <= limit { Ok(()) } else { Err(FetchError::TooLarge(limit)) };
        within(reply.content_length().unwrap_or(0))?;
        let mut bytes = Vec::new();
        while let Some(chunk) = reply.chunk().await.map_err(FetchError::from)? {
            within((bytes.len() + chunk.len()) as u64)?;
            count(chunk.len())?;
            bytes.extend_from_slice(&chunk);
        }
        let media_type =
            reply.headers().get(CONTENT_TYPE).and_then(|text| text.to_str().ok()?.split([';', ',']).next());
        let media_type = media_type.map(str::trim).filter(|text| !text.is_empty()).unwrap_or(UNKNOWN_TYPE).into();
        Ok(Download { media_type, bytes })
    }
}

impl FetchRules {
    /// A host that is a name has its addresses checked by the [`Resolver`].
    fn check(&self, url: &Url) -> Result<(), FetchError> {
        let host = url.host().filter(|_| matches!(url.scheme(), "http" | "https")).ok_or(FetchError::NotHttp)?;
        let (name, allowed) = match host {
            Host::Domain(name) => (name.to_owned(), true),
            Host::Ipv4(address) => (address.to_string(), self.reach.allows(address.into())),
            Host::Ipv6(address) => (address.to_string(), self.reach.allows(address.into())),
        };
        if !self.domains.is_empty() && !self.domains.iter().any(|domain| domain.eq_ignore_ascii_case(&name)) {
            return Err(FetchError::Domain);
        }
        if allowed { Ok(()) } else { Err(FetchError::Address) }
    }
}

/// Checks the very addresses that are then dialled, so a name cannot change its answer in between.
struct Resolver(Reach);

impl Resolve for Resolver {
    fn resolve(&self, name: Name) -> Resolving {
        let reach = self.0;
        Box::pin(async move {
            let found = tokio::net::lookup_host((name.as_str(), 0)).await?;
            let allowed: Vec<SocketAddr> = found.filter(|address| reach.allows(address.ip())).collect();
            if allowed.is_empty() {
                Err(FetchError::Address.into())
            } else {
                Ok(Box::new(allowed.into_iter()) as Addrs)
            }
        })
    }
}
