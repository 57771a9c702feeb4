//! Tiny seeded checkpoints that transformers wrote, against the logits that it computed from them.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use kvloom_model::{Arithmetic, CacheGroup, CpuModel, Isa, LoadError, Model, ModelConfig, Precision};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{BLOCK, Runner};

#[derive(Deserialize)]
pub(crate) struct Expected {
    pub(crate) tokens: Vec<u32>,
    last_logits: Vec<f32>,
}

impl Expected {
    pub(crate) fn error_of(&self, model: &Arc<CpuModel>) -> f32 {
        mean_error(&Runner::new(model, 2, self.tokens.len()).prefill(&self.tokens, 8).concat(), &self.last_logits)
    }
}

pub(crate) fn mean_error(found: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(found.len(), expected.len());
    found.iter().zip(expected).map(|(a, b)| (a - b).abs()).sum::<f32>() / found.len() as f32
}

/// Every kernel path in each precision of weights, and each way to multiply floats with an int8 cache.
pub(crate) fn arithmetics() -> Vec<Arithmetic> {
    let floats = Isa::available_for_floats().into_iter().map(Arithmetic::from);
    let floats = floats.flat_map(|plain| [plain, Arithmetic { int8_kv: true, ..plain }]);
    let integers =
        |isa: Isa| [Precision::Int8, Precision::Int4].map(|precision| Arithmetic { precision, ..isa.into() });
    floats.chain(Isa::available().into_iter().flat_map(integers)).collect()
}

/// A folder that `scripts/make_tiny_models.py` wrote.
pub(crate) struct Family(PathBuf);

impl Family {
    pub(crate) fn named(name: &str) -> Self {
        Self(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/families").join(name))
    }

    pub(crate) fn all() -> Vec<Self> {
        Self::within(&Self::named("").0)
    }

    fn within(folder: &Path) -> Vec<Self> {
        let mut families: Vec<_> = fs::read_dir(folder).unwrap().map(|entry| Self(entry.unwrap().path())).collect();
        families.sort_by(|one, other| one.0.cmp(&other.0));
        assert!(!families.is_empty());
        families
    }

    pub(crate) fn name(&self) -> &str {
        self.0.file_name().unwrap().to_str().unwrap()
    }

    pub(crate) fn expected(&self) -> Expected {
        serde_json::from_slice(&fs::read(self.0.join("expected.json")).unwrap()).unwrap()
    }

    pub(crate) fn shards(&self) -> Vec<PathBuf> {
        let files = fs::read_dir(&self.0).unwrap().map(|entry| entry.unwrap().path());
        files.filter(|path| path.extension().unwrap() == "safetensors").collect()
    }

    pub(crate) fn config(&self) -> ModelConfig {
        ModelConfig::read(&self.0.join("config.json")).unwrap_or_else(|cause| panic!("{}: {cause}", self.name()))
    }

    /// Its config, with these settings in place of its own.
    pub(crate) fn edited(&self, changes: &Value) -> Result<ModelConfig, LoadError> {
        let mut config: Value = serde_json::from_slice(&fs::read(self.0.join("config.json")).unwrap()).unwrap();
        changes.as_object().unwrap().iter().for_each(|(key, value)| config[key] = value.clone());
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, config.to_string().replace("\"Infinity as Python writes it\"", "Infinity")).unwrap();
        ModelConfig::read(file.path())
    }

    pub(crate) fn load_as(&self, config: ModelConfig, arithmetic: impl Into<Arithmetic>) -> Arc<CpuModel> {
        Arc::new(
            CpuModel::load(config, &self.shards(), arithmetic, 1)
                .unwrap_or_else(|cause| panic!("{}: {cause}", self.name())),
        )
    }

    pub(crate) fn load(&self, arithmetic: impl Into<Arithmetic>) -> Arc<CpuModel> {
        self.load_as(self.config(), arithmetic)
    }
}

