//! Which series of a worker's metrics page tell what, for each kind of engine.

use kvloom_route::Labels;
use serde::Deserialize;

const ENGINE_LABELS: [&str; 2] = ["llm-d.ai/engine-type", "inference.networking.k8s.io/engine-type"];

/// `NAME` or `NAME{LABEL=VALUE,...}`. The empty one matches nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Series {
    pub name: String,
    pub labels: Vec<(String, String)>,
}

impl TryFrom<String> for Series {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let (name, labels) =
            text.split_once('{').map_or((&*text, Some("")), |(name, rest)| (name, rest.trim().strip_suffix('}')));
        let pair = |pair: &str| {
            pair.split_once('=').map(|(key, value)| (key.trim().to_owned(), value.trim().trim_matches('"').to_owned()))
        };
        let labels =
            labels.and_then(|labels| labels.split(',').filter(|pair| !pair.trim().is_empty()).map(pair).collect());
        let labels = labels.ok_or_else(|| format!("{text:?} is neither NAME nor NAME{{LABEL=VALUE}}"))?;
        Ok(Self { name: name.trim().to_owned(), labels })
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Engine {
    name: String,
    pub queued_requests_spec: Series,
    pub running_requests_spec: Series,
    pub kv_usage_spec: Series,
    pub lora_spec: Series,
    /// A series whose labels give the size of a block and their number. The two after those are for engines that
    /// give each a series.
    pub cache_info_spec: Series,
    pub cache_block_size_label_name: Option<String>,
    pub cache_num_blocks_label_name: Option<String>,
    pub cache_block_size_spec: Series,
    pub cache_num_blocks_spec: Series,
    custom_metrics: Vec<CustomMetric>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct CustomMetric {
    attribute_key: String,
    metric_spec: Series,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Engines {
    engine_label_key: Option<String>,
    default_engine: Option<String>,
    engine_configs: Vec<Engine>,
}

impl Engines {
    /// The series of a pod with these labels. An unknown kind of engine is read as the default one.
    pub fn of(&self, labels: &Labels) -> Option<Engine> {
        let mut keys = self.engine_label_key.as_deref().into_iter().chain(ENGINE_LABELS);
        let labelled = keys.find_map(|key| labels.get(key)).and_then(|name| self.named(name));
        labelled
            .or_else(|| self.named(self.default_engine.as_deref().filter(|name| !name.is_empty()).unwrap_or("vllm")))
    }

    fn named(&self, name: &str) -> Option<Engine> {
        self.engine_configs.iter().find(|engine| engine.name == name).cloned().or_else(|| Engine::known(name))
    }
}

impl Engine {
    /// Each attribute that a config names, and its series.
    pub fn attributes(&self) -> impl Iterator<Item = (&str, &Series)> {
        self.custom_metrics.iter().map(|custom| (custom.attribute_key.as_str(), &custom.metric_spec))
    }

    /// vLLM's and SGLang's caches are sized by the code that does so for the proxy.
    fn known(name: &str) -> Option<Self> {
        let (prefix, series) = match name {
            "vllm" => (
                "vllm:",
                ["num_requests_waiting", "num_requests_running", "kv_cache_usage_perc", "lora_requests_info", "", ""],
            ),
            "sglang" => ("sglang:", ["num_queue_reqs", "num_running_reqs", "token_usage", "", "", ""]),
            "trtllm-serve" => (
                "trtllm_",
                [
                    "num_requests_waiting",
                    "num_requests_running",
                    "kv_cache_utilization",
                    "",
                    "kv_cache_tokens_per_block",
                    "kv_cache_max_blocks",
                ],
            ),
            "triton-tensorrt-llm" => (
                "nv_trt_llm_",
                [
                    "request_metrics{request_type=waiting}",
                    "request_metrics{request_type=scheduled}",
                    "kv_cache_block_metrics{kv_cache_block_type=fraction}",
                    "",
                    "kv_cache_block_metrics{kv_cache_block_type=tokens_per}",
                    "kv_cache_block_metrics{kv_cache_block_type=max}",
                ],
            ),
            "triton" => ("nv_inference_", ["pending_request_count", "exec_count", "", "", "", ""]),
            _ => return None,
        };
        let read = |own: &str| Series::try_from(format!("{prefix}{own}")).ok().filter(|_| !own.is_empty());
        let [queued, running, kv_usage, lora, block_size, blocks] = series.map(|own| read(own).unwrap_or_default());
        Some(Self {
            queued_requests_spec: queued,
            running_requests_spec: running,
            kv_usage_spec: kv_usage,
            lora_spec: lora,
            cache_block_size_spec: block_size,
            cache_num_blocks_spec: blocks,
            ..Self::default()
        })
    }
}
