//! How llm-d's programs, which are in Go, spell their flags.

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

/// Manifests pass these to llm-d's logger. Ours is set by `KVLOOM_LOG`.
#[derive(clap::Args)]
pub(crate) struct LoggingFlags {
    #[arg(short, long, hide = true)]
    v: Option<String>,
    #[arg(long, hide = true)]
    zap_devel: Option<bool>,
    #[arg(long, hide = true)]
    #[arg(aliases = ["zap-encoder", "zap-stacktrace-level", "zap-time-encoding"])]
    zap_log_level: Option<String>,
}
