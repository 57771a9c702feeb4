//! How the disk tier's folders and files are named.

/// Starts the name of each model's folder. Nothing outside such folders is counted or deleted.
pub(super) const FOLDER_PREFIX: &str = "kvloom-v";
pub(super) const BLOCK_EXTENSION: &str = "kv";
pub(super) const UNFINISHED_EXTENSION: &str = "tmp";
