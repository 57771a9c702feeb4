//! The flags that name a model and say how it is computed, and loading it.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use kvloom_engine::{Draft, EngineConfig};
use kvloom_model::{Arithmetic, CpuModel, Isa, ModelConfig, Pool, PoolingConfig, Precision};
use kvloom_prompt::{Checks, Hub, ModelFiles, PromptFormat};
use tokio::task::spawn_blocking;

use crate::worker::images::{ImageFlags, Sight, read_image_settings};
use crate::worker::memory::FreeMemory;
use crate::worker::pooling::LoadedPooler;
use crate::worker::speculation::DraftFlags;

#[derive(Clone, clap::Args)]
pub(crate) struct ModelFlags {
    /// A Hugging Face id, a folder, a GGUF file, or REPO:QUANT for a GGUF file on Hugging Face
    #[arg(default_value = "HuggingFaceTB/SmolLM2-360M-Instruct", help_heading = None)]
    pub(crate) model: String,
    /// The branch, tag or commit of the model on Hugging Face [default: main]
    #[arg(long, value_name = "REVISION")]
    revision: Option<String>,
    /// A Jinja chat template to use in place of the model's own
    #[arg(long, value_name = "FILE")]
    chat_template: Option<PathBuf>,
    /// The vector instructions to use: auto, avx512-bf16, avx512-vnni, avx512, avx2-vnni, avx2, neon or portable
    #[arg(long, value_name = "NAME", default_value = "auto")]
    pub(crate) kernels: Isa,
    /// Hold the weights as integers: int8 takes half the memory and int4 under a third, and decoding is that much faster
    #[arg(long, value_name = "METHOD")]
    #[arg(value_parser = PossibleValuesParser::new(["int8", "int4"]).try_map(|name| name.parse::<Precision>()))]
    quantization: Option<Precision>,
    /// Where int4 weights are kept for the next start; an empty name keeps none [default: ~/.cache/kvloom/weights]
    #[arg(long, value_name = "FOLDER", env = "KVLOOM_WEIGHT_CACHE_DIR")]
    weight_cache_dir: Option<String>,
    /// How keys and values are stored: int8 holds twice the tokens, and decodes faster after a long prompt
    #[arg(long, value_name = "TYPE", default_value = "auto", value_parser = ["auto", "int8"])]
    kv_cache_dtype: String,
}

pub(crate) enum AnyModel {
    Generator(Loaded),
    Pooler(Box<LoadedPooler>),
}

/// A model that generates text, and all that goes with it.
pub(crate) struct Loaded {
    pub(crate) model: Arc<CpuModel>,
    pub(crate) prompts: Arc<PromptFormat>,
    pub(crate) sight: Option<Sight>,
    pub(crate) draft: Option<Draft>,
    /// What is left beside the weights.
    pub(crate) memory: FreeMemory,
}

/// What the other flags ask of a model.
#[derive(Clone)]
pub(crate) struct Needs {
    pub(crate) engine: EngineConfig,
    pub(crate) auto_spans: bool,
    pub(crate) images: ImageFlags,
    pub(crate) draft: Option<DraftFlags>,
}

impl ModelFlags {
    /// These flags for another model. The revision names a commit of the first, and the template is for the first that
    /// generates, unless that is `still_to_come`.
    pub(crate) fn for_another(&self, model: &str, still_to_come: bool) -> Self {
        let chat_template = self.chat_template.clone().filter(|_| still_to_come);
        Self { model: model.into(), revision: None, chat_template, ..self.clone() }
    }

    pub(crate) async fn load(&self, needs: Needs) -> anyhow::Result<AnyModel> {
        let (flags, theirs) = (self.clone(), needs.clone());
        let files = spawn_blocking(move || flags.fetch(&theirs)).await??;
        if PoolingConfig::describes(&files.config) {
            let (hub, model, isa) = (self.hub(), self.model.clone(), self.kernels);
            let loaded = spawn_blocking(move || LoadedPooler::load(&hub, &model, &files, isa)).await??;
            return Ok(AnyModel::Pooler(Box::new(loaded)));
        }
        self.load_generator(files, needs).await.map(AnyModel::Generator)
    }

    /// Reads the weights and the tokenizers side by side.
    async fn load_generator(&self, files: ModelFiles, needs: Needs) -> anyhow::Result<Loaded> {
        let (flags, theirs) = (self.clone(), needs.clone());
        let (found, draft, memory) = spawn_blocking(move || flags.find_all(files, &theirs)).await??;
        let (files, draft_files) = (found.files.clone(), draft.as_ref().map(|draft| draft.files.clone()));
        let prompts = spawn_blocking(move || {
            let prompts = PromptFormat::load(&files)?;
            draft_files.map_or(Ok(()), |files| check_tokens(&prompts, &files))?;
            anyhow::Ok(prompts)
        });
        let (files, isa, cache) = (found.files.clone(), self.kernels, self.weight_cache());
        let sight = spawn_blocking(move || needs.images.load(&files, isa));
        let models = spawn_blocking(move || {
            let draft = draft.map(|draft| draft.load(cache.as_deref()).context(DRAFT)).transpose()?;
            anyhow::Ok((found.load(cache.as_deref())?, draft))
        });
        // The tokenizer is ready first, so a fault in it or in the template shows at once.
        let prompts = Arc::new(prompts.await??);
        let (model, draft) = models.await??;
        let draft = draft.zip(needs.draft).map(|(model, flags)| Draft { model, tokens: flags.tokens });
        Ok(Loaded { model, prompts, sight: sight.await??, draft, memory })
    }

