//! Everything between a model's name and its token ids, and back to text.
//!
//! [`ModelFiles::fetch`] finds or downloads a model. [`PromptFormat::load`] reads its tokenizer, chat template and end
//! tokens. [`Detokenizer`] and [`StopMatcher`] turn generated tokens into text that is safe to stream.

mod detokenizer;
mod error;
mod files;
mod format;
mod hub;
mod marks;
mod progress;
mod stop;
mod template;
mod tojson;
mod tokenizer;

pub use detokenizer::Detokenizer;
pub use error::{FileError, PromptError};
pub use files::{ModelFiles, read_json};
pub use format::PromptFormat;
pub use hub::Hub;
pub use stop::{StopMatcher, StopStrings};
pub use tokenizer::Tokenizer;
