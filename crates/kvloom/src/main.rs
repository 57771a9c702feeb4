//! The `kvloom` command: flags and wiring only.
#![forbid(unsafe_code)]

mod chat;
mod check;
mod client;
mod compare;
mod config_file;
mod coordinator;
mod engine;
mod epp;
mod go_flags;
mod images;
mod kv;
mod listen;
mod log;
mod pool;
mod publish;
mod ranks;
mod route;
mod serve;
mod sidecar;
mod speculation;
mod subscribe;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};

/// An LLM serving stack that never computes the same token twice.
#[derive(Parser)]
#[command(name = "kvloom", version)]
enum Command {
    /// Serve a model on this machine: a router and its engines in one process
    Serve(serve::Command),
    /// Run one worker, for a router to send requests to
    Engine(engine::Command),
    /// Route requests to the OpenAI-compatible workers that already hold their prefixes
    Route(route::Command),
    /// Stand beside a decode worker and split its requests, as llm-d's routing sidecar does
    Sidecar(Box<sidecar::Flags>),
    /// Run each request through encode, prefill and decode workers behind a gateway, as llm-d's coordinator does
    Coordinator(coordinator::Command),
    /// Tell Envoy where each request goes: a drop-in for llm-d's endpoint picker
    Epp(Box<epp::Command>),
    /// Check a picker's, a sidecar's or a coordinator's config file, and print what it comes to
    Check(check::Command),
    /// Talk to a running server from the terminal
    Chat(chat::Command),
    /// Measure what reusing documents' KV gains and costs on your own cases
    Compare(compare::Command),
}

impl Command {
    async fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Serve(command) => command.run().await,
            Self::Engine(command) => command.run().await,
            Self::Route(command) => command.run().await,
            Self::Sidecar(flags) => sidecar::run(*flags).await,
            Self::Coordinator(command) => command.run().await,
            Self::Epp(command) => command.run().await,
            Self::Check(command) => command.run(),
            Self::Chat(command) => command.run().await,
            Self::Compare(command) => command.run().await,
        }
    }
}

fn main() -> ExitCode {
    log::start();
    let outcome = config_file::arguments(Command::command()).map(Command::parse_from).and_then(|command| {
        let runtime = tokio::runtime::Runtime::new()?;
        let outcome = runtime.block_on(command.run());
        // A download or a read from the terminal cannot be interrupted, and must not hold up the exit.
        runtime.shutdown_background();
        outcome
    });
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
