//! `--config`: a YAML file whose keys are a command's flags. It is turned into those flags, so there is one parser.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use clap::parser::ValueSource;
use clap::{Arg, ArgAction};
use serde_json::Value;

use crate::cli::yaml::{self, Setting};

const ID: &str = "config_file";

#[derive(clap::Args)]
pub(crate) struct ConfigFlag {
    /// A YAML file of these same settings, such as `port: 8001`. A flag wins over it
    #[arg(id = ID, long = "config", value_name = "FILE")]
    _file: Option<PathBuf>,
}

/// `arguments`, with the settings of their config file that neither they nor the environment give.
pub(crate) fn arguments(program: clap::Command, mut arguments: Vec<OsString>) -> anyhow::Result<Vec<OsString>> {
    // The file may hold what a flag requires. Other faults show when the whole is parsed.
    let Ok(matches) = program.clone().ignore_errors(true).try_get_matches_from(&arguments) else {
        return Ok(arguments);
    };
    let Some((name, given)) = matches.subcommand() else { return Ok(arguments) };
    let Ok(Some(path)) = given.try_get_one::<PathBuf>(ID) else { return Ok(arguments) };
    let command = program.find_subcommand(name).context("the command is unknown")?;
    let mut add_settings = || {
        for setting in yaml::settings(&yaml::read_text(path)?)? {
            let (flag, words) = translate(command, &setting)?;
            if given.value_source(flag.get_id().as_str()).is_none_or(|source| source == ValueSource::DefaultValue) {
                // Straight after the command's name, where no flag can take a positional value for its own.
                arguments.splice(2..2, words.into_iter().map(OsString::from));
            }
        }
        anyhow::Ok(())
    };
    add_settings().with_context(|| format!("cannot use {}", path.display()))?;
    Ok(arguments)
}

pub(crate) fn is_taken_by(command: &clap::Command) -> bool {
    command.get_arguments().any(|flag| flag.get_id() == ID)
}

pub(crate) fn find_flag<'a>(command: &'a clap::Command, key: &str) -> Option<&'a Arg> {
    let name = key.replace('_', "-");
    command.get_arguments().filter(|flag| flag.get_id() != ID).find(|flag| {
        let own = flag.get_long().unwrap_or(flag.get_id().as_str());
        own == name || flag.get_all_aliases().is_some_and(|aliases| aliases.contains(&name.as_str()))
    })
}

/// The flag that `setting` names, and the arguments that say the same.
pub(crate) fn translate<'a>(command: &'a clap::Command, setting: &Setting) -> anyhow::Result<(&'a Arg, Vec<String>)> {
    let Setting { key, value, texts } = setting;
    let flag = find_flag(command, key);
    let flag = flag.with_context(|| format!("`{key}` is not a setting of `kvloom {}`", command.get_name()))?;
    ensure!(!is_empty(flag, setting), "`{key}` is empty: give it a value, or remove it");
    let long = flag.get_long().map(|long| format!("--{long}"));
    let words = match (flag.get_action(), value) {
        (ArgAction::SetTrue, Value::Bool(is_on)) => long.into_iter().filter(|_| *is_on).collect(),
        (ArgAction::SetTrue, _) => bail!("`{key}` takes true or false"),
        (ArgAction::Set, Value::Array(_)) => bail!("`{key}` takes one value, not a list"),
        _ => {
            let prefix = long.map(|long| long + "=").unwrap_or_default();
            texts.iter().map(|text| format!("{prefix}{text}")).collect()
        }
    };
    Ok((flag, words))
}

/// Two empty values mean something: `""` for a flag that may stand alone, and `[]` for a list of workers.
fn is_empty(flag: &Arg, Setting { value, texts, .. }: &Setting) -> bool {
    match value {
        Value::String(_) if flag.get_num_args().is_some_and(|count| count.min_values() == 0) => false,
        Value::Array(urls) if urls.is_empty() => flag.get_value_names().is_none_or(|names| names[0] != "URL"),
        _ => texts.iter().any(|text| text.trim().is_empty()),
    }
}
