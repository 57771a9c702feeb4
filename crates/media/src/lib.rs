//! Images on their way from a URL to an encoder's tiles. It knows no API and no model.
//!
//! [`Fetcher`] and [`inline`] get a file's bytes, [`measure`] and [`decode`] read them, and [`Tiling`] cuts the result.
#![forbid(unsafe_code)]

mod decode;
mod fetch;
pub mod inline;
mod reach;
mod tiling;

pub use decode::{ImageError, MAX_PIXELS, Size, decode, measure};
pub use fetch::{Download, FetchError, FetchRules, Fetcher};
pub use reach::Reach;
pub use tiling::{Grid, Tiling, TilingOptions};
