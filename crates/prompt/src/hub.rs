//! Files from Hugging Face, through its standard cache.
//!
//! The cache is read directly: building the hub's client loads the system's certificates and starts a runtime, which a
//! cached start should not pay for.

use std::cell::OnceCell;
use std::error::Error;
use std::path::PathBuf;
use std::{env, fs, iter};

use hf_hub::{HFClient, HFClientSync, HFError};

use crate::FileError;
use crate::error::one_line;
use crate::progress::DownloadBar;

/// Where models are cached and where they come from.
#[derive(Clone, Debug)]
pub struct Hub {
    pub cache_dir: PathBuf,
    /// `None` uses `HF_ENDPOINT`, or else Hugging Face itself.
    pub endpoint: Option<String>,
    /// Use only the cache.
    pub offline: bool,
}

impl Hub {
    pub fn from_env() -> Hub {
        let offline = env::var("HF_HUB_OFFLINE").unwrap_or_default().to_lowercase();
        let offline = matches!(offline.as_str(), "1" | "true" | "yes" | "on");
        Hub { cache_dir: hf_hub::resolve_cache_dir(), endpoint: None, offline }
    }
}

/// The main branch of one model.
pub(crate) struct Repo<'a> {
    hub: &'a Hub,
    id: &'a str,
    folder: PathBuf,
    client: OnceCell<HFClientSync>,
}

impl<'a> Repo<'a> {
    /// `None` if `id` is not of the form `owner/name`.
    pub(crate) fn new(hub: &'a Hub, id: &'a str) -> Option<Repo<'a>> {
        let (owner, name) = id.split_once('/')?;
        let valid = |part: &str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        let folder = hub.cache_dir.join(format!("models--{owner}--{name}"));
        (valid(owner) && valid(name)).then(|| Repo { hub, id, folder, client: OnceCell::new() })
    }

    pub(crate) fn cached(&self, name: &str) -> Option<PathBuf> {
        self.entry("snapshots", name).filter(|path| path.is_file())
    }

    /// The file, downloaded if need be, or `None` if the model has no such file.
    pub(crate) fn find(&self, name: &str) -> Result<Option<PathBuf>, FileError> {
        if let Some(path) = self.cached(name) {
            return Ok(Some(path));
        }
        if self.entry(".no_exist", name).is_some_and(|marker| marker.exists()) {
            return Ok(None);
        }
        if self.hub.offline {
            return Err(FileError::Offline { model: self.id.into(), file: name.into() });
        }
        match self.download(name) {
            Ok(path) => Ok(Some(path)),
            Err(HFError::EntryNotFound { .. }) => self.remember_absence(name).map(|()| None),
            Err(error) => Err(self.explain(name, &error)),
        }
    }

    /// The place of `name` in one area of the cache, at the commit that the cache knows as `main`.
    fn entry(&self, area: &str, name: &str) -> Option<PathBuf> {
        let commit = fs::read_to_string(self.folder.join("refs/main")).ok()?;
        Some(self.folder.join(area).join(commit.trim()).join(name))
    }

    fn download(&self, name: &str) -> Result<PathBuf, HFError> {
        let client = match self.client.get() {
            Some(client) => client,
            None => {
                let client = self.connect()?;
                self.client.get_or_init(|| client)
            }
        };
        let (owner, model) = hf_hub::split_id(self.id);
        client.model(owner, model).download_file().filename(name).progress(DownloadBar::new(self.id, name)).send()
    }

    fn connect(&self) -> Result<HFClientSync, HFError> {
        // Few retries, so that a machine with no network says so at once.
        let builder = HFClient::builder().cache_dir(&self.hub.cache_dir).retry_max_attempts(2);
        match &self.hub.endpoint {
            Some(endpoint) => builder.endpoint(endpoint).build_sync(),
            None => builder.build_sync(),
        }
    }

    /// Leaves the standard marker, so that the next start does not ask again. The client does that only when a 404
    /// names its commit, which mirrors omit.
    fn remember_absence(&self, name: &str) -> Result<(), FileError> {
        // With no commit known, not even the first file was there.
        let marker = self.entry(".no_exist", name).ok_or_else(|| FileError::UnknownId(self.id.into()))?;
        // A read-only cache only costs the question again.
        let _ = marker.parent().map(fs::create_dir_all);
        let _ = fs::write(marker, "");
        Ok(())
    }

    fn explain(&self, name: &str, error: &HFError) -> FileError {
        let model = self.id.to_owned();
        match error {
            // The hub answers 401 for a repository that does not exist, so as not to reveal private ones.
            HFError::AuthRequired { context } if context.error_code.as_deref() != Some("GatedRepo") => {
                FileError::UnknownId(model)
            }
            HFError::AuthRequired { .. } | HFError::Forbidden { .. } => FileError::Gated(model),
            HFError::Request { url, .. } => {
                let cause =
                    iter::successors(Some(error as &dyn Error), |&error| error.source()).last().unwrap_or(error);
                let reason = format!("the connection to {} failed: {cause}", url.as_deref().unwrap_or("the hub"));
                FileError::Download { model, file: name.into(), reason: one_line(reason) }
            }
            _ => FileError::Download { model, file: name.into(), reason: one_line(error) },
        }
    }
}
