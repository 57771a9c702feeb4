//! The grammar library's errors, as a client is told them.

use crate::error::one_line;

/// The most characters of the library's message that reach a client. It may quote the grammar.
const MESSAGE_CHARS: usize = 300;

pub(super) fn brief(error: impl std::fmt::Display) -> String {
    one_line(error).chars().take(MESSAGE_CHARS).collect()
}

/// As [`brief`], for a grammar that the client did not write: without the lines that quote it, and the place in it.
pub(super) fn cause(error: impl std::fmt::Display) -> String {
    let error = error.to_string();
    let is_quote = |line: &&str| {
        line.split_once('|').is_some_and(|(margin, _)| margin.chars().all(|c| c == ' ' || c.is_ascii_digit()))
    };
    let lines = error.lines().take_while(|line| !is_quote(line)).collect::<Vec<_>>().join("\n");
    let placed = lines.strip_prefix("at ").and_then(|rest| rest.split_once("): "));
    brief(placed.map_or(&*lines, |(_, message)| message))
}
