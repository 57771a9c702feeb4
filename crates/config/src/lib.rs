//! llm-d's `EndpointPickerConfig`, compiled into typed stages. No I/O.
//!
//! The text becomes a `Document`, whichever version it is in. Its `Plugins` are built and their references checked,
//! and then the profiles, flow control and the data layer are put together from those.
#![forbid(unsafe_code)]

mod catalog;
mod data;
mod data_layer;
mod document;
mod fault;
mod flow;
mod handler;
mod metrics;
mod parameters;
mod parser;
mod plugin;
mod plugins;
mod producers;
mod profiles;
mod rollout;
mod tiers;
mod units;

use kvloom_route::SchedulerConfig;

pub use self::data::{
    CacheGuess, DataLayer, EndpointsFile, Events, Extractor, Feed, MetricsDefaults, Renderer, Source,
};
use self::document::{Document, Reference};
pub use self::fault::{Fault, drop_nulls, read_yaml};
pub use self::metrics::{Engine, Engines, Series};
pub use self::parser::{Parser, Route};
use self::plugin::{Plugin, variant};
use self::plugins::Plugins;
pub use self::units::Time;

/// What `kvloom epp` runs without a config.
const DEFAULT: &str = "{apiVersion: llm-d.ai/v1, kind: EndpointPickerConfig, plugins: [type: kvloom-profile-handler]}";
const DEFAULT_PARSERS: [&str; 4] = ["openai-parser", "anthropic-parser", "vllmhttp-parser", "passthrough-parser"];

#[derive(Clone, Debug)]
pub struct PickerConfig {
    pub scheduler: SchedulerConfig,
    pub parsers: Vec<Parser>,
    pub data: DataLayer,
    /// A file that lists the endpoints, in place of Kubernetes.
    pub endpoints_file: Option<EndpointsFile>,
    pub rules: RequestRules,
    /// Requests go to this port of the chosen pod, whose sidecar hands them to the chosen rank.
    pub primary_port: Option<u16>,
    /// Whether a response names who served it, as conformance tests want.
    pub echoes_served: bool,
    /// The types of the plugins that llm-d calls experimental.
    pub experimental: Vec<&'static str>,
    /// The places of the settings that were accepted and have no effect here.
    pub unused: Vec<String>,
    /// The config in the newest version, with all that was left to defaults put in. It compiles to the same.
    pub resolved: String,
}

/// What a config says about reading a request.
#[derive(Clone, Debug)]
pub struct RequestRules {
    /// The headers that give a fairness id to a request that has none.
    pub agent_headers: Vec<String>,
    /// Whether a request's priority is written into its body.
    pub propagates_priority: bool,
}

impl PickerConfig {
    /// `text` is YAML or JSON.
    pub fn compile(text: &str) -> Result<Self, Fault> {
        read_yaml(text).and_then(Document::upgrade).and_then(Self::assemble).map_err(|fault| fault.locate(text))
    }

    fn assemble(mut document: Document) -> Result<Self, Fault> {
        let mut plugins = Plugins::build(std::mem::take(&mut document.plugins))?;
        let mut scheduler = profiles::compile(&mut document, &mut plugins)?;
        flow::compile(&mut document, &mut plugins, &mut scheduler)?;
        let parsers = parsers(&mut document, &mut plugins)?;
        let (data, endpoints_file) = data_layer::compile(&mut document, &mut plugins, &mut scheduler)?;
        let primary_port = plugins.find(variant!(Handler)).and_then(|handler| handler.primary_port);
        let agent_headers = plugins.find(variant!(AgentIdentity));
        let (experimental, unused) = (plugins.experimental(), plugins.unused());
        let echoes_served = plugins.find(|plugin| matches!(plugin, Plugin::ServedVerifier).then_some(())).is_some();
        document.plugins = plugins.into_specs();
        Ok(Self {
            scheduler,
            parsers,
            data,
            endpoints_file,
            rules: RequestRules {
                agent_headers: agent_headers.unwrap_or_default(),
                propagates_priority: document.request_handler.propagate_priority == Some(true),
            },
            primary_port,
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

fn parsers(document: &mut Document, plugins: &mut Plugins) -> Result<Vec<Parser>, Fault> {
    let references = &mut document.request_handler.parsers;
    if references.is_empty() {
        references.extend(DEFAULT_PARSERS.map(Reference::to));
    }
    let parser = |(position, reference): (usize, &Reference)| {
        let path = reference.place(&format!("requestHandler.parsers[{position}]"));
        plugins.get(&path, &reference.plugin_ref, "a parser", variant!(Parser))
    };
    references.iter().enumerate().map(parser).collect()
}
