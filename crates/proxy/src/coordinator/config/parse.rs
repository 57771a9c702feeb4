//! From a config file's text and the environment to a checked [`Config`].

use http::{HeaderMap, HeaderName, HeaderValue};
use kvloom_api::STAGE_HEADERS;
use kvloom_config::{Fault, drop_nulls};
use kvloom_net::TlsPolicy;
use kvloom_net::headers::strip_for_worker;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{Config, LegParams, Pipeline, Remote, Server, Step};
use crate::coordinator::steps::{self, CONDITIONAL_DECODE, DECODE, ENCODE, PREFILL, RENDER, REPLACE_MEDIA_URLS};

const DEFAULT_LOG_LEVEL: u8 = 2;
/// llm-d's default. Outside a pod, it is likely to be taken by a picker or by Prometheus.
const METRICS_PORT_IN_POD: u16 = 9090;

#[derive(Deserialize)]
struct File {
    log_level: Option<u8>,
    #[serde(default)]
    server: Server,
    gateway: Remote,
    #[serde(default)]
    pipeline: Pipeline,
}

#[derive(Deserialize)]
struct Listed {
    #[serde(rename = "type")]
    kind: String,
    params: Option<Value>,
}

impl Config {
    /// `env` looks up a variable. Also returns the places of the keys that mean nothing here: llm-d ignores unknown
    /// keys, and its newer files have more.
    pub fn parse(yaml: &str, env: impl Fn(&str) -> Option<String>) -> Result<(Self, Vec<String>), Fault> {
        let tree = serde_saphyr::from_str::<Option<serde_json::Map<_, _>>>(yaml);
        let mut tree = Value::from(tree.map_err(|error| Fault::new("", error.without_snippet()))?.unwrap_or_default());
        drop_nulls(&mut tree);
        let server = tree.get_mut("server").and_then(Value::as_object_mut);
        if let Some(server) = server
            && let Some(older) = server.remove("secure_coordinator")
        {
            server.entry("secure_serving").or_insert(older);
        }
        if env("KUBERNETES_SERVICE_HOST").is_some() && tree["server"]["metrics_port"].is_null() {
            put(&mut tree, &["server", "metrics_port"], METRICS_PORT_IN_POD.into());
        }
        override_from(&env, &mut tree)?;
        let listed = tree.get_mut("pipeline").and_then(Value::as_object_mut).and_then(|keys| keys.remove("steps"));
        let mut reader = Reader::default();
        let File { log_level, server, gateway, mut pipeline } = reader.read("", tree)?;
        let listed: Vec<Listed> = reader.read("pipeline.steps", listed.unwrap_or(json!([])))?;
        pipeline.steps =
            listed.into_iter().enumerate().map(|(index, step)| reader.step(index, step)).collect::<Result<_, _>>()?;
        let config = Self { log_level: log_level.unwrap_or(DEFAULT_LOG_LEVEL), server, gateway, pipeline };
        config.check().map(|()| (config, reader.ignored))
    }

    fn check(&self) -> Result<(), Fault> {
        if self.server.host_and_port().is_none() {
            return Err(Fault::new("server.listen_addr", "expected HOST:PORT or :PORT"));
        }
        if self.server.metrics_port > u16::MAX.into() {
            return Err(Fault::new("server.metrics_port", "expected a port, or 0 for none"));
        }
        if let Err(error) = TlsPolicy::named(&self.server.tls_min_version, &self.server.tls_cipher_suites) {
            return Err(Fault::new("server.tls_min_version", error));
        }
        if let Some(name) = self.pipeline.forward_response_headers.iter().find(|name| !is_forwardable(&name.0)) {
            let cause = format_args!("{} describes one message, and cannot go into another", name.0);
            return Err(Fault::new("pipeline.forward_response_headers", cause));
        }
        let steps = &self.pipeline.steps;
        if steps.iter().position(|step| matches!(step, Step::Decode(_))).is_none_or(|at| at + 1 != steps.len()) {
            return Err(Fault::new("pipeline.steps", "there must be one decode step, and it must be the last"));
        }
        let unrendered = steps.iter().take_while(|step| !matches!(step, Step::Render(_)));
        let needs_tokens = |params: &LegParams| !params.use_openai_format.unwrap_or(self.pipeline.use_openai_format);
        for (index, step) in unrendered.enumerate() {
            if matches!(step, Step::Encode(params) | Step::Prefill(params) | Step::Decode(params) if needs_tokens(params))
            {
                let cause = "with use_openai_format false, a render step must come before it";
                return Err(Fault::new(format!("pipeline.steps[{index}]"), cause));
            }
        }
        Ok(())
    }
}

