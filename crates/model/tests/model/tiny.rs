//! A seeded checkpoint whose sizes are awkward for the kernels, against the scalar reference.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use fastrand::Rng;
use half::{bf16, f16};
use kvloom_kernels::reference;
use kvloom_model::{CpuModel, Isa, LoadError, ModelConfig};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::Runner;

const VOCAB: usize = 101;
const HIDDEN: usize = 48;
const INNER: usize = 70;
const LAYERS: usize = 2;
const HEADS: usize = 4;
const KV_HEADS: usize = 2;
const DIM: usize = 16;
const EPSILON: f32 = 1e-5;
const THETA: f32 = 500.0;

pub(crate) struct Tiny {
    pub(crate) config: Value,
    pub(crate) tensors: BTreeMap<String, (Vec<usize>, Vec<f32>)>,
    pub(crate) dtype: Dtype,
}

/// A checkpoint on disk, in two shards.
pub(crate) struct Saved {
    pub(crate) config: PathBuf,
    pub(crate) shards: Vec<PathBuf>,
    _folder: TempDir,
}

impl Tiny {
    pub(crate) fn new() -> Self {
        let mut shapes = vec![
            ("model.embed_tokens".to_owned(), vec![VOCAB, HIDDEN]),
            ("lm_head".to_owned(), vec![VOCAB, HIDDEN]),
            ("model.norm".to_owned(), vec![HIDDEN]),
        ];
        for layer in 0..LAYERS {
            let parts = [
                ("input_layernorm", vec![HIDDEN]),
                ("post_attention_layernorm", vec![HIDDEN]),
                ("self_attn.q_proj", vec![HEADS * DIM, HIDDEN]),
                ("self_attn.k_proj", vec![KV_HEADS * DIM, HIDDEN]),
                ("self_attn.v_proj", vec![KV_HEADS * DIM, HIDDEN]),
                ("self_attn.o_proj", vec![HIDDEN, HEADS * DIM]),
                ("mlp.gate_proj", vec![INNER, HIDDEN]),
                ("mlp.up_proj", vec![INNER, HIDDEN]),
                ("mlp.down_proj", vec![HIDDEN, INNER]),
            ];
            shapes.extend(parts.map(|(name, shape)| (format!("model.layers.{layer}.{name}"), shape)));
        }
        let mut rng = Rng::with_seed(0);
        let tensors = shapes.into_iter().map(|(name, shape)| {
            // Multiples of 1/128 near 0 or 1 are exact in every float format.
            let centre = if shape.len() == 1 { 1.0 } else { 0.0 };
            let values = (0..shape.iter().product()).map(|_| centre + f32::from(rng.i8(-40..=40)) / 128.0).collect();
            (format!("{name}.weight"), (shape, values))
        });
        let config = json!({
            "architectures": ["LlamaForCausalLM"], "vocab_size": VOCAB, "hidden_size": HIDDEN, "head_dim": DIM,
            "intermediate_size": INNER, "num_hidden_layers": LAYERS, "num_attention_heads": HEADS,
            "num_key_value_heads": KV_HEADS, "rms_norm_eps": EPSILON,
            "rope_parameters": {"rope_type": "default", "rope_theta": THETA},
        });
        Self { config, tensors: tensors.collect(), dtype: Dtype::BF16 }
    }

    pub(crate) fn save(&self) -> Saved {
        let encode = |&x: &f32| match self.dtype {
            Dtype::BF16 => bf16::from_f32(x).to_le_bytes().to_vec(),
            Dtype::F16 => f16::from_f32(x).to_le_bytes().to_vec(),
            _ => x.to_le_bytes().to_vec(),
        };
        let encoded =
            self.tensors.iter().map(|(name, (shape, values))| (name, shape, values.iter().flat_map(encode).collect()));
        let encoded: Vec<(_, _, Vec<u8>)> = encoded.collect();
        let folder = TempDir::new().unwrap();
        let shards = encoded.chunks(encoded.len().div_ceil(2)).enumerate().map(|(index, tensors)| {
            let views = tensors
                .iter()
                .map(|(name, shape, bytes)| (name, TensorView::new(self.dtype, shape.to_vec(), bytes).unwrap()));
            let path = folder.path().join(format!("shard-{index}.safetensors"));
            safetensors::serialize_to_file(views, None, &path).unwrap();
            path
        });
        let (shards, config) = (shards.collect(), folder.path().join("config.json"));
        std::fs::write(&config, serde_json::to_string_pretty(&self.config).unwrap()).unwrap();
        Saved { config, shards, _folder: folder }
    }

