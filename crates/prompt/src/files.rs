//! Which files make up a model.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::fmt::Display;
use std::path::{Component, Path, PathBuf};

use serde::Deserialize;
use serde_json::Value;

use crate::error::one_line;
use crate::gguf::{choose, quantizations};
use crate::hub::Repo;
use crate::settings::{read_json, read_settings};
use crate::{FileError, Hub};

const WEIGHTS: &str = "model.safetensors";
const SHARD_INDEX: &str = "model.safetensors.index.json";

/// The paths of one model's files, all on local disk. A GGUF file is its own config, tokenizer and tokenizer config.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ModelFiles {
    pub config: PathBuf,
    /// One file, or every shard.
    pub weights: Vec<PathBuf>,
    pub tokenizer: PathBuf,
    pub tokenizer_config: Option<PathBuf>,
    pub generation_config: Option<PathBuf>,
    /// Older checkpoints name `bos_token` and its like here.
    pub special_tokens_map: Option<PathBuf>,
    /// A Jinja file, or a JSON file with a `chat_template`. It wins over the template in `tokenizer_config`.
    pub chat_template: Option<PathBuf>,
    /// A Jinja file for conversations that offer tools.
    pub tool_use_template: Option<PathBuf>,
    /// How a multimodal checkpoint prepares images.
    pub preprocessor_config: Option<PathBuf>,
}

/// Lets the caller refuse a model before the next, larger files are downloaded.
pub struct Checks<'a, E> {
    /// Sees `config.json` before any other file is asked for, or else a GGUF file.
    pub config: &'a dyn Fn(&Path) -> Result<(), E>,
    /// Sees every file but the weights, if those must be downloaded.
    pub before_weights: &'a dyn Fn(&ModelFiles) -> Result<(), E>,
}

impl ModelFiles {
    /// Finds `model`, and downloads what the cache lacks. It is a folder, a Hugging Face id, a GGUF file, or one of the
    /// first two and `:QUANT`. Blocks.
    pub fn fetch(model: &str) -> Result<ModelFiles, FileError> {
        let checks = Checks::<Infallible> { config: &|_| Ok(()), before_weights: &|_| Ok(()) };
        ModelFiles::fetch_from(&Hub::from_env(), model, &checks)
    }

    /// As [`ModelFiles::fetch`], with the hub's settings given.
    pub fn fetch_from<E: Display>(hub: &Hub, model: &str, checks: &Checks<E>) -> Result<ModelFiles, FileError> {
        let (model, quant) = match model.rsplit_once(':') {
            Some((name, quant)) if !Path::new(model).exists() => (name, Some(quant)),
            _ => (model, None),
        };
        let path = Path::new(model);
        if path.exists() || quant.is_none() && kvloom_gguf::is_gguf(path) {
            return match hub.revision {
                Some(_) => Err(FileError::RevisionOfFolder(model.into())),
                None if path.is_dir() => Source { model, repo: None }.gather(quant, checks),
                None => ModelFiles::of_gguf(path, checks),
            };
        }
        let gather = |repo: &Repo| Source { model, repo: Some(repo) }.gather(quant, checks);
        let repo = Repo::new(hub, model)?;
        match gather(&repo) {
            // A download moves the cache to the hub's newest commit; files of two commits must not be mixed.
            Ok(files) if quant.is_none() && repo.cached("config.json").as_ref() != Some(&files.config) => gather(&repo),
            Err(error @ (FileError::Offline { .. } | FileError::Download { .. })) => {
                gather(&repo.only_snapshot()?.ok_or(error)?)
            }
            result => result,
        }
    }

    /// Finds one more file of `model`, a folder or a Hugging Face id. `None` if it has none of that name. Blocks.
    pub fn fetch_another(hub: &Hub, model: &str, name: &str) -> Result<Option<PathBuf>, FileError> {
        let repo = (!Path::new(model).exists()).then(|| Repo::new(hub, model)).transpose()?;
        if is_inside(name) { Source { model, repo: repo.as_ref() }.find(name) } else { Ok(None) }
    }

    /// `path` is any part of the model.
    fn of_gguf<E: Display>(path: &Path, checks: &Checks<E>) -> Result<ModelFiles, FileError> {
        let weights: Vec<_> = kvloom_gguf::read_parts(path)?.into_iter().map(|(path, _)| path).collect();
        let config = weights[0].clone();
        (checks.config)(&config).map_err(refused)?;
        let (generation_config, special_tokens_map, chat_template, tool_use_template, preprocessor_config) =
            Default::default();
        let (tokenizer, tokenizer_config) = (config.clone(), Some(config.clone()));
        Ok(ModelFiles {
            config,
            weights,
            tokenizer,
            tokenizer_config,
            generation_config,
            special_tokens_map,
            chat_template,
            tool_use_template,
            preprocessor_config,
        })
    }

    /// With `path`, if there is one, in place of all the model's own templates.
    pub fn with_chat_template(self, path: Option<PathBuf>) -> ModelFiles {
        if path.is_some() { ModelFiles { chat_template: path, tool_use_template: None, ..self } } else { self }
    }
}

/// A hub repository, or else the folder that `model` names.
struct Source<'a> {
    model: &'a str,
    repo: Option<&'a Repo<'a>>,
}

