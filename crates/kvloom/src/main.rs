//! The `kvloom` command: flags and wiring only.
#![forbid(unsafe_code)]

mod cli;
mod disagg;
mod routing;
mod tools;
mod worker;

use std::io::{Write, stdout};
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser};
use clap_complete::Shell;

use crate::cli::telemetry::Server;
use crate::cli::{config_file, examples, go_flags, log};
use crate::disagg::{coordinator, sidecar};
use crate::routing::{epp, route, serve};
use crate::tools::{bench, chat, check, compare, simulate};
use crate::worker::engine;

/// An LLM serving stack that never computes the same token twice.
#[derive(Parser)]
#[command(name = "kvloom", version, after_help = examples::KVLOOM)]
enum Command {
    /// Serve a model on this machine: a router and its engines in one process
    #[command(after_help = examples::SERVE)]
    Serve(Server<serve::Command>),
    /// Run one worker, for a router to send requests to
    #[command(after_help = examples::ENGINE)]
    Engine(Server<engine::Command>),
    /// Route requests to the OpenAI-compatible workers that already hold their prefixes
    #[command(after_help = examples::ROUTE)]
    Route(Server<route::Command>),
    /// Run in front of a decode worker and split requests into prefill and decode, as llm-d's routing sidecar does
    #[command(after_help = examples::SIDECAR)]
    Sidecar(Box<Server<sidecar::Flags>>),
    /// Run each request through encode, prefill and decode workers behind a gateway, as llm-d's coordinator does
    #[command(after_help = examples::COORDINATOR)]
    Coordinator(Server<coordinator::Command>),
    /// Tell Envoy where each request goes: a drop-in for llm-d's endpoint picker
    #[command(after_help = examples::EPP)]
    Epp(Box<Server<epp::Command>>),
    /// Validate the config file of any command, and print the settings that result
    #[command(after_help = examples::CHECK)]
    Check(check::Command),
    /// Talk to a running server from the terminal
    #[command(after_help = examples::CHAT)]
    Chat(chat::Command),
    /// Measure the speed and the accuracy of spans, which reuse documents' KV, on your own cases
    #[command(after_help = examples::COMPARE)]
    Compare(compare::Command),
    /// Put load on any OpenAI-compatible server, and report its latency, throughput and hit rate
    #[command(after_help = examples::BENCH)]
    Bench(Box<bench::Command>),
    /// Run the router in front of simulated workers, to compare policies and to size a fleet
    #[command(after_help = examples::SIMULATE)]
    Simulate(Box<simulate::Command>),
    /// Print a script that completes kvloom's flags in a shell
    #[command(after_help = examples::COMPLETIONS)]
    Completions { shell: Shell },
}

impl Command {
    async fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Serve(server) => server.run("serve", serve::Command::run).await,
            Self::Engine(server) => server.run("engine", engine::Command::run).await,
            Self::Route(server) => server.run("route", route::Command::run).await,
            Self::Sidecar(server) => server.run("sidecar", sidecar::run).await,
            Self::Coordinator(server) => server.run("coordinator", coordinator::Command::run).await,
            Self::Epp(server) => server.run("epp", epp::Command::run).await,
            Self::Check(command) => command.run(&Self::command()),
            Self::Chat(command) => command.run().await,
            Self::Compare(command) => command.run().await,
            Self::Bench(command) => command.run().await,
            Self::Simulate(command) => command.run(),
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Self::command(), "kvloom", &mut script);
                Ok(stdout().write_all(&script)?)
            }
        }
    }
}

fn main() -> ExitCode {
    // A stream takes two sockets, and the usual soft limit is 1,024.
    _ = rlimit::increase_nofile_limit(u64::MAX);
    let arguments = config_file::arguments(Command::command(), go_flags::arguments());
    let flags = arguments.map(|arguments| Command::command().get_matches_from(arguments));
    let log_format = flags.as_ref().map(log::start).unwrap_or_default();
    let outcome = flags.and_then(|flags| {
        let command = Command::from_arg_matches(&flags)?;
        let runtime = tokio::runtime::Runtime::new()?;
        let outcome = runtime.block_on(command.run());
        // A download or a read from the terminal cannot be interrupted, and must not hold up the exit.
        runtime.shutdown_background();
        outcome
    });
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            match log_format {
                log::Format::Text => eprintln!("error: {error:#}"),
                log::Format::Json => tracing::error!("{error:#}"),
            }
            ExitCode::FAILURE
        }
    }
}
