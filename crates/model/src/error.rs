use std::io;
use std::path::PathBuf;

/// Why a model cannot be loaded. Each is one line that names the cause.
#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error("cannot read {path}: {cause}")]
    Unreadable { path: PathBuf, cause: io::Error },
    #[error("{path} is truncated: it has {found} bytes and needs {needed}")]
    Truncated { path: PathBuf, found: u64, needed: u64 },
    #[error("{path} is invalid: {cause}")]
    Invalid { path: PathBuf, cause: String },
    #[error(transparent)]
    Gguf(#[from] kvloom_gguf::Error),
    #[error("unsupported architecture {0:?}: the engine runs {list} and SmolVLM, and embeds and reranks with BERT, RoBERTa and XLM-RoBERTa", list = crate::families::Family::list())]
    Architecture(String),
    #[error("unsupported model: {0}")]
    Unsupported(String),
    #[error("the weights do not match the model's settings: {0}")]
    Mismatch(String),
    #[error("cannot load the weights: {0}")]
    Load(io::Error),
}
