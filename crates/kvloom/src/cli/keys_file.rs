//! `--api-keys`: a YAML file of named keys, which is read again when it changes and on SIGHUP.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use kvloom_net::{ApiKey, ApiKeys, NamedKey};
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::cli::yaml::read_text;

/// A change counts once two readings this far apart agree, so that a file that is being written is not used.
const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// Each value is text as it was typed, or `None` if it is blank.
type Entry = BTreeMap<String, Option<String>>;

/// The keys of `path` and `unnamed`. They follow the file from now on.
pub(crate) fn follow(path: &Path, unnamed: &[ApiKey]) -> anyhow::Result<ApiKeys> {
    let keys = ApiKeys::with_named(unnamed);
    let text = read_text(path).and_then(|text| apply(&keys, &text).map(|_| text));
    let text = text.with_context(|| format!("cannot use the API keys in {}", path.display()))?;
    tokio::spawn(watch(path.into(), keys.clone(), text, signal(SignalKind::hangup())?));
    Ok(keys)
}

/// The name of each key's tenant, and whether it has a salt. `None` if `text` is not a list, as no other config file is.
pub(crate) fn check(text: &str) -> Option<anyhow::Result<String>> {
    let mut lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
    lines
        .find(|line| !line.is_empty() && !line.starts_with('#') && !line.starts_with("---"))?
        .strip_prefix(['-', '['])?;
    let describe = |key: &NamedKey| format!("{}{}", key.name, if key.salt.is_some() { " (salted)" } else { "" });
    Some(parse(text).and_then(|keys| {
        let tenants = Vec::from_iter(keys.iter().map(describe)).join("\n  ");
        ApiKeys::with_named(&[]).set_named(keys)?;
        Ok(format!("API keys of\n  {tenants}"))
    }))
}

/// Returns how many keys the file has.
fn apply(keys: &ApiKeys, text: &str) -> anyhow::Result<usize> {
    let named = parse(text)?;
    let count = named.len();
    keys.set_named(named)?;
    Ok(count)
}

/// No error quotes the file, since a key may stand anywhere in a malformed one.
fn parse(text: &str) -> anyhow::Result<Vec<NamedKey>> {
    let entries: Option<Vec<Entry>> = serde_saphyr::from_str(text).map_err(|error| {
        let place = error.location().map(|at| format!("line {}, column {}: ", at.line(), at.column()));
        let shape = "it must be a YAML list of entries such as `- {name: alice, key: SECRET}`, with no field repeated";
        anyhow!("{}{shape}", place.unwrap_or_default())
    })?;
    let entries = entries.context("it is empty; to have no keys, write `[]`")?;
    let read = |(entry, number): (Entry, usize)| named_key(entry).with_context(|| format!("entry {number}"));
    entries.into_iter().zip(1..).map(read).collect()
}

fn named_key(mut entry: Entry) -> anyhow::Result<NamedKey> {
    let [name, key, salt] = ["name", "key", "salt"].map(|field| {
        let text = entry.remove(field).map(|text| text.filter(|text| !text.trim().is_empty()));
        text.map(|text| text.with_context(|| format!("`{field}` is empty"))).transpose()
    });
    ensure!(entry.is_empty(), "it has a field other than `name`, `key` and `salt`");
    Ok(NamedKey {
        name: name?.context("it has no `name`")?,
        key: key?.context("it has no `key`")?.parse()?,
        salt: salt?,
    })
}

async fn watch(path: PathBuf, keys: ApiKeys, first: String, mut hangups: Signal) {
    let (mut acted_on, mut last_read) = (Ok(first.clone()), Ok(first));
    loop {
        let is_hangup = tokio::time::timeout(POLL_INTERVAL, hangups.recv()).await.is_ok();
        let file = path.clone();
        let read = tokio::task::spawn_blocking(move || read_text(&file).map_err(|error| error.to_string()));
        let Ok(read) = read.await else { return };
        if is_hangup || (read == last_read && read != acted_on) {
            acted_on.clone_from(&read);
            match read.clone().and_then(|text| apply(&keys, &text).map_err(|error| format!("{error:#}"))) {
                Ok(count) => tracing::info!("read {count} API keys from {}", path.display()),
                Err(cause) => tracing::warn!("keeping the old API keys: cannot use {}: {cause}", path.display()),
            }
        }
        last_read = read;
    }
}