fn check(families: &[Family]) {
    let mut faults = Vec::new();
    for family in families {
        let expected = family.expected();
        let config = family.config().for_context(Some(expected.tokens.len()));
        for arithmetic in arithmetics() {
            let limit = match arithmetic.precision {
                Precision::Bf16 if !arithmetic.int8_kv => 0.03,
                // Two of its experts all but tie for one token, and the rounding of one path picks the other.
                Precision::Bf16 if family.name() == "gpt-oss-mxfp4" => 0.15,
                Precision::Bf16 | Precision::Int8 => 0.08,
                Precision::Int4 => 0.6,
            };
            let mean = expected.error_of(&family.load_as(config.clone(), arithmetic));
            let report = format!("{} in {arithmetic} is off by {mean:.4}", family.name());
            println!("{report}");
            faults.extend((mean.is_nan() || mean >= limit).then_some(report));
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn every_family_agrees_with_transformers() {
    check(&Family::all());
}

#[test]
#[ignore = "set KVLOOM_FAMILIES to a folder that `scripts/make_tiny_models.py --variant N` wrote"]
fn other_shapes_and_seeds_agree_with_transformers() {
    check(&Family::within(Path::new(&std::env::var_os("KVLOOM_FAMILIES").expect("KVLOOM_FAMILIES is not set"))));
}

#[test]
fn each_kind_of_layer_has_its_cache_group() {
    // The bytes of content in a block of each group, and the window.
    for (name, changes, content, window) in [
        ("qwen2", json!({}), [4096, 0, 0], 0),
        ("mistral", json!({}), [0, 4096, 0], 300),
        ("mistral", json!({"sliding_window": null}), [4096, 0, 0], 0),
        ("mistral", json!({"sliding_window": 4096}), [4096, 0, 0], 0),
        ("qwen2-sliding", json!({}), [2048, 2048, 0], 33),
        ("gemma4", json!({}), [2048, 4096, 0], 50),
        ("lfm2", json!({}), [2048, 0, 2 * 2 * 32 * 4], 0),
    ] {
        let family = Family::named(name);
        let model = family.load_as(family.edited(&changes).unwrap(), Isa::best());
        let memory = crate::backend(&model, 1, 1).memory();
        assert_eq!(CacheGroup::ALL.map(|group| memory.content_bytes(group)), content, "{name}");
        assert_eq!((model.cache_shape(BLOCK).window, model.info().max_positions), (window, 4096), "{name}");
    }
}

#[test]
fn long_rope_keeps_its_short_factors_and_context_unless_more_is_asked_for() {
    let family = Family::named("phi3");
    let info = |length| family.load_as(family.config().for_context(length), Isa::best()).info();
    let [plain, short, long] = [None, Some(4096), Some(4097)].map(info);
    assert_eq!([plain.max_positions, short.max_positions, long.max_positions], [4096, 4096, 16384]);
    assert!(plain.digest == short.digest && plain.digest != long.digest);
}

#[test]
fn the_digest_follows_every_setting_that_changes_a_result() {
    let yarn = |factor| json!({"rope_parameters": {"rope_type": "yarn", "factor": 1, "attention_factor": factor}});
    for (name, changes) in [
        ("qwen2", yarn(1.5)),
        ("qwen2", json!({"hidden_act": "gelu_pytorch_tanh"})),
        ("qwen2-sliding", json!({"sliding_window": 34})),
        ("smollm3", json!({"no_rope_layers": [0, 1, 1]})),
        ("granite", json!({"attention_multiplier": 0.2})),
        ("granite", json!({"residual_multiplier": 0.2})),
        ("granite", json!({"embedding_multiplier": 2})),
        ("granitemoe", json!({"num_experts_per_tok": 2})),
        ("granite4-mamba", json!({"time_step_limit": [0.0, 0.5]})),
        ("granite4-mamba", json!({"position_embedding_type": "rope"})),
        ("qwen3-moe", json!({"norm_topk_prob": true})),
        ("gemma3", json!({"query_pre_attn_scalar": 16})),
        ("gemma3", json!({"layer_types": ["full_attention", "sliding_attention", "sliding_attention"]})),
        ("gpt-oss", json!({"swiglu_limit": 2})),
        ("lfm2", json!({"norm_eps": 0.1})),
    ] {
        let family = Family::named(name);
        let [plain, changed] =
            [family.load(Isa::best()), family.load_as(family.edited(&changes).unwrap(), Isa::best())];
        let logits = |model| Runner::new(model, 1, 40).prefill(&Vec::from_iter(0..40), 1);
        assert!(plain.digest() != changed.digest() && logits(&plain) != logits(&changed), "{name} with {changes}");
    }
}

/// Stored KV is filed under these, so a change to one makes users' files unreachable.
#[test]
fn digests_stay_as_they_were_released() {
    let digests = Family::all()
        .into_iter()
        .map(|family| format!("{} {:016x}\n", family.name(), family.load(Isa::best()).digest()));
    let digests: String = digests.collect();
    assert!(digests == include_str!("../data/digests.txt"), "they are now:\n{digests}");
}

#[test]
fn other_spellings_describe_the_same_model() {
    let rope = |theta| json!({"rope_type": "default", "rope_theta": theta});
    for (name, changes) in [
        ("granite4-mamba", json!({"time_step_limit": [0.0, "Infinity as Python writes it"], "mamba_d_head": "auto"})),
        ("granite4", json!({"rope_parameters": rope(300), "layer_types": ["full_attention", "full_attention"]})),
        ("smollm3", json!({"no_rope_layers": null, "layer_types": null, "bos_token_id": -1})),
        ("qwen3.5", json!({"layer_types": null, "full_attention_interval": 2, "attn_output_gate": true})),
        ("qwen3", json!({"architectures": null, "bos_token_id": null, "rope_scaling": null})),
        ("gpt-oss", json!({"layer_types": null})),
    ] {
        let family = Family::named(name);
        let respelled = family.load_as(family.edited(&changes).unwrap(), Isa::best());
        assert_eq!(respelled.digest(), family.load(Isa::best()).digest(), "{name} with {changes}");
    }
}

#[test]
fn the_size_of_the_weights_is_known_from_the_config() {
    let files = kvloom_prompt::ModelFiles::fetch("HuggingFaceTB/SmolLM2-135M-Instruct").unwrap();
    let tiny = ["gemma4", "granite4-mamba", "qwen3.5-moe", "lfm2", "gpt-oss"].map(Family::named);
    let models = tiny.iter().map(|family| (family.config(), family.shards(), 0.2));
    for (config, shards, margin) in models.chain([(ModelConfig::read(&files.config).unwrap(), files.weights, 0.01)]) {
        let data =
            |path: &PathBuf| safetensors::SafeTensors::read_metadata(&fs::read(path).unwrap()).unwrap().1.data_len();
        let ratio = config.weight_bytes(Precision::Bf16) as f64 / shards.iter().map(data).sum::<usize>() as f64;
        assert!((ratio - 1.0).abs() < margin, "{shards:?}: {ratio}");
    }
}
