//! A request's images: `download` gets their files, `place` gives them their tokens, and `supply` finds or makes the
//! embeddings of those whose KV is not cached.

mod download;
mod file;
mod place;
mod supply;
mod vision;

use std::fmt::Display;

use kvloom_api::ApiError;

pub(crate) use self::download::download;
pub(crate) use self::place::{PlannedImage, place};
pub(crate) use self::supply::{Need, offers, supply};
pub use self::vision::{TileMismatch, Vision};

/// Words the errors about one request's images.
#[derive(Clone, Copy)]
struct Blame<'a> {
    param: &'a str,
    images: usize,
}

impl Blame<'_> {
    /// A lone image gets no number: a proxy may have taken it from among the client's.
    fn on(self, index: usize, fault: impl Display) -> ApiError {
        let image = if self.images == 1 { "An image".into() } else { format!("Image {}", index + 1) };
        ApiError::bad_value(self.param, format!("{image} cannot be used: {fault}."))
    }
}
