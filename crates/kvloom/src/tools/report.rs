//! The flags of what `bench` and `simulate` write.

use std::fs::{self, OpenOptions};
use std::io::{Write, stdout};
use std::path::{Path, PathBuf};

use anyhow::Context;
use kvloom_bench::report::Report;
use kvloom_bench::run::Targets;

use crate::cli::values::number;

#[derive(clap::Args)]
#[command(next_help_heading = "Report")]
pub(crate) struct ReportFlags {
    /// The target for the time to first token. Requests that meet both targets count toward goodput
    #[arg(long, value_name = "SECONDS", default_value_t = 5.0, value_parser = number(0.0..=86_400.0))]
    ttft_target: f64,
    /// The target for a reply's mean time per output token
    #[arg(long, value_name = "SECONDS", default_value_t = 0.1, value_parser = number(0.0..=86_400.0))]
    tpot_target: f64,
    /// Print one JSON object in place of the table
    #[arg(long)]
    json: bool,
    /// Also write a self-contained HTML page with plots
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

impl ReportFlags {
    pub(crate) fn targets(&self) -> Targets {
        Targets { ttft_target_s: self.ttft_target, tpot_target_s: self.tpot_target }
    }

    pub(crate) fn prepare(&self) -> anyhow::Result<()> {
        self.html.as_deref().map_or(Ok(()), check_writable)
    }

    pub(crate) fn write(&self, report: &Report) -> anyhow::Result<()> {
        let text = if self.json { serde_json::to_string(&report.json())? + "\n" } else { report.to_string() };
        let saved = self.html.as_deref().map_or(Ok(()), |path| save(path, &report.html()?));
        stdout().write_all(text.as_bytes())?;
        saved
    }
}

/// Before a long run, so that its result is not lost. It leaves what is there.
pub(crate) fn check_writable(path: &Path) -> anyhow::Result<()> {
    let existed = path.exists();
    OpenOptions::new().append(true).create(true).open(path).with_context(|| cannot_write(path))?;
    Ok(if existed { Ok(()) } else { fs::remove_file(path) }?)
}

pub(crate) fn save(path: &Path, text: &str) -> anyhow::Result<()> {
    fs::write(path, text).with_context(|| cannot_write(path))
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}
