//! llm-d's `EndpointPickerConfig`, compiled into typed stages. No I/O.
//!
//! The text becomes a `Document`, whichever version it is in. Its `Plugins` are built and their references checked,
//! and then the profiles, flow control and the data layer are put together from those.
#![forbid(unsafe_code)]

mod catalog;
mod data;
mod document;
mod fault;
mod flow;
mod handler;
mod metrics;
mod parameters;
mod parser;
mod plugin;
mod plugins;
mod profiles;
mod units;

use std::path::PathBuf;

use kvloom_route::profiles::Plan;
use serde::Deserialize;

pub use self::data::{CacheGuess, DataLayer, Events, Extractor, Feed, Renderer, Source};
use self::document::Document;
pub use self::fault::{Fault, read_yaml};
pub use self::metrics::{Engine, Engines, Series};
pub use self::parser::{Parser, Route};
use self::plugin::{Plugin, variant};
use self::plugins::Plugins;

/// What `kvloom epp` runs without a config.
const DEFAULT: &str = "{apiVersion: llm-d.ai/v1, kind: EndpointPickerConfig, plugins: [type: kvloom-profile-handler]}";

#[derive(Clone, Debug)]
pub struct PickerConfig {
    pub plan: Plan,
    pub parsers: Vec<Parser>,
    pub data: DataLayer,
    /// In place of Kubernetes.
    pub endpoints_file: Option<EndpointsFile>,
    /// The headers that give a fairness id to a request that has none.
    pub agent_headers: Vec<String>,
    /// Whether a request's priority is written into its body.
    pub propagates_priority: bool,
    /// Whether a response names who served it, as conformance tests want.
    pub echoes_served: bool,
    /// The types of the plugins that llm-d calls experimental.
    pub experimental: Vec<&'static str>,
    /// The places of the settings that were accepted and have no effect here.
    pub unused: Vec<String>,
    /// The config in the newest version, with all that was left to defaults put in. It compiles to the same.
    pub resolved: String,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct EndpointsFile {
    pub path: PathBuf,
    #[serde(default)]
    pub watch_file: bool,
}

impl PickerConfig {
    /// `text` is YAML or JSON.
    pub fn compile(text: &str) -> Result<Self, Fault> {
        read_yaml(text).and_then(Document::upgrade).and_then(Self::assemble).map_err(|fault| fault.locate(text))
    }

    fn assemble(mut document: Document) -> Result<Self, Fault> {
        let mut plugins = Plugins::build(std::mem::take(&mut document.plugins))?;
        let mut plan = profiles::compile(&mut document, &mut plugins)?;
        flow::compile(&mut document, &mut plugins, &mut plan)?;
        let parsers = parser::compile(&mut document, &mut plugins)?;
        let (data, endpoints_file) = data::compile(&mut document, &mut plugins, &mut plan)?;
        let agent_headers = plugins.find(variant!(AgentIdentity));
        let (experimental, unused) = (plugins.experimental(), plugins.unused());
        let echoes_served = plugins.find(|plugin| matches!(plugin, Plugin::ServedVerifier).then_some(())).is_some();
        document.plugins = plugins.into_specs();
        Ok(Self {
            plan,
            parsers,
            data,
            endpoints_file,
            agent_headers: agent_headers.unwrap_or_default(),
            propagates_priority: document.request_handler.propagate_priority == Some(true),
            echoes_served,
            experimental,
            unused,
            resolved: document.print(),
        })
    }
}

impl Default for PickerConfig {
    fn default() -> Self {
        Self::compile(DEFAULT).expect("the default config is sound")
    }
}
