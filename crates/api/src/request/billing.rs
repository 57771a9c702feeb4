//! A line that some clients put at the start of a system text and change in every request. In the prompt, it would make
//! every prefix miss the cache.

const LINE_START: &str = "x-anthropic-billing-header";

/// A system text without its first line, if that is a billing line.
pub fn without_billing_line(text: &str) -> &str {
    if text.starts_with(LINE_START) { text.split_once('\n').map_or("", |(_, rest)| rest) } else { text }
}

/// As [`without_billing_line`], for the inside of a JSON string that has not been decoded.
pub fn without_billing_line_escaped(text: &str) -> &str {
    let Some(mut rest) = text.strip_prefix(LINE_START) else { return text };
    while let Some((_, escape)) = rest.split_once('\\') {
        if let Some(after) = ["n", "u000a", "u000A"].iter().find_map(|newline| escape.strip_prefix(newline)) {
            return after;
        }
        rest = escape.strip_prefix('\\').unwrap_or(escape);
    }
    ""
}
