use std::fmt::Display;
use std::path::{Path, PathBuf};

/// Why a model's files cannot be used. Each message is one complete line, so none has a source to append.
#[derive(Debug, thiserror::Error)]
pub enum FileError {
    #[error("model `{0}` is not a folder, a GGUF file or a Hugging Face id (owner/name)")]
    NoSuchFolder(String),
    #[error("model `{model}` has no {file}")]
    Missing { model: String, file: String },
    #[error("model `{model}` has no GGUF file for `{quant}`; it has {}", if others.is_empty() { "none at all" } else { others })]
    NoSuchQuantization { model: String, quant: String, others: String },
    #[error("model `{model}` has only GGUF files: name one as `{model}:QUANT`, where QUANT is one of {others}")]
    OnlyGguf { model: String, others: String },
    #[error(transparent)]
    Gguf(#[from] kvloom_gguf::Error),
    #[error("cannot read {}: {reason}", path.display())]
    Unreadable { path: PathBuf, reason: String },
    #[error("model `{0}` was not found as a folder or on Hugging Face (a private model needs HF_TOKEN)")]
    UnknownId(String),
    #[error("access to model `{0}` was refused: if it is gated, accept its terms on Hugging Face and set HF_TOKEN")]
    Gated(String),
    #[error("{file} of model `{model}` is not in the cache, and HF_HUB_OFFLINE forbids a download")]
    Offline { model: String, file: String },
    #[error("cannot download {file} of model `{model}`: {reason}")]
    Download { model: String, file: String, reason: String },
    #[error("model `{0}` is a folder or a file, which has no revisions: leave out --revision")]
    RevisionOfFolder(String),
    #[error("--revision `{0}` is not the name of a branch, a tag or a commit")]
    BadRevision(String),
    #[error("model `{model}` has no revision `{revision}` on Hugging Face")]
    UnknownRevision { model: String, revision: String },
    #[error(
        "the hub is out of reach, and the cache has several commits of model `{model}`: give --revision one of {commits}"
    )]
    AmbiguousCache { model: String, commits: String },
    /// One of the caller's checks refused the model.
    #[error("{0}")]
    Refused(String),
}

impl FileError {
    pub(crate) fn unreadable(path: &Path, reason: impl Display) -> FileError {
        FileError::Unreadable { path: path.into(), reason: one_line(reason) }
    }
}

pub(crate) fn one_line(text: impl Display) -> String {
    text.to_string().split_whitespace().collect::<Vec<_>>().join(" ")
}

/// Why a client's input cannot be turned into tokens, or back.
#[derive(Debug, thiserror::Error)]
pub enum PromptError {
    #[error("This model has no chat template, so it takes only plain prompts.")]
    NoTemplate,
    #[error("The model's chat template refused the messages: {0}")]
    Template(String),
    #[error("The model's chat template drops the last message, so that it cannot be continued.")]
    CannotContinue,
    #[error("The model's chat template keeps only a part of a span.")]
    CutSpan,
    #[error("The schema or grammar cannot be used: {0}")]
    Grammar(String),
    #[error("The grammars of other requests take all the memory that grammars may have. Try again later.")]
    GrammarsFull,
    #[error("The text cannot be tokenized: {0}")]
    Tokenize(String),
    #[error("The tokens cannot be turned into text: {0}")]
    Detokenize(String),
}
