//! A pool that is listed in a file.

use std::collections::HashSet;
use std::fs::File;
use std::io::Read;
use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU16;
use std::path::{Path, PathBuf};
use std::time::Duration;

use kvloom_config::{Fault, read_yaml};
use kvloom_route::Labels;
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::watch;

use super::{Endpoint, Pool, PoolWatch, publish};

/// Reading it again sees every way of replacing it, a ConfigMap's swap of links among them.
const INTERVAL: Duration = Duration::from_millis(250);
/// More than the parser takes.
const READ_BYTES: u64 = 2 << 20;

#[derive(Debug, thiserror::Error)]
#[error("cannot use {}: {}", .0.display(), .1)]
pub struct FileError(PathBuf, String);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Listing {
    #[serde(default)]
    endpoints: Vec<Value>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    name: String,
    namespace: Option<String>,
    address: IpAddr,
    port: Value,
    #[serde(default)]
    labels: Labels,
}

/// Any fault fails the start. Later, a bad entry is left out, and a bad file leaves the pool as it was.
pub fn watch_file(path: &Path, follows: bool) -> Result<PoolWatch, FileError> {
    let failed = |error: String| FileError(path.to_owned(), error);
    let mut text = read(path).map_err(failed)?;
    let (sender, receiver) = watch::channel(None);
    publish(&sender, Some(parse(&text, Err).map_err(|fault| failed(fault.to_string()))?));
    let path = path.to_owned();
    tokio::spawn(async move {
        while follows && tokio::time::timeout(INTERVAL, sender.closed()).await.is_err() {
            let Some(new) = read(&path).ok().filter(|new| *new != text) else { continue };
            text = new;
            let leave_out = |fault| {
                tracing::warn!("leaving out an endpoint of {}: {fault}", path.display());
                Ok(())
            };
            match parse(&text, leave_out) {
                Ok(pool) => publish(&sender, Some(pool)),
                Err(fault) => tracing::warn!("keeping the last endpoints of {}: {fault}", path.display()),
            }
        }
    });
    Ok(receiver)
}

fn read(path: &Path) -> Result<String, String> {
    let mut text = String::new();
    File::open(path)
        .and_then(|file| file.take(READ_BYTES).read_to_string(&mut text))
        .map_err(|error| error.to_string())?;
    Ok(text)
}

fn parse(text: &str, bad_entry: impl Fn(Fault) -> Result<(), Fault>) -> Result<Pool, Fault> {
    let Listing { endpoints } = read_yaml(text).map_err(|fault| fault.locate(text))?;
    let (mut pool, mut names, mut faults) = (Pool::default(), HashSet::new(), Vec::new());
    for (position, entry) in endpoints.into_iter().enumerate() {
        match endpoint(entry) {
            Ok(endpoint) if names.insert(endpoint.name.clone()) => {
                pool.rollout.push(endpoint.labels.clone());
                pool.endpoints.push(endpoint);
            }
            Ok(Endpoint { name, .. }) => faults.push((position, format!("{name} is listed twice"))),
            Err(message) => faults.push((position, message)),
        }
    }
    if let Some((position, message)) = faults.first() {
        let others =
            if faults.len() > 1 { format!(", and {} more are at fault", faults.len() - 1) } else { String::new() };
        bad_entry(Fault::new(format!("endpoints[{position}]"), format!("{message}{others}")).locate(text))?;
    }
    Ok(pool)
}

fn endpoint(entry: Value) -> Result<Endpoint, String> {
    let Entry { name, namespace, address, port, labels } =
        serde_json::from_value(entry).map_err(|error| error.to_string())?;
    let number = port.as_str().map_or_else(|| port.to_string(), str::to_owned).parse::<NonZeroU16>();
    let address = SocketAddr::new(address, number.map_err(|_| format!("{port} is not a port"))?.get());
    let namespace = namespace.filter(|namespace| !namespace.is_empty()).unwrap_or_else(|| "default".to_owned());
    Ok(Endpoint { name: format!("{namespace}/{name}"), pod: name, address, rank: 0, labels, node: None })
}
