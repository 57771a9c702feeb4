//! Everything between a model's name and its token ids, and back to text.
//!
//! [`ModelFiles::fetch`] finds or downloads a model. [`PromptFormat::load`] reads its tokenizer, chat template and end
//! tokens. [`Detokenizer`] and [`StopMatcher`] turn generated tokens into text that is safe to stream.

mod detokenizer;
mod dialect;
mod error;
mod files;
mod format;
mod grammar;
mod hub;
mod marks;
mod progress;
mod sorter;
mod stop;
mod template;
mod tojson;
mod tokenizer;

pub use detokenizer::Detokenizer;
pub use error::{FileError, PromptError};
pub use files::{ModelFiles, read_json};
pub use format::PromptFormat;
pub use grammar::Guide;
pub use hub::Hub;
pub use sorter::{Reasoning, Sorter};
pub use stop::{StopMatcher, StopStrings};
pub use tokenizer::Tokenizer;
