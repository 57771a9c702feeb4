//! `kvloom bench`.

use std::io::{Write, stdout};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::ensure;
use kvloom_bench::calibration;
use kvloom_bench::load::{self, Api, Sender};
use kvloom_bench::report::Report;
use kvloom_net::BaseUrl;

use crate::cli::values::number;
use crate::tools::client::{ClientFlags, DEFAULT_URL};
use crate::tools::report::{ReportFlags, check_writable, save};
use crate::tools::workload::WorkloadFlags;

#[derive(clap::Args)]
pub(crate) struct Command {
    /// The address of any OpenAI-compatible server
    #[arg(default_value = DEFAULT_URL)]
    url: BaseUrl,
    #[command(flatten)]
    client: ClientFlags,
    /// Play a trace in Mooncake's format, or recorded agent sessions (a .json file, a folder, a .tar or a .tar.xz), in
    /// place of a synthetic workload
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Run no workload: measure one idle worker, and write its speeds for `kvloom simulate --calibration`
    #[arg(long, value_name = "FILE", conflicts_with_all = ["trace", "SyntheticFlags", "requests", "html"])]
    calibrate: Option<PathBuf>,
    /// The API to use
    #[arg(long, default_value = "chat", value_parser = ["chat", "completions"])]
    api: String,
    /// Mark the documents of the rag workload as spans
    #[arg(long)]
    spans: bool,
    /// Let replies end early, for a server that refuses vLLM's `ignore_eos`
    #[arg(long)]
    obey_eos: bool,
    /// A request that takes longer than this counts as an error
    #[arg(long, value_name = "SECONDS", default_value_t = 600.0, value_parser = number(0.001..=86_400.0))]
    timeout: f64,
    /// Seeds the workload's times, lengths and text. Without it, times and lengths are those of seed 0, and the text
    /// is new in each run, so that an earlier run cannot have cached it
    #[arg(long)]
    seed: Option<u64>,
    #[command(flatten)]
    workload: WorkloadFlags,
    #[command(flatten)]
    report: ReportFlags,
}

impl Command {
    pub(crate) async fn run(self) -> anyhow::Result<()> {
        if let Some(path) = &self.calibrate {
            return self.calibrate(path).await;
        }
        let (workload, description) = self.workload.build(self.trace.as_deref(), self.seed.unwrap_or(0))?;
        self.report.prepare()?;
        let run = load::run(&self.sender().await?, &workload, self.seed).await?;
        let notes = vec![format!("Server: {}", self.url), description];
        self.report.write(&Report::new(notes, self.report.targets(), vec![run]))
    }

    async fn calibrate(&self, path: &Path) -> anyhow::Result<()> {
        check_writable(path)?;
        let text = serde_json::to_string_pretty(&calibration::measure(&self.sender().await?).await?)? + "\n";
        save(path, &text)?;
        Ok(stdout().write_all(text.as_bytes())?)
    }

    async fn sender(&self) -> anyhow::Result<Sender> {
        ensure!(self.api == "chat" || !self.spans, "--spans needs --api chat");
        let api = if self.api == "chat" { Api::Chat { spans: self.spans } } else { Api::Completions };
        let (client, model) = self.client.connect(&self.url).await?;
        Ok(Sender { client, model, api, ignore_eos: !self.obey_eos, timeout: Duration::from_secs_f64(self.timeout) })
    }
}
