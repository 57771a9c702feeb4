//! What each endpoint's cache holds: guessed from the prompts that it was sent, or known from its KV events.

pub(crate) mod approximate;
pub(crate) mod directory;
pub(crate) mod miss;
pub(crate) mod packed;
pub(crate) mod precise;
pub(crate) mod prompt;
pub(crate) mod recency;
