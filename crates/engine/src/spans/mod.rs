//! Reusing a document's KV at any position.
//!
//! A span's KV is computed alone, after one start token, and cached under its own content. A request copies it into
//! blocks of its own, turning the keys to the new position, and then *repairs* the copy by recomputing some tokens in
//! their real context. The result depends on the request alone, never on what was cached.

mod chains;
mod fusion;
mod repair;

use std::ops::Range;

pub(crate) use self::fusion::Fusion;
pub use self::repair::{Prophet, Repair};

/// Tokens before a span while it is computed. The first token of a text draws attention that is meant for nothing in
/// particular, and a span's own first token should not be the one.
const ANCHOR_TOKENS: usize = 1;

/// The parts of a prompt whose KV may be approximate.
#[derive(Clone, Debug, PartialEq)]
pub struct Spans {
    /// Ascending, disjoint and not empty, as is the list.
    pub ranges: Vec<Range<usize>>,
    pub repair: Repair,
    /// Whether to look for [`crate::Request::repaired_chain`], which another engine has computed for this very request.
    pub imported: bool,
}
