//! The grammar library's errors, as a client is told them.

use crate::error::one_line;

/// The most characters of the library's message that reach a client. It may quote the grammar.
const MESSAGE_CHARS: usize = 300;

pub(super) fn brief(error: impl std::fmt::Display) -> String {
    one_line(error).chars().take(MESSAGE_CHARS).collect()
}