fn is_forwardable(name: &HeaderName) -> bool {
    let mut probe = HeaderMap::from_iter([(name.clone(), HeaderValue::from_static(""))]);
    strip_for_worker(&mut probe);
    !probe.is_empty() && !name.as_str().starts_with("content-") && !STAGE_HEADERS.contains(&name.as_str())
}

/// Each setting outside the steps has a variable such as `COORDINATOR_SERVER_LISTEN_ADDR`.
fn override_from(env: &impl Fn(&str) -> Option<String>, tree: &mut Value) -> Result<(), Fault> {
    let given = |name: &str| env(name).filter(|text| !text.is_empty());
    // llm-d's own name for it. Kubernetes may have set it to a service's URL, which is no error.
    if let Some(port) = given("SGLANG_BOOTSTRAP_PORT").and_then(|text| text.parse::<u16>().ok()) {
        put(tree, &["pipeline", "sglang_bootstrap_port"], port.into());
    }
    let gateway = Remote::deserialize(json!({"address": "http://any"})).expect("only the address has no default");
    let shape =
        json!({"log_level": 0, "server": Server::default(), "gateway": gateway, "pipeline": Pipeline::default()});
    for (section, content) in shape.as_object().into_iter().flatten() {
        let settings: Vec<_> = match content.as_object() {
            Some(keys) => keys.iter().map(|(key, example)| (vec![section.as_str(), key], example)).collect(),
            None => vec![(vec![section.as_str()], content)],
        };
        for (path, example) in settings {
            let name = format!("COORDINATOR_{}", path.join("_").to_uppercase());
            let Some(text) = given(&name) else { continue };
            let value = match (example, text.to_lowercase().as_str()) {
                (Value::String(_), _) => text.into(),
                (Value::Bool(_), "1" | "t" | "true") => true.into(),
                (Value::Bool(_), "0" | "f" | "false") => false.into(),
                (Value::Number(_), digits) => {
                    digits.parse::<i64>().map_err(|_| Fault::new(&name, "expected a number"))?.into()
                }
                (Value::Bool(_), _) => return Err(Fault::new(&name, "expected true or false")),
                _ => return Err(Fault::new(&name, "it can be set only in the file")),
            };
            put(tree, &path, value);
        }
    }
    Ok(())
}

/// A section that is no mapping is left for the reader to report.
fn put(tree: &mut Value, path: &[&str], value: Value) {
    match (path, &*tree) {
        ([], _) => *tree = value,
        ([key, rest @ ..], Value::Object(_) | Value::Null) => put(&mut tree[key], rest, value),
        _ => {}
    }
}

#[derive(Default)]
struct Reader {
    ignored: Vec<String>,
}

impl Reader {
    /// `place` is where `value` stands in the file.
    fn read<T: DeserializeOwned>(&mut self, place: &str, value: Value) -> Result<T, Fault> {
        let within = |path: String| format!("{place}.{path}").replace(".[", "[").trim_matches('.').to_owned();
        let mut note = |path: serde_ignored::Path| self.ignored.push(within(path.to_string()));
        let read = serde_path_to_error::deserialize(serde_ignored::Deserializer::new(value, &mut note));
        read.map_err(|error| Fault::new(within(error.path().to_string()), error.inner()))
    }

    fn step(&mut self, index: usize, Listed { kind, params }: Listed) -> Result<Step, Fault> {
        let (place, params) = (format!("pipeline.steps[{index}].params"), params.unwrap_or(json!({})));
        Ok(match kind.as_str() {
            REPLACE_MEDIA_URLS => Step::ReplaceMediaUrls(self.read(&place, params)?),
            RENDER => Step::Render(self.read(&place, params)?),
            CONDITIONAL_DECODE => Step::ConditionalDecode(self.read(&place, params)?),
            ENCODE => Step::Encode(self.read(&place, params)?),
            PREFILL => Step::Prefill(self.read(&place, params)?),
            DECODE => Step::Decode(self.read(&place, params)?),
            _ => {
                return Err(Fault::new(
                    format!("pipeline.steps[{index}].type"),
                    format_args!("{kind:?} is none of {}", steps::ALL.join(", ")),
                ));
            }
        })
    }
}
