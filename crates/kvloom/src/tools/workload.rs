//! The flags that describe traffic, for `bench` and `simulate`.

use std::path::Path;

use anyhow::ensure;
use kvloom_bench::workload::{
    AgentOptions, Kind, MAX_REQUESTS, MAX_TOKENS, Synthetic, TraceOptions, Wave, Workload, holds_sessions,
};

use crate::cli::values::{named, number, whole};

const COUNT: std::ops::RangeInclusive<u64> = 1..=MAX_REQUESTS as u64;
const LENGTH: std::ops::RangeInclusive<u64> = 1..=MAX_TOKENS as u64;

#[derive(clap::Args)]
#[command(next_help_heading = "Workload")]
pub(crate) struct WorkloadFlags {
    /// How many requests to send [default: 64, or the whole trace]
    #[arg(long, value_name = "N", value_parser = whole::<usize>(COUNT))]
    requests: Option<usize>,
    /// The number of concurrent users, each of whom waits for a reply before sending again [default with agent
    /// sessions: one for each]
    #[arg(long, visible_aliases = ["agents", "users"], value_name = "USERS", conflicts_with = "rate")]
    #[arg(value_parser = whole::<usize>(COUNT))]
    concurrency: Option<usize>,
    /// Multiply the traffic by this many copies of the workload, which share no text
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = whole::<usize>(COUNT))]
    copies: usize,
    /// Vary the load over time, between 1/FACTOR of the workload's own and all of it
    #[arg(long, value_name = "FACTOR", value_parser = number(1.0..=1e6))]
    swing: Option<f64>,
    /// The length of one cycle of --swing
    #[arg(long, value_name = "SECONDS", requires = "swing", default_value_t = 3600.0, value_parser = number(0.001..=1e9))]
    period: f64,
    #[command(flatten)]
    synthetic: SyntheticFlags,
    #[command(flatten)]
    trace: TraceFlags,
    #[command(flatten)]
    agents: AgentFlags,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Without a trace")]
#[group(conflicts_with = "trace")]
struct SyntheticFlags {
    /// The shape of the prompts
    #[arg(long, value_name = "KIND", default_value = "shared-prefix", value_parser = named(Kind::ALL, Kind::name))]
    workload: Kind,
    /// Send this many requests a second, as a Poisson process, however slow the replies are
    #[arg(long, default_value_t = Synthetic::default().rate, value_parser = number(0.001..=1e9))]
    rate: f64,
    /// How many system prompts, or documents, there are
    #[arg(long, value_name = "N", default_value_t = Synthetic::default().shared_texts)]
    #[arg(value_parser = whole::<u64>(COUNT))]
    shared_texts: u64,
    /// The length of each system prompt or document
    #[arg(long, value_name = "TOKENS", default_value_t = Synthetic::default().shared_tokens)]
    #[arg(value_parser = whole::<u32>(0..=MAX_TOKENS.into()))]
    shared_tokens: u32,
    /// The mean length of a question
    #[arg(long, value_name = "TOKENS", default_value_t = Synthetic::default().input_tokens)]
    #[arg(value_parser = whole::<u32>(LENGTH))]
    input_tokens: u32,
    /// The mean length of a reply
    #[arg(long, value_name = "TOKENS", default_value_t = Synthetic::default().output_tokens)]
    #[arg(value_parser = whole::<u32>(LENGTH))]
    output_tokens: u32,
    /// How much the lengths of questions and replies vary around their means, as a fraction
    #[arg(long, value_name = "SHARE", default_value_t = Synthetic::default().spread, value_parser = number(0.0..=1.0))]
    spread: f64,
    /// The turns of a conversation, in multi-turn
    #[arg(long, value_name = "N", default_value_t = Synthetic::default().turns, value_parser = whole::<usize>(1..=4096))]
    turns: usize,
    /// The mean pause between a reply and the next turn, in multi-turn
    #[arg(long, value_name = "SECONDS", default_value_t = Synthetic::default().think_time)]
    #[arg(value_parser = number(0.0..=86_400.0))]
    think_time: f64,
    /// The documents in a prompt, in rag
    #[arg(long, value_name = "N", default_value_t = Synthetic::default().documents)]
    #[arg(value_parser = whole::<usize>(1..=1024))]
    documents: usize,
}

#[derive(clap::Args)]
#[command(next_help_heading = "With a trace")]
#[group(requires = "trace")]
struct TraceFlags {
    /// Divide a trace's timestamps, or the pauses of agent sessions, by this factor
    #[arg(long, value_name = "FACTOR", default_value_t = 1.0, value_parser = number(0.001..=1e9))]
    speedup: f64,
    /// Divide the lengths of prompts and replies by this factor, for a small server
    #[arg(long, value_name = "FACTOR", default_value_t = 1, value_parser = whole::<u32>(LENGTH))]
    shrink: u32,
    /// The tokens that one of a trace's `hash_ids` stands for
    #[arg(long, value_name = "TOKENS", default_value_t = TraceOptions::default().block_tokens)]
    #[arg(value_parser = whole::<u32>(LENGTH))]
    trace_block_tokens: u32,
}

