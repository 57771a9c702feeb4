//! The log, on standard error. `KVLOOM_LOG` sets its filter, and wins over any command's own setting.

use std::io::{IsTerminal, stderr};
use std::sync::OnceLock;

use tracing_subscriber::EnvFilter;

type Reload = Box<dyn Fn(EnvFilter) + Send + Sync>;

static RELOAD: OnceLock<Reload> = OnceLock::new();

fn filter(level: &str) -> EnvFilter {
    // The Kubernetes client would log every failed try, where discovery logs each new cause once.
    let usual = || format!("warn,kvloom={level},kube_client::client::builder=off");
    EnvFilter::try_from_env("KVLOOM_LOG").unwrap_or_else(|_| EnvFilter::new(usual()))
}

pub(crate) fn start() {
    let log = tracing_subscriber::fmt().with_target(false).with_ansi(stderr().is_terminal()).with_writer(stderr);
    let log = log.with_env_filter(filter("info")).with_filter_reloading();
    let handle = log.reload_handle();
    RELOAD.get_or_init(|| Box::new(move |filter| _ = handle.reload(filter)));
    log.init();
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
