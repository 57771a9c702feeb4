//! Where each worker's events are to be had.

use std::collections::HashMap;
use std::str::FromStr;

use kvloom_api::kv_events::{Address, BadAddress};
use kvloom_net::{BaseUrl, BaseUrlError};

use super::{ListenError, Listener, Live};

/// `[URL=]ENDPOINT`: the endpoint of one worker, or of any. `tcp://*:PORT`, or just `PORT`, is on the worker's host.
#[derive(Clone, Debug)]
pub struct Rule {
    worker: Option<BaseUrl>,
    endpoint: Address,
}

#[derive(Debug, thiserror::Error)]
pub enum BadRule {
    #[error(transparent)]
    Worker(#[from] BaseUrlError),
    #[error("{0}, nor a port")]
    Endpoint(#[from] BadAddress),
}

impl FromStr for Rule {
    type Err = BadRule;

    fn from_str(text: &str) -> Result<Self, BadRule> {
        let named = text.split_once('=').filter(|_| !text.starts_with("ipc://"));
        let (worker, endpoint) = named.map_or((None, text), |(worker, endpoint)| (Some(worker.trim()), endpoint));
        let endpoint = match endpoint.trim().parse() {
            Ok(port) => Address::Tcp { host: "*".into(), port },
            Err(_) => endpoint.trim().parse()?,
        };
        Ok(Self { worker: worker.map(str::parse).transpose()?, endpoint })
    }
}

#[derive(Debug, thiserror::Error)]
pub enum SourceError {
    #[error(transparent)]
    Address(#[from] BadAddress),
    #[error(transparent)]
    Listen(#[from] ListenError),
    #[error("{0} and {1} cannot both publish at {2}; give each its own, as URL=ENDPOINT")]
    Shared(String, String, Address),
}

/// Data-parallel ranks take consecutive ports, on either side.
#[derive(Debug)]
pub struct EventSources {
    live: Vec<Rule>,
    replay: Vec<Rule>,
    /// One for each rank, for the workers that `live` does not cover.
    listeners: Vec<Listener>,
}

impl EventSources {
    pub async fn open(
        live: Vec<Rule>,
        replay: Vec<Rule>,
        listen: Option<&Address>,
        ranks: usize,
    ) -> Result<Self, SourceError> {
        let mut listeners = Vec::new();
        for rank in 0..ranks {
            for rule in live.iter().chain(&replay) {
                rule.endpoint.for_rank(rank)?;
            }
            if let Some(address) = listen {
                listeners.push(Listener::bind(&address.for_rank(rank)?).await?);
            }
        }
        Ok(Self { live, replay, listeners })
    }

    /// Fails if one worker's events would pass for another's.
    pub fn check(&self, workers: &[&BaseUrl], ranks: usize) -> Result<(), SourceError> {
        for rules in [&self.live, &self.replay] {
            for unknown in rules.iter().filter_map(|rule| rule.worker.as_ref()).filter(|url| !workers.contains(url)) {
                tracing::warn!("{unknown} is given KV events, but is not among the workers");
            }
            let mut owners = HashMap::new();
            for (&worker, rank) in workers.iter().flat_map(|worker| (0..ranks).map(move |rank| (worker, rank))) {
                if let Some(address) = resolve(rules, worker, 0, rank)
                    && let Some(other) = owners.insert(address.to_string(), worker).filter(|&other| other != worker)
                {
                    return Err(SourceError::Shared(other.to_string(), worker.to_string(), address));
                }
            }
        }
        Ok(())
    }

    /// The live stream and the replay socket of one rank of a worker, if it publishes. `earlier_ranks` is how many
    /// ranks the worker's pod has on its earlier ports, whose publishers come first unless a rule names the worker.
    pub fn of(&self, worker: &BaseUrl, earlier_ranks: usize, rank: usize) -> Option<(Live, Option<Address>)> {
        let listened = || Some(Live::Listen(self.listeners.get(rank)?.inbox(worker.address().to_string())));
        let live = resolve(&self.live, worker, earlier_ranks, rank).map(Live::Dial).or_else(listened)?;
        Some((live, resolve(&self.replay, worker, earlier_ranks, rank)))
    }
}

fn resolve(rules: &[Rule], worker: &BaseUrl, earlier_ranks: usize, rank: usize) -> Option<Address> {
    let rule_for = |wanted: Option<&BaseUrl>| rules.iter().rfind(|rule| rule.worker.as_ref() == wanted);
    let own = rule_for(Some(worker)).map(|rule| rule.endpoint.for_rank(rank));
    match own.or_else(|| Some(rule_for(None)?.endpoint.for_rank(earlier_ranks + rank)))?.ok()? {
        Address::Tcp { host, port } if host == "*" => {
            format!("tcp://{}", worker.address().with_port(port)).parse().ok()
        }
        address => Some(address),
    }
}
