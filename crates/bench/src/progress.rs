//! The progress bar, on standard error if that is a terminal.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// Dropping it clears it.
pub(crate) fn bar(label: String, length: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{prefix} {wide_bar} {pos}/{len}, {eta} left");
    let bar = ProgressBar::new(length as u64).with_style(style.expect("the template is fixed"));
    bar.with_prefix(label).with_finish(ProgressFinish::AndClear)
}
