//! `kvloom check`.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use kvloom_config::{PickerConfig, read_yaml};
use kvloom_proxy::coordinator::config::Config;
use serde_json::{Map, Value};

use crate::config_file::read_text;
use crate::{epp, sidecar};

#[derive(clap::Args)]
pub(crate) struct Command {
    /// Its keys tell which kind it is
    file: PathBuf,
    /// A check needs no such leave, but may be given the picker's flag
    #[arg(long = "allow-experimental-plugins", hide = true)]
    _experimental: bool,
}

impl Command {
    pub(crate) fn run(self) -> anyhow::Result<()> {
        let resolved = resolve(&self.file)?;
        // A reader that has seen enough is no fault of the file's.
        _ = writeln!(std::io::stdout(), "{resolved}");
        Ok(())
    }
}

fn resolve(path: &Path) -> anyhow::Result<String> {
    let name = || path.display().to_string();
    let text = read_text(path).with_context(name)?;
    let keys: Map<String, Value> = read_yaml(&text).with_context(name)?;
    let has_any = |names: &[&str]| names.iter().any(|&name| keys.contains_key(name));
    if has_any(&["pipeline", "gateway", "server"]) {
        let (config, unknown) = Config::parse(&text, |name| std::env::var(name).ok()).with_context(name)?;
        // The coordinator itself only warns of these, as llm-d's passes over them.
        ensure!(unknown.is_empty(), "{}: unknown field {}", name(), unknown.join(", "));
        return Ok(serde_json::to_string_pretty(&config)?);
    }
    if !has_any(&["apiVersion", "kind", "plugins", "schedulingProfiles"]) {
        return sidecar::check(&text).with_context(|| format!("{}, read as a sidecar's config", name()));
    }
    let config = PickerConfig::compile(&text).with_context(name)?;
    epp::note_unused(&config);
    if !config.experimental.is_empty() {
        tracing::info!("`kvloom epp` needs --allow-experimental-plugins for {}", config.experimental.join(", "));
    }
    Ok(config.resolved)
}
