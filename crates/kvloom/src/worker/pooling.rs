//! Loading a model that embeds or reranks.

use std::path::Path;
use std::sync::Arc;

use kvloom_model::{Isa, Pool, PoolingConfig, PoolingModel};
use kvloom_prompt::{EncoderTokenizer, Hub, ModelFiles};

pub(crate) struct LoadedPooler {
    pub(crate) model: Arc<PoolingModel>,
    pub(crate) tokenizer: EncoderTokenizer,
}

impl LoadedPooler {
    /// `path` is the `config.json` of `model`. Blocks.
    pub(crate) fn config(hub: &Hub, model: &str, path: &Path) -> anyhow::Result<PoolingConfig> {
        PoolingConfig::read(path, |name| Ok(ModelFiles::fetch_another(hub, model, name)?))
    }

    /// Blocks.
    pub(crate) fn load(hub: &Hub, model: &str, files: &ModelFiles, isa: Isa) -> anyhow::Result<Self> {
        let config = Self::config(hub, model, &files.config)?;
        let tokenizer = EncoderTokenizer::load(&files.tokenizer, config.lowercases)?;
        Ok(Self {
            model: Arc::new(PoolingModel::load(config, &files.weights, isa, Pool::default_threads())?),
            tokenizer,
        })
    }
}