    fn weight_cache(&self) -> Option<PathBuf> {
        match self.weight_cache_dir.as_deref() {
            Some(folder) => Some(folder).filter(|folder| !folder.is_empty()).map(Into::into),
            None => dirs::cache_dir().map(|folder| folder.join("kvloom/weights")),
        }
    }

    fn hub(&self) -> Hub {
        Hub { revision: self.revision.clone(), ..Hub::from_env() }
    }

    /// Whatever can be refused without the weights is refused before they are downloaded.
    fn fetch(&self, needs: &Needs) -> anyhow::Result<ModelFiles> {
        let (precision, memory) = (self.quantization.unwrap_or_default(), FreeMemory::now());
        let check_config = |path: &Path| {
            if PoolingConfig::describes(path) {
                return LoadedPooler::config(&self.hub(), &self.model, path).map(drop);
            }
            let model = ModelConfig::read(path)?.for_context(needs.engine.max_model_len);
            ensure!(
                !(needs.auto_spans && model.has_recurrent_layers()),
                "--auto-spans cannot be used: this model has recurrent layers, whose state cannot be moved to another position"
            );
            needs.engine.check(model.max_positions)?;
            model.check_precision(precision)?;
            memory.after(&model, precision).map(drop)
        };
        let before_weights = |files: &ModelFiles| {
            if PoolingConfig::describes(&files.config) {
                return Ok(());
            }
            PromptFormat::load(&files.clone().with_chat_template(self.chat_template.clone()))?;
            read_image_settings(files).map(drop)
        };
        let checks = Checks { config: &check_config, before_weights: &before_weights };
        Ok(ModelFiles::fetch_from(&self.hub(), &self.model, &checks)?)
    }

    /// Finds the draft of the model that has these `files`, and the memory that both leave.
    fn find_all(&self, files: ModelFiles, needs: &Needs) -> anyhow::Result<(Found, Option<Found>, FreeMemory)> {
        let (precision, memory) = (self.quantization.unwrap_or_default(), FreeMemory::now());
        let config = ModelConfig::read(&files.config)?.for_context(needs.engine.max_model_len);
        let arithmetic = Arithmetic { isa: self.kernels, precision, int8_kv: self.kv_cache_dtype == "int8" };
        let mut memory = memory.after(&config, precision)?;
        let draft =
            needs.draft.as_ref().map(|draft| find_draft(draft, arithmetic, needs).context(DRAFT)).transpose()?;
        if let Some(draft) = &draft {
            memory = memory.after(&draft.config, draft.arithmetic.precision).context(DRAFT)?;
        }
        Ok((Found { files: files.with_chat_template(self.chat_template.clone()), config, arithmetic }, draft, memory))
    }
}

const DRAFT: &str = "the draft model of --speculative-config cannot be used";

/// A model whose files are on disk.
struct Found {
    files: ModelFiles,
    config: ModelConfig,
    arithmetic: Arithmetic,
}

impl Found {
    fn load(self, cache: Option<&Path>) -> anyhow::Result<Arc<CpuModel>> {
        let Self { files, config, arithmetic } = self;
        Ok(Arc::new(CpuModel::load_through(cache, config, &files.weights, arithmetic, Pool::default_threads())?))
    }
}

/// A draft runs in int8 unless it is told otherwise, which costs few right guesses and halves its time.
fn find_draft(flags: &DraftFlags, arithmetic: Arithmetic, needs: &Needs) -> anyhow::Result<Found> {
    let hub = Hub { revision: flags.revision.clone(), ..Hub::from_env() };
    let checks = Checks { config: &|path| ModelConfig::read(path).map(drop), before_weights: &|_| Ok(()) };
    let files = ModelFiles::fetch_from(&hub, &flags.model, &checks)?;
    let config = ModelConfig::read(&files.config)?.for_context(needs.engine.max_model_len);
    let precision = flags.precision.unwrap_or(if config.is_quantized() { Precision::Bf16 } else { Precision::Int8 });
    Ok(Found { files, config, arithmetic: Arithmetic { precision, ..arithmetic } })
}

/// A few tokens may differ, as those that a family's larger models add do.
fn check_tokens(prompts: &PromptFormat, draft: &ModelFiles) -> anyhow::Result<()> {
    let share = prompts.tokenizer().share_in_common(PromptFormat::load(draft).context(DRAFT)?.tokenizer());
    ensure!(share > 0.95, "{DRAFT}: it has another tokenizer, in which {:.0}% of the ids mean the same", 100.0 * share);
    Ok(())
}
