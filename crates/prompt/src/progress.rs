//! Download progress on stderr: a bar on a terminal, a line for each tenth in a log.

use std::sync::atomic::{AtomicU64, Ordering};

use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};

/// Smaller files arrive too fast for their progress to be worth a line.
const LOGGED_BYTES: u64 = 16 << 20;

pub(crate) struct DownloadBar {
    label: String,
    bar: ProgressBar,
    logged_tenths: AtomicU64,
}

impl DownloadBar {
    pub(crate) fn new(model: &str, file: &str) -> DownloadBar {
        let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes} {bytes_per_sec}, {eta} left")
            .expect("the template is valid");
        let bar = ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear);
        DownloadBar { label: format!("{file} of {model}"), bar, logged_tenths: AtomicU64::new(0) }
    }

    fn advance(&self, done: u64) {
        // Two kinds of event report the same transfer, and either may lag.
        self.bar.set_position(done.max(self.bar.position()));
        if let Some(total) = self.bar.length().filter(|&total| self.bar.is_hidden() && total >= LOGGED_BYTES) {
            let tenths = done * 10 / total;
            if self.logged_tenths.fetch_max(tenths, Ordering::Relaxed) < tenths {
                eprintln!("downloading {}: {}%", self.label, tenths * 10);
            }
        }
    }
}

impl ProgressHandler for DownloadBar {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else { return };
        match event {
            DownloadEvent::Start { total_bytes, .. } => {
                eprintln!("downloading {} ({})", self.label, HumanBytes(*total_bytes));
                self.bar.set_length(*total_bytes);
            }
            DownloadEvent::Progress { files } => files.iter().for_each(|file| self.advance(file.bytes_completed)),
            DownloadEvent::AggregateProgress { bytes_completed, .. } => self.advance(*bytes_completed),
            DownloadEvent::Complete => self.bar.finish_and_clear(),
        }
    }
}
