//! The log, on standard error. `KVLOOM_LOG` sets its filter, and wins over any command's own setting.

use std::io::{IsTerminal, stderr};
use std::sync::OnceLock;

use tracing_subscriber::prelude::*;
use tracing_subscriber::{EnvFilter, fmt, reload};

/// The id of `--log-format`.
pub(crate) const FORMAT_FLAG: &str = "log_format";

#[derive(Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Format {
    #[default]
    Text,
    Json,
}

type Reload = Box<dyn Fn(EnvFilter) + Send + Sync>;

static RELOAD: OnceLock<Reload> = OnceLock::new();

fn filter(level: &str) -> EnvFilter {
    // The Kubernetes client would log every failed try, where discovery logs each new cause once.
    let usual = || format!("warn,kvloom={level},kube_client::client::builder=off");
    EnvFilter::try_from_env("KVLOOM_LOG").unwrap_or_else(|_| EnvFilter::new(usual()))
}

/// Starts the log in the format that the command's flags ask for, and returns that.
pub(crate) fn start(flags: &clap::ArgMatches) -> Format {
    let format = flags.subcommand().and_then(|(_, flags)| flags.try_get_one(FORMAT_FLAG).ok()?.copied());
    // A log that cannot be written must fail nothing else, and a complaint about it would go to the same place.
    let lines = fmt::layer().with_target(false).with_writer(stderr).log_internal_errors(false);
    let lines = match format.unwrap_or_default() {
        Format::Text => lines.with_ansi(stderr().is_terminal()).boxed(),
        Format::Json => lines.json().flatten_event(true).with_current_span(false).with_span_list(false).boxed(),
    };
    let (filter, handle) = reload::Layer::new(filter("info"));
    RELOAD.get_or_init(|| Box::new(move |filter| _ = handle.reload(filter)));
    tracing_subscriber::registry().with(filter).with(lines).init();
    format.unwrap_or_default()
}

/// Takes llm-d's levels.
pub(crate) fn set_verbosity(verbosity: u8) {
    let level = match verbosity {
        0 | 1 => "warn",
        2 | 3 => "info",
        4 => "debug",
        5.. => "trace",
    };
    RELOAD.get().inspect(|reload| reload(filter(level)));
}
