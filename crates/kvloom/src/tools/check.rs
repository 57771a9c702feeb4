//! `kvloom check`.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use clap::error::ErrorKind;
use kvloom_config::PickerConfig;

use crate::cli::config_file::{self, find_flag, translate};
use crate::cli::keys_file;
use crate::cli::yaml::{self, Setting};
use crate::disagg::{coordinator, sidecar};
use crate::routing::placement::note_unused;

const SIDECAR: &str = "sidecar";

#[derive(clap::Args)]
pub(crate) struct Command {
    /// The config file of a router, engine, picker, sidecar or coordinator. Its kind is detected from its keys
    file: PathBuf,
    /// Has no effect, since a check always allows experimental plugins. It is accepted because the picker takes it
    #[arg(long = "allow-experimental-plugins", hide = true)]
    _experimental: bool,
}

impl Command {
    pub(crate) fn run(self, program: &clap::Command) -> anyhow::Result<()> {
        let resolved = resolve(program, &self.file)?;
        // A reader that has seen enough is no fault of the file's.
        _ = writeln!(std::io::stdout(), "{resolved}");
        Ok(())
    }
}

fn resolve(program: &clap::Command, path: &Path) -> anyhow::Result<String> {
    let name = || path.display().to_string();
    let text = yaml::read_text(path).with_context(name)?;
    if let Some(tenants) = keys_file::check(&text) {
        return tenants.with_context(name);
    }
    let keys = yaml::interpret(&text).with_context(name)?;
    ensure!(!keys.is_empty(), "{}: it is empty", name());
    let has_any = |names: &[&str]| names.iter().any(|&name| keys.contains_key(name));
    if has_any(&["pipeline", "gateway", "server"]) {
        let (config, unknown) = coordinator::parse(&text).with_context(name)?;
        // The coordinator itself only warns of these, as llm-d's passes over them.
        ensure!(unknown.is_empty(), "{}: unknown field {}", name(), unknown.join(", "));
        return Ok(serde_json::to_string_pretty(&config)?);
    }
    if !has_any(&["apiVersion", "kind", "plugins", "schedulingProfiles"]) {
        let settings = yaml::settings(&text).with_context(name)?;
        return resolve_flags(program, &text, &settings).with_context(name);
    }
    let config = PickerConfig::compile(&text).with_context(name)?;
    note_unused(&config);
    if !config.experimental.is_empty() {
        tracing::info!("`kvloom epp` needs --allow-experimental-plugins for {}", config.experimental.join(", "));
    }
    Ok(config.resolved)
}

/// For a file whose keys are flags. It is sound if any command takes it. If none does, the fault is the one found by
/// the command that takes most of its settings.
fn resolve_flags(program: &clap::Command, text: &str, settings: &[Setting]) -> anyhow::Result<String> {
    let mut commands: Vec<_> = program.find_subcommand(SIDECAR).into_iter().collect();
    commands.extend(program.get_subcommands().filter(|command| config_file::is_taken_by(command)));
    commands.sort_by_cached_key(|command| {
        let unknown = settings.iter().filter(|setting| find_flag(command, &setting.key).is_none()).count();
        (unknown, settings.iter().filter(|setting| !takes(command, setting)).count())
    });
    let read_as = |command: &&clap::Command| {
        let name = command.get_name();
        let resolved = if name == SIDECAR { sidecar::check(text) } else { command_line(command, settings) };
        resolved.with_context(|| format!("read as a config of `kvloom {name}`"))
    };
    commands.iter().map(read_as).min_by_key(Result::is_err).context("no command takes a config file")?
}

fn takes(command: &clap::Command, setting: &Setting) -> bool {
    translate(command, setting).is_ok_and(|(_, words)| {
        parse(command, words).err().is_none_or(|error| error.kind() == ErrorKind::MissingRequiredArgument)
    })
}

/// The command that says the same as `settings`, with its keys hidden.
fn command_line(command: &clap::Command, settings: &[Setting]) -> anyhow::Result<String> {
    let (mut arguments, mut shown) = (Vec::new(), vec![format!("kvloom {}", command.get_name())]);
    for setting in settings {
        let (flag, words) = translate(command, setting)?;
        let hidden = flag.get_long().filter(|_| flag.is_hide_env_values_set()).map(|long| format!("--{long}=(hidden)"));
        shown.extend(words.iter().map(|word| hidden.as_ref().unwrap_or(word).clone()));
        arguments.extend(words);
    }
    parse(command, arguments).map_err(|error| {
        // Advice on usage follows the first paragraph.
        let message = error.to_string();
        let cause = message.trim_start_matches("error: ").lines().take_while(|line| !line.is_empty());
        anyhow!(cause.map(str::trim).collect::<Vec<_>>().join(" "))
    })?;
    Ok(shown.join("\n  "))
}

fn parse(command: &clap::Command, arguments: Vec<String>) -> Result<(), clap::Error> {
    command.clone().no_binary_name(true).try_get_matches_from(arguments).map(drop)
}
