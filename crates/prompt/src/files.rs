//! Which files make up a model.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::fmt::Display;
use std::path::{Component, Path, PathBuf};

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::error::one_line;
use crate::hub::Repo;
use crate::{FileError, Hub};

const WEIGHTS: &str = "model.safetensors";
const SHARD_INDEX: &str = "model.safetensors.index.json";

/// The paths of one model's files, all on local disk.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ModelFiles {
    pub config: PathBuf,
    /// One safetensors file, or every shard.
    pub weights: Vec<PathBuf>,
    pub tokenizer: PathBuf,
    pub tokenizer_config: Option<PathBuf>,
    pub generation_config: Option<PathBuf>,
    pub chat_template: Option<PathBuf>,
    /// Present for a model that takes images.
    pub preprocessor_config: Option<PathBuf>,
}

impl ModelFiles {
    /// Finds `model`, a folder or a Hugging Face id, and downloads what the cache lacks. Blocks.
    pub fn fetch(model: &str) -> Result<ModelFiles, FileError> {
        ModelFiles::fetch_checked(model, |_| Ok::<_, Infallible>(()))
    }

    /// As [`ModelFiles::fetch`], but `check` may refuse `config.json` before anything large is downloaded.
    pub fn fetch_checked<T, E: Display>(
        model: &str,
        check: impl Fn(&Path) -> Result<T, E>,
    ) -> Result<ModelFiles, FileError> {
        ModelFiles::fetch_from(&Hub::from_env(), model, check)
    }

    /// As [`ModelFiles::fetch_checked`], with the hub's settings given.
    pub fn fetch_from<T, E: Display>(
        hub: &Hub,
        model: &str,
        check: impl Fn(&Path) -> Result<T, E>,
    ) -> Result<ModelFiles, FileError> {
        let check = |config: &Path| check(config).map(drop).map_err(|error| FileError::Refused(one_line(error)));
        if Path::new(model).is_dir() {
            return Source { model, repo: None }.gather(&check);
        }
        let repo = Repo::new(hub, model).ok_or_else(|| FileError::NoSuchFolder(model.into()))?;
        let source = Source { model, repo: Some(&repo) };
        let files = source.gather(&check)?;
        // A download moves the cache to the hub's newest commit; files of two commits must not be mixed.
        if repo.cached("config.json").as_ref() == Some(&files.config) { Ok(files) } else { source.gather(&check) }
    }
}

/// A hub repository, or else the folder that `model` names.
struct Source<'a> {
    model: &'a str,
    repo: Option<&'a Repo<'a>>,
}

impl Source<'_> {
    fn gather(&self, check: &dyn Fn(&Path) -> Result<(), FileError>) -> Result<ModelFiles, FileError> {
        let config = self.require("config.json")?;
        check(&config)?;
        let tokenizer = self.require("tokenizer.json")?;
        let tokenizer_config = self.optional("tokenizer_config.json")?;
        let generation_config = self.optional("generation_config.json")?;
        let has_template =
            read_settings(tokenizer_config.as_deref())?.get("chat_template").is_some_and(|t| !t.is_null());
        // A cache that another tool filled cannot say whether this file exists, so ask only when it is needed.
        let jinja = "chat_template.jinja";
        let chat_template = if has_template { self.local(jinja) } else { self.optional(jinja)? };
        let has_vision = read_json::<Value>(&config).is_ok_and(|config| config["vision_config"].is_object());
        let preprocessor_config = has_vision.then(|| self.require("preprocessor_config.json")).transpose()?;
        Ok(ModelFiles {
            config,
            weights: self.weights()?,
            tokenizer,
            tokenizer_config,
            generation_config,
            chat_template,
            preprocessor_config,
        })
    }

    fn weights(&self) -> Result<Vec<PathBuf>, FileError> {
        let sharded = self.local(WEIGHTS).is_none() && self.local(SHARD_INDEX).is_some();
        if !sharded && let Some(file) = self.find(WEIGHTS)? {
            return Ok(vec![file]);
        }
        let index = self.find(SHARD_INDEX)?.ok_or_else(|| self.missing(WEIGHTS))?;
        shard_names(&index)?.iter().map(|name| self.require(name)).collect()
    }

    fn local(&self, name: &str) -> Option<PathBuf> {
        match self.repo {
            Some(repo) => repo.cached(name),
            None => Some(Path::new(self.model).join(name)).filter(|path| path.is_file()),
        }
    }

    /// `None` means that the model has no such file.
    fn find(&self, name: &str) -> Result<Option<PathBuf>, FileError> {
        self.repo.map_or_else(|| Ok(self.local(name)), |repo| repo.find(name))
    }

    fn require(&self, name: &str) -> Result<PathBuf, FileError> {
        self.find(name)?.ok_or_else(|| self.missing(name))
    }

    /// A model whose weights are cached starts without the hub, even if a file may be missing.
    fn optional(&self, name: &str) -> Result<Option<PathBuf>, FileError> {
        self.find(name).or_else(|error| {
            if self.local(WEIGHTS).or_else(|| self.local(SHARD_INDEX)).is_none() {
                return Err(error);
            }
            eprintln!("warning: {error}; starting without it");
            Ok(None)
        })
    }

    fn missing(&self, file: &str) -> FileError {
        FileError::Missing { model: self.model.into(), file: file.into() }
    }
}

fn shard_names(index: &Path) -> Result<BTreeSet<String>, FileError> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let names: BTreeSet<_> = read_json::<Index>(index)?.weight_map.into_values().collect();
    let is_inside = |name: &String| Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
    match names.iter().find(|name| !is_inside(name)) {
        Some(name) => Err(FileError::unreadable(index, format!("the shard {name:?} is outside the model's folder"))),
        None if names.is_empty() => Err(FileError::unreadable(index, "it lists no shards")),
        None => Ok(names),
    }
}

pub(crate) fn read_text(path: &Path) -> Result<String, FileError> {
    let mut text = std::fs::read_to_string(path).map_err(|error| FileError::unreadable(path, error))?;
    if text.starts_with('\u{feff}') {
        text.remove(0);
    }
    Ok(text)
}

/// Reads one of a model's JSON files.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T, FileError> {
    serde_json::from_str(&read_text(path)?).map_err(|error| {
        let fault = if error.is_eof() { "the file is truncated" } else { "the file is not valid" };
        FileError::unreadable(path, format!("{fault} ({error})"))
    })
}

/// An absent file has no settings.
pub(crate) fn read_settings(path: Option<&Path>) -> Result<Value, FileError> {
    path.map_or(Ok(Value::Null), read_json)
}