#[derive(clap::Args, Default, PartialEq)]
#[command(next_help_heading = "With agent sessions")]
#[group(requires = "trace")]
struct AgentFlags {
    /// The time at the start of a run that is left out of its figures [default: 400]
    #[arg(long, value_name = "SECONDS", value_parser = number(0.0..=86_400.0))]
    warmup: Option<f64>,
    /// The time for which agents are measured, after the warm-up [default: 1200]
    #[arg(long, value_name = "SECONDS", value_parser = number(0.001..=86_400.0))]
    duration: Option<f64>,
    /// Recorded pauses between a reply and the next request are capped at this time [default: 60]
    #[arg(long, value_name = "SECONDS", value_parser = number(0.0..=86_400.0))]
    max_pause: Option<f64>,
}

impl WorkloadFlags {
    /// With a line that describes it. The command must have an argument called `trace`.
    pub(crate) fn build(&self, trace: Option<&Path>, seed: u64) -> anyhow::Result<(Workload, String)> {
        let (workload, mut line) = match trace.filter(|path| holds_sessions(path)) {
            Some(path) => self.build_agents(path, seed)?,
            None => self.build_requests(trace, seed)?,
        };
        if let Some(Wave { swing, period }) = self.wave() {
            line += &format!("; the load rises to that and falls {swing}-fold every {period} s");
        }
        Ok((workload, line))
    }

    fn wave(&self) -> Option<Wave> {
        self.swing.map(|swing| Wave { swing, period: self.period })
    }

    fn build_requests(&self, trace: Option<&Path>, seed: u64) -> anyhow::Result<(Workload, String)> {
        let Self { requests, concurrency, copies, ref synthetic, .. } = *self;
        let TraceFlags { speedup, shrink, trace_block_tokens: block_tokens } = self.trace;
        ensure!(concurrency.is_none() || speedup == 1.0, "--concurrency cannot be used with --speedup on a trace");
        let (workload, source, pace) = match trace {
            Some(path) => (
                Workload::read_trace(path, TraceOptions { block_tokens, speedup, shrink, requests })?,
                path.file_name().unwrap_or_default().to_string_lossy(),
                format!("at {speedup}× its own pace"),
            ),
            None => (
                synthetic.shape(requests).generate(seed)?,
                synthetic.workload.name().into(),
                format!("at {} a second", synthetic.rate * copies as f64),
            ),
        };
        // Only now, so that a session's file with a syntax error is refused for that.
        ensure!(self.agents == AgentFlags::default(), "--warmup, --duration and --max-pause need agent sessions");
        let mut workload = workload.copied(copies, seed)?.in_closed_loop(concurrency);
        if let Some(wave) = self.wave() {
            workload = workload.in_waves(wave, seed)?;
        }
        let pace = concurrency.map_or(pace, |users| format!("{users} at a time"));
        let line = format!("Workload: {source}, {} requests, {pace}", workload.requests());
        Ok((workload, line))
    }

    fn build_agents(&self, path: &Path, seed: u64) -> anyhow::Result<(Workload, String)> {
        ensure!(self.requests.is_none(), "agent sessions run for --duration, and not for a number of --requests");
        let usual = AgentOptions::default();
        let options = AgentOptions {
            agents: self.concurrency,
            copies: self.copies,
            warmup: self.agents.warmup.unwrap_or(usual.warmup),
            duration: self.agents.duration.unwrap_or(usual.duration),
            max_pause: self.agents.max_pause.unwrap_or(usual.max_pause),
            speedup: self.trace.speedup,
            shrink: self.trace.shrink,
            wave: self.wave(),
        };
        let workload = Workload::read_sessions(path, options, seed)?;
        let (source, agents) = (path.file_name().unwrap_or_default().display(), workload.concurrency().unwrap_or(0));
        let AgentOptions { warmup, duration, .. } = options;
        Ok((workload, format!("Workload: {source}, {agents} agents, for {duration} s after {warmup} s of warm-up")))
    }
}

impl SyntheticFlags {
    fn shape(&self, requests: Option<usize>) -> Synthetic {
        Synthetic {
            kind: self.workload,
            requests: requests.unwrap_or(Synthetic::default().requests),
            rate: self.rate,
            shared_texts: self.shared_texts,
            shared_tokens: self.shared_tokens,
            input_tokens: self.input_tokens,
            output_tokens: self.output_tokens,
            spread: self.spread,
            turns: self.turns,
            think_time: self.think_time,
            documents: self.documents,
        }
    }
}
