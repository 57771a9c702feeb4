//! Everything between a model's name and its token ids, and back to text.
//!
//! [`ModelFiles::fetch`] finds or downloads a model. [`PromptFormat::load`] reads its tokenizer, chat template and end
//! tokens. [`Detokenizer`] and [`StopMatcher`] turn generated tokens into text that is safe to stream.

mod calls;
mod detokenizer;
mod error;
mod files;
mod format;
mod gguf;
mod grammar;
mod hub;
mod next_turn;
mod progress;
mod reply;
mod settings;
mod stop;
mod template;
mod tokenizer;

pub use detokenizer::Detokenizer;
pub use error::{FileError, PromptError};
pub use files::{Checks, ModelFiles};
pub use format::PromptFormat;
pub use grammar::Guide;
pub use hub::Hub;
pub use reply::{CallSpelling, Forms, Reasoning, Sorter, Steering};
pub use settings::read_json;
pub use stop::{StopMatcher, StopStrings};
pub use tokenizer::{EncoderTokenizer, Segment, Tokenizer};
