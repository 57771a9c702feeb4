//! How llm-d's programs, which are in Go, are called, and spell their flags.

use std::ffi::OsString;
use std::path::Path;

use clap::builder::BoolishValueParser;
use clap::{Arg, ArgAction};

/// As in Go, a switch stands alone or takes `=false`, and a list is repeated or has commas.
pub(crate) fn go_style(arg: Arg) -> Arg {
    if arg.get_value_parser().type_id() == clap::builder::ValueParser::bool().type_id() {
        let arg = arg.action(ArgAction::Set).value_parser(BoolishValueParser::new()).value_name("BOOL");
        arg.num_args(0..=1).require_equals(true).default_missing_value("true").hide_possible_values(true)
    } else if matches!(arg.get_action(), ArgAction::Append) {
        arg.value_delimiter(',')
    } else {
        arg
    }
}

/// The process's arguments. Called by the name of one of llm-d's programs, as through a link, kvloom is that program.
pub(crate) fn arguments() -> Vec<OsString> {
    let mut arguments: Vec<_> = std::env::args_os().collect();
    let command = match arguments.first().and_then(|program| Path::new(program).file_name()?.to_str()) {
        Some("epp") => "epp",
        Some("pd-sidecar") => "sidecar",
        Some("coordinator") => "coordinator",
        _ => return arguments,
    };
    arguments.splice(..1, ["kvloom", command].map(OsString::from));
    arguments
}

/// Manifests pass these to llm-d's logger. Ours is set by `KVLOOM_LOG`.
#[derive(clap::Args)]
pub(crate) struct LoggingFlags {
    #[arg(short, long, hide = true)]
    v: Option<String>,
    #[command(flatten)]
    _ignored: IgnoredArguments,
}

/// What each of llm-d's programs may be given, to no effect here.
#[derive(clap::Args)]
pub(crate) struct IgnoredArguments {
    /// What a template leaves of a flag that it has turned off.
    #[arg(hide = true, value_name = "ARGUMENT", value_parser = blank)]
    blanks: Vec<()>,
    #[arg(long, hide = true)]
    zap_devel: Option<bool>,
    #[arg(long, hide = true)]
    #[arg(aliases = ["zap-encoder", "zap-stacktrace-level", "zap-time-encoding"])]
    zap_log_level: Option<String>,
}

fn blank(argument: &str) -> Result<(), &'static str> {
    argument.trim().is_empty().then_some(()).ok_or("this command takes only flags; a switch takes its value after `=`")
}