impl Source<'_> {
    fn gather<E: Display>(&self, quant: Option<&str>, checks: &Checks<E>) -> Result<ModelFiles, FileError> {
        if let Some(quant) = quant {
            return ModelFiles::of_gguf(&self.gguf(quant)?, checks);
        }
        let config = self.require("config.json").map_err(|error| self.or_only_gguf(error))?;
        (checks.config)(&config).map_err(refused)?;
        let tokenizer = self.require("tokenizer.json")?;
        let tokenizer_config = self.optional("tokenizer_config.json")?;
        let is_multimodal = read_json::<Value>(&config).is_ok_and(|config| config["vision_config"].is_object());
        let mut files = ModelFiles {
            config,
            weights: Vec::new(),
            tokenizer,
            generation_config: self.optional("generation_config.json")?,
            special_tokens_map: self.local("special_tokens_map.json"),
            chat_template: self.chat_template(tokenizer_config.as_deref(), is_multimodal)?,
            tool_use_template: self.local("additional_chat_templates/tool_use.jinja"),
            preprocessor_config: if is_multimodal { self.optional("preprocessor_config.json")? } else { None },
            tokenizer_config,
        };
        if self.repo.is_some() && !self.has_weights() {
            (checks.before_weights)(&files).map_err(refused)?;
        }
        files.weights = self.weights()?;
        Ok(files)
    }

    /// The first part of the GGUF model that `quant` names, once all its parts are on disk.
    fn gguf(&self, quant: &str) -> Result<PathBuf, FileError> {
        let on_disk =
            choose(&self.local_names(), quant).filter(|parts| parts.iter().all(|part| self.local(part).is_some()));
        let parts = on_disk.map_or_else(|| self.choose_among_all(quant), Ok)?;
        Ok(parts.iter().map(|part| self.require(part)).collect::<Result<Vec<_>, _>>()?.remove(0))
    }

    fn choose_among_all(&self, quant: &str) -> Result<Vec<String>, FileError> {
        let names = self.names(quant)?;
        let others = || quantizations(&names).join(", ");
        choose(&names, quant).ok_or_else(|| FileError::NoSuchQuantization {
            model: self.model.into(),
            quant: quant.into(),
            others: others(),
        })
    }

    /// Says so if the config is missing because the model comes as GGUF files.
    fn or_only_gguf(&self, error: FileError) -> FileError {
        let is_absent =
            matches!(error, FileError::Missing { .. } | FileError::UnknownId(_) | FileError::UnknownRevision { .. });
        let others = is_absent.then(|| self.names("GGUF").ok()).flatten().map(|names| quantizations(&names).join(", "));
        others
            .filter(|others| !others.is_empty())
            .map_or(error, |others| FileError::OnlyGguf { model: self.model.into(), others })
    }

    /// The names of all the model's files, which are needed for want of `sought`.
    fn names(&self, sought: &str) -> Result<Vec<String>, FileError> {
        self.repo.map_or_else(
            || Ok(self.local_names()),
            |repo| repo.list(sought).map(|names| names.into_iter().filter(|name| is_inside(name)).collect()),
        )
    }

    /// Those that are on disk, in the folder or one level below it.
    fn local_names(&self) -> Vec<String> {
        let Some(root) = self.repo.map_or(Some(self.model.into()), Repo::snapshot) else { return Vec::new() };
        let list =
            |folder: PathBuf| std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
        let paths = list(root.clone()).flat_map(|path| list(path.clone()).chain([path]));
        paths.filter_map(|path| Some(path.strip_prefix(&root).ok()?.to_str()?.into())).collect()
    }

    /// A cache that another tool filled cannot say whether these files exist, so the hub is asked only for want of one.
    fn chat_template(
        &self,
        tokenizer_config: Option<&Path>,
        is_multimodal: bool,
    ) -> Result<Option<PathBuf>, FileError> {
        const JINJA: &str = "chat_template.jinja";
        if !read_settings(tokenizer_config)?["chat_template"].is_null() {
            return Ok(self.local(JINJA));
        }
        match self.optional(JINJA)? {
            None if is_multimodal => self.optional("chat_template.json"),
            found => Ok(found),
        }
    }

    fn has_weights(&self) -> bool {
        let shards = || shard_names(&self.local(SHARD_INDEX)?).ok();
        self.local(WEIGHTS).is_some()
            || shards().is_some_and(|names| names.iter().all(|name| self.local(name).is_some()))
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

fn refused(error: impl Display) -> FileError {
    FileError::Refused(one_line(format_args!("{error:#}")))
}

fn is_inside(name: &str) -> bool {
    Path::new(name).components().all(|part| matches!(part, Component::Normal(_)))
}

fn shard_names(index: &Path) -> Result<BTreeSet<String>, FileError> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let names: BTreeSet<_> = read_json::<Index>(index)?.weight_map.into_values().collect();
    match names.iter().find(|name| !is_inside(name)) {
        Some(name) => Err(FileError::unreadable(index, format!("the shard {name:?} is outside the model's folder"))),
        None if names.is_empty() => Err(FileError::unreadable(index, "it lists no shards")),
        None => Ok(names),
    }
}
