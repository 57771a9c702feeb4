//! Files from Hugging Face, through its standard cache.
//!
//! The cache is read directly: building the hub's client loads the system's certificates and starts a runtime, which a
//! cached start should not pay for.

use std::cell::OnceCell;
use std::error::Error;
use std::path::{Component, Path, PathBuf};
use std::{env, fs, iter};

use hf_hub::repository::RepoTreeEntry;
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
    /// A branch, a tag or a commit. `None` is `main`.
    pub revision: Option<String>,
}

impl Hub {
    pub fn from_env() -> Hub {
        let offline = env::var("HF_HUB_OFFLINE").unwrap_or_default().to_lowercase();
        let offline = matches!(offline.as_str(), "1" | "true" | "yes" | "on");
        Hub { cache_dir: expand_home(&hf_hub::resolve_cache_dir()), endpoint: None, offline, revision: None }
    }
}

/// No shell expands the `~` of a variable that a container or a service file sets. Hugging Face's own tools do.
fn expand_home(path: &Path) -> PathBuf {
    path.to_str().map_or_else(|| path.into(), |path| shellexpand::tilde(path).as_ref().into())
}

/// The token that a login left under an `HF_HOME` that starts with `~`, where the client does not find it.
fn saved_token() -> Option<String> {
    let is_set = |name| env::var_os(name).is_some_and(|value| !value.is_empty());
    let overridden = ["HF_TOKEN", "HF_TOKEN_PATH", "HF_HUB_DISABLE_IMPLICIT_TOKEN"].into_iter().any(is_set);
    let home = Some(hf_hub::hf_home()).filter(|home| home.starts_with("~") && !overridden)?;
    Some(fs::read_to_string(expand_home(&home).join("token")).ok()?.trim().into())
}

/// Whether a file is one that a model is read from first.
fn is_main(path: &Path) -> bool {
    path.is_file() && (path.ends_with("config.json") || path.extension().is_some_and(|extension| extension == "gguf"))
}

fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && revision.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// One revision of one model.
pub(crate) struct Repo<'a> {
    hub: &'a Hub,
    id: &'a str,
    revision: String,
    folder: PathBuf,
    client: OnceCell<HFClientSync>,
}

impl<'a> Repo<'a> {
    /// Fails if `id` is not of the form `owner/name`.
    pub(crate) fn new(hub: &'a Hub, id: &'a str) -> Result<Repo<'a>, FileError> {
        let valid = |part: &str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        let parts = id.split_once('/').filter(|(owner, name)| valid(owner) && valid(name));
        let (owner, name) = parts.ok_or_else(|| FileError::NoSuchFolder(id.into()))?;
        let revision = hub.revision.clone().unwrap_or_else(|| "main".into());
        if revision.is_empty() || !Path::new(&revision).components().all(|part| matches!(part, Component::Normal(_))) {
            return Err(FileError::BadRevision(revision));
        }
        let folder = hub.cache_dir.join(format!("models--{owner}--{name}"));
        Ok(Repo { hub, id, revision, folder, client: OnceCell::new() })
    }

    /// The cached commit that can stand in for a revision which only the hub could resolve. A cache that was filled at
    /// a commit has no `main`, and knows no short form of that commit.
    pub(crate) fn only_snapshot(self) -> Result<Option<Repo<'a>>, FileError> {
        if self.commit().is_some() {
            return Ok(None);
        }
        let snapshots = fs::read_dir(self.folder.join("snapshots")).into_iter().flatten().flatten();
        let mut commits: Vec<_> = snapshots
            .filter(|snapshot| {
                fs::read_dir(snapshot.path()).into_iter().flatten().flatten().any(|file| is_main(&file.path()))
            })
            .filter_map(|snapshot| snapshot.file_name().into_string().ok())
            .filter(|commit| is_commit(commit) && commit.starts_with(self.hub.revision.as_deref().unwrap_or_default()))
            .collect();
        if commits.len() > 1 {
            commits.sort();
            return Err(FileError::AmbiguousCache { model: self.id.into(), commits: commits.join(", ") });
        }
        Ok(commits.pop().map(|revision| Repo { revision, ..self }))
    }

    pub(crate) fn cached(&self, name: &str) -> Option<PathBuf> {
        self.entry("snapshots", name).filter(|path| path.is_file())
    }

    /// The folder of the files that are cached.
    pub(crate) fn snapshot(&self) -> Option<PathBuf> {
        self.entry("snapshots", "")
    }

    /// The names of all its files on the hub. An error names `sought`.
    pub(crate) fn list(&self, sought: &str) -> Result<Vec<String>, FileError> {
        if self.hub.offline {
            return Err(FileError::Offline { model: self.id.into(), file: sought.into() });
        }
        let (owner, model) = hf_hub::split_id(self.id);
        let list = |client: &HFClientSync| {
            client.model(owner, model).list_tree().revision(self.revision.clone()).recursive(true).send()
        };
        let entries = self.client().and_then(list).map_err(|error| self.explain(sought, &error))?;
        let name = |entry| if let RepoTreeEntry::File { path, .. } = entry { Some(path) } else { None };
        Ok(entries.into_iter().filter_map(name).collect())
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

    /// The place of `name` in one area of the cache, if the cache knows the revision's commit.
    fn entry(&self, area: &str, name: &str) -> Option<PathBuf> {
        Some(self.folder.join(area).join(self.commit()?).join(name))
    }

    fn commit(&self) -> Option<String> {
        if is_commit(&self.revision) {
            return Some(self.revision.clone());
        }
        Some(fs::read_to_string(self.folder.join("refs").join(&self.revision)).ok()?.trim().into())
    }

    fn client(&self) -> Result<&HFClientSync, HFError> {
        match self.client.get() {
            Some(client) => Ok(client),
            None => self.connect().map(|client| self.client.get_or_init(|| client)),
        }
    }

    fn download(&self, name: &str) -> Result<PathBuf, HFError> {
        let (owner, model) = hf_hub::split_id(self.id);
        let (repo, progress) = (self.client()?.model(owner, model), DownloadBar::new(self.id, name));
        repo.download_file().filename(name).revision(self.revision.clone()).progress(progress).send()
    }

    fn connect(&self) -> Result<HFClientSync, HFError> {
        // Few retries, so that a machine with no network says so at once.
        let mut builder = HFClient::builder().cache_dir(&self.hub.cache_dir).retry_max_attempts(2);
        if let Some(token) = saved_token() {
            builder = builder.token(token);
        }
        match &self.hub.endpoint {
            Some(endpoint) => builder.endpoint(endpoint).build_sync(),
            None => builder.build_sync(),
        }
    }

    /// Leaves the standard marker, so that the next start does not ask again. The client does that only when a 404
    /// names its commit, which mirrors omit.
    fn remember_absence(&self, name: &str) -> Result<(), FileError> {
        let marker = self.entry(".no_exist", name).filter(|_| self.cached("config.json").is_some());
        // If not even the first file was there, the model or the revision is missing.
        let marker = marker.ok_or_else(|| match self.hub.revision.clone() {
            Some(revision) => FileError::UnknownRevision { model: self.id.into(), revision },
            None => FileError::UnknownId(self.id.into()),
        })?;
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
            HFError::RepoNotFound { .. } => FileError::UnknownId(model),
            HFError::AuthRequired { .. } | HFError::Forbidden { .. } => FileError::Gated(model),
            HFError::RevisionNotFound { .. } => FileError::UnknownRevision { model, revision: self.revision.clone() },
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