    fn reference_logits(&self, tokens: &[u32]) -> Vec<Vec<f32>> {
        let tensor = |name: &str| &self.tensors[&format!("{name}.weight")].1;
        let frequencies: Vec<f32> = (0..DIM / 2).map(|pair| THETA.powf(-2.0 * pair as f32 / DIM as f32)).collect();
        let (mut keys, mut values) = (vec![Vec::new(); LAYERS * KV_HEADS], vec![Vec::new(); LAYERS * KV_HEADS]);
        let add = |x: Vec<f32>, y: Vec<f32>| x.iter().zip(y).map(|(x, y)| x + y).collect::<Vec<_>>();
        let next = |(position, &token): (u32, &u32)| {
            let mut x = tensor("model.embed_tokens")[token as usize * HIDDEN..][..HIDDEN].to_vec();
            for layer in 0..LAYERS {
                let part = |name: &str| tensor(&format!("model.layers.{layer}.{name}"));
                let normed = reference::rms_norm(&x, part("input_layernorm"), EPSILON);
                let [q, k, v] =
                    ["q", "k", "v"].map(|name| reference::matmul(&normed, part(&format!("self_attn.{name}_proj"))));
                for (head, (k, v)) in k.chunks(DIM).zip(v.chunks(DIM)).enumerate() {
                    keys[layer * KV_HEADS + head].push(reference::rotate(k, position, &frequencies));
                    values[layer * KV_HEADS + head].push(v.to_vec());
                }
                let attended = q.chunks(DIM).enumerate().flat_map(|(head, q)| {
                    let shared = layer * KV_HEADS + head * KV_HEADS / HEADS;
                    reference::attention(
                        &reference::rotate(q, position, &frequencies),
                        &keys[shared],
                        &values[shared],
                        None,
                    )
                });
                x = add(x, reference::matmul(&attended.collect::<Vec<_>>(), part("self_attn.o_proj")));
                let normed = reference::rms_norm(&x, part("post_attention_layernorm"), EPSILON);
                let [gate, up] = ["mlp.gate_proj", "mlp.up_proj"].map(|name| reference::matmul(&normed, part(name)));
                x = add(x, reference::matmul(&reference::gated(&gate, &up), part("mlp.down_proj")));
            }
            reference::matmul(&reference::rms_norm(&x, tensor("model.norm"), EPSILON), tensor("lm_head"))
        };
        (0..).zip(tokens).map(next).collect()
    }
}

impl Saved {
    pub(crate) fn load(&self, isa: Isa) -> Result<Arc<CpuModel>, LoadError> {
        CpuModel::load(ModelConfig::read(&self.config)?, &self.shards, isa, 2).map(Arc::new)
    }
}

pub(crate) fn tokens(seed: u64, count: usize) -> Vec<u32> {
    let mut rng = Rng::with_seed(seed);
    (0..count).map(|_| rng.u32(..VOCAB as u32)).collect()
}

#[test]
fn logits_match_the_scalar_reference() {
    let (tiny, tokens) = (Tiny::new(), tokens(1, 40));
    let expected = tiny.reference_logits(&tokens).concat();
    for isa in Isa::available_for_floats() {
        let found =
            Runner::new(&tiny.save().load(isa).unwrap(), 2, tokens.len()).prefill(&tokens, tokens.len()).concat();
        let worst = found.iter().zip(&expected).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp).unwrap();
        assert!(found.len() == expected.len() && worst < 0.08, "{isa} is off by {worst}");
    }
}

#[test]
fn every_float_format_gives_the_same_logits() {
    let logits = [Dtype::BF16, Dtype::F16, Dtype::F32].map(|dtype| {
        let model = Tiny { dtype, ..Tiny::new() }.save().load(Isa::best()).unwrap();
        Runner::new(&model, 1, 5).prefill(&tokens(2, 5), 5)
    });
    assert!(logits[0] == logits[1] && logits[0] == logits[2]);
}

#[test]
fn a_batch_of_several_passes_equals_one_token_at_a_time() {
    let tokens = tokens(3, 1300);
    for isa in Isa::available_for_floats() {
        let model = Tiny::new().save().load(isa).unwrap();
        let mut runner = Runner::new(&model, 1, tokens.len());
        let singly: Vec<_> =
            (0..).zip(&tokens).flat_map(|(position, &token)| runner.forward(&[token], &[position], 1)).collect();
        assert!(Runner::new(&model, 3, tokens.len()).prefill(&tokens, 700) == singly[600..], "{isa}");
    }
}

#[test]
fn sparse_positions_are_recomputed_in_their_context() {
    let (right, positions) = (tokens(4, 300), [3, 4, 17, 200, 255, 256, 299]);
    let mut wrong = right.clone();
    positions.iter().for_each(|&position| wrong[position as usize] = (right[position as usize] + 1) % VOCAB as u32);
    for isa in Isa::available_for_floats() {
        // With one layer, a token's KV depends on that token alone, so repairing the changed ones is exact.
        let mut tiny = Tiny::new();
        tiny.config["num_hidden_layers"] = 1.into();
        let model = tiny.save().load(isa).unwrap();
        let expected = Runner::new(&model, 2, right.len()).prefill(&right, right.len());

        let mut runner = Runner::new(&model, 2, right.len());
        runner.prefill(&wrong, 0);
        let repaired = runner.forward(&positions.map(|position| right[position as usize]), &positions, positions.len());
        assert!(repaired == positions.map(|position| expected[position as usize].clone()), "{isa}");
    }
}

#[test]
fn the_digest_follows_every_weight_and_constant_and_nothing_else() {
    let digest = |edit: &dyn Fn(&mut Tiny)| {
        let mut tiny = Tiny::new();
        edit(&mut tiny);
        tiny.save().load(Isa::best()).unwrap().digest()
    };
    let plain = digest(&|_| {});
    assert_eq!(digest(&|tiny| tiny.dtype = Dtype::F32), plain);
    assert_ne!(digest(&|tiny| tiny.config["rope_parameters"]["rope_theta"] = json!(501)), plain);
    for name in Tiny::new().tensors.keys() {
        assert_ne!(digest(&|tiny| *tiny.tensors.get_mut(name).unwrap().1.last_mut().unwrap() += 0.5), plain, "{name}");
    }
}
