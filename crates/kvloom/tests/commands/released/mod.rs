//! What each release promised: its interface, and the files that it stored. `tests/data/released` records them. A
//! failure here is a break for users, so fix the code and leave the records alone.

mod interface;
mod stored;

use std::path::{Path, PathBuf};

fn record(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/released/10ba2b6").join(name)
}
