//! What a worker's reply says of its own progress and cost: its first token, and its token counts.

mod edit;
mod first_token;
mod member;
mod observer;
mod reported;

pub use self::first_token::has_output;
pub use self::observer::ReplyObserver;
pub use self::reported::{ReportedUsage, Reuse};
