//! `--config`: a YAML file whose keys are a command's flags. It is turned into those flags, so there is one parser.

use std::ffi::OsString;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use clap::parser::ValueSource;
use clap::{Arg, ArgAction};
use serde_json::{Map, Value};

const ID: &str = "config_file";
const MAX_BYTES: u64 = 1 << 20;

#[derive(clap::Args)]
pub(crate) struct ConfigFlag {
    /// A YAML file of these same settings, such as `policy: lmetric`. A flag wins over it
    #[arg(id = ID, long = "config", value_name = "FILE")]
    _file: Option<PathBuf>,
}

/// The process's arguments, with the settings of its config file that neither they nor the environment give.
pub(crate) fn arguments(program: clap::Command) -> anyhow::Result<Vec<OsString>> {
    let mut arguments: Vec<_> = std::env::args_os().collect();
    let Ok(matches) = program.clone().try_get_matches_from(&arguments) else { return Ok(arguments) };
    let Some((name, given)) = matches.subcommand() else { return Ok(arguments) };
    let Ok(Some(path)) = given.try_get_one::<PathBuf>(ID) else { return Ok(arguments) };
    let command = program.find_subcommand(name).context("the command is unknown")?;
    let mut add_settings = || {
        for (key, value) in read(path)? {
            let setting = command.get_arguments().find(|setting| is_named(setting, &key.replace('_', "-")));
            let setting = setting.with_context(|| format!("`{key}` is not a setting of `kvloom {name}`"))?;
            if given.value_source(setting.get_id().as_str()).is_none_or(|source| source == ValueSource::DefaultValue) {
                // Straight after the command's name, where no flag can take a positional value for its own.
                arguments.splice(2..2, flags(setting, value).with_context(|| format!("`{key}`"))?);
            }
        }
        anyhow::Ok(())
    };
    add_settings().with_context(|| format!("cannot use {}", path.display()))?;
    Ok(arguments)
}

pub(crate) fn read_text(path: &Path) -> anyhow::Result<String> {
    let mut text = String::new();
    std::fs::File::open(path)?.take(MAX_BYTES + 1).read_to_string(&mut text)?;
    ensure!(text.len() as u64 <= MAX_BYTES, "it is larger than {MAX_BYTES} bytes");
    Ok(text)
}

fn read(path: &Path) -> anyhow::Result<Map<String, Value>> {
    let text = read_text(path)?;
    // A snippet of the file could show a key.
    let settings =
        serde_saphyr::from_str::<Option<_>>(&text).map_err(|error| anyhow::anyhow!("{}", error.without_snippet()))?;
    Ok(settings.unwrap_or_default())
}

fn is_named(setting: &Arg, name: &str) -> bool {
    let own = setting.get_long().unwrap_or(setting.get_id().as_str());
    setting.get_id() != ID && (own == name || setting.get_all_aliases().is_some_and(|aliases| aliases.contains(&name)))
}

fn flags(setting: &Arg, value: Value) -> anyhow::Result<Vec<OsString>> {
    let flag = setting.get_long().map(|long| format!("--{long}"));
    let values = match (setting.get_action(), value) {
        (_, Value::Null) | (ArgAction::SetTrue, Value::Bool(false)) => Vec::new(),
        (ArgAction::SetTrue, Value::Bool(true)) => return Ok(flag.into_iter().map(Into::into).collect()),
        (ArgAction::Append, Value::Array(values)) => values,
        (_, Value::Array(_)) => bail!("takes one value, not a list"),
        (_, value) => vec![value],
    };
    let prefix = flag.map(|flag| flag + "=").unwrap_or_default();
    let text = |value: Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    Ok(values.into_iter().map(|value| format!("{prefix}{}", text(value)).into()).collect())
}
