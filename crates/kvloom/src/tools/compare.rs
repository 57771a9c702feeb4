//! `kvloom compare`.

use std::io::{Write, stdout};
use std::path::PathBuf;

use kvloom_api::{KvReuse, ReusePolicy};
use kvloom_bench::reuse::{Case, Comparison};
use kvloom_net::BaseUrl;

use crate::cli::values::named;
use crate::tools::client::{ClientFlags, DEFAULT_URL};

#[derive(clap::Args)]
pub(crate) struct Command {
    /// A file with a line of JSON for each case: {"documents": [...], "question": "...", "answers": [...]}, and
    /// optionally "system" and the "earlier" turns, as [["question", "answer"], ...]
    cases: PathBuf,
    /// The server's address
    #[arg(long, default_value = DEFAULT_URL)]
    url: BaseUrl,
    #[command(flatten)]
    client: ClientFlags,
    /// The policies of span reuse to compare with an exact prefill
    #[arg(long, value_name = "POLICY", value_delimiter = ',', default_value = "auto,prophet,span_aware,none")]
    #[arg(value_parser = named(ReusePolicy::ALL, ReusePolicy::name))]
    policies: Vec<ReusePolicy>,
    /// The share of the documents' tokens that the auto and prophet policies compute again
    #[arg(long, default_value_t = KvReuse::default().ratio)]
    ratio: f64,
    /// The most tokens in a reply
    #[arg(long, value_name = "TOKENS", default_value_t = 24)]
    max_tokens: u32,
    /// Print one JSON object in place of the table
    #[arg(long)]
    json: bool,
}

impl Command {
    pub(crate) async fn run(self) -> anyhow::Result<()> {
        let Self { policies, ratio, max_tokens, .. } = self;
        let cases = Case::read_all(&self.cases)?;
        let (client, model) = self.client.connect(&self.url).await?;
        let report = Comparison { client, model, policies, ratio, max_tokens }.run(&cases).await?;
        let text = if self.json { serde_json::to_string(&report)? + "\n" } else { report.to_string() };
        Ok(stdout().write_all(text.as_bytes())?)
    }
}
