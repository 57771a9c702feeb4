//! Disk KV blocks and calibrations of version 1.

use std::fs;
use std::path::{Path, PathBuf};

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};

use super::record;
use crate::support::{COMPLETIONS, MODEL, Server, cached_tokens, completion, kvloom};

/// A model of each released kind, with two layers of two KV heads. The recorded blocks are of exactly these weights.
fn write_model(folder: &Path, kind: &str) {
    let mut config = json!({
        "model_type": "llama", "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 16,
        "num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 64, "max_position_embeddings": 256,
        "rms_norm_eps": 1e-5, "rope_theta": 500.0, "tie_word_embeddings": true,
    });
    let mut parts: Vec<(&str, &[usize])> = vec![
        ("input_layernorm.weight", &[32]),
        ("post_attention_layernorm.weight", &[32]),
        ("self_attn.q_proj.weight", &[64, 32]),
        ("self_attn.k_proj.weight", &[32, 32]),
        ("self_attn.v_proj.weight", &[32, 32]),
        ("self_attn.o_proj.weight", &[32, 64]),
        ("mlp.gate_proj.weight", &[32, 32]),
        ("mlp.up_proj.weight", &[32, 32]),
        ("mlp.down_proj.weight", &[32, 32]),
    ];
    let mut tensors =
        vec![("model.embed_tokens.weight".to_owned(), &[64, 32][..]), ("model.norm.weight".into(), &[32])];
    match kind {
        "llama" => {}
        "llama3" => {
            config["rope_scaling"] = json!({
                "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
                "original_max_position_embeddings": 64,
            });
        }
        "mistral" => {
            (config["model_type"], config["sliding_window"]) = (kind.into(), 128.into());
            config["tie_word_embeddings"] = false.into();
            tensors.push(("lm_head.weight".into(), &[64, 32]));
        }
        "qwen2" => {
            config["model_type"] = kind.into();
            parts.extend([("self_attn.q_proj.bias", &[64][..]), ("self_attn.k_proj.bias", &[32])]);
            parts.push(("self_attn.v_proj.bias", &[32]));
        }
        _ => {
            config["model_type"] = kind.into();
            parts.extend([("self_attn.q_norm.weight", &[16][..]), ("self_attn.k_norm.weight", &[16])]);
        }
    }
    for layer in 0..2 {
        tensors.extend(parts.iter().map(|&(name, shape)| (format!("model.layers.{layer}.{name}"), shape)));
    }
    // Its own generator, since a library's sequence may change.
    let mut state = 1u32;
    let mut values = |shape: &[usize]| -> Vec<u8> {
        let value = |_| {
            state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            (f32::from((state >> 24) as i8) / 256.0 + if shape.len() == 1 { 1.0 } else { 0.0 }).to_le_bytes()
        };
        (0..shape.iter().product()).flat_map(value).collect()
    };
    let tensors: Vec<_> = tensors.into_iter().map(|(name, shape)| (name, values(shape), shape)).collect();
    let views =
        tensors.iter().map(|(name, bytes, shape)| (name, TensorView::new(Dtype::F32, shape.to_vec(), bytes).unwrap()));
    safetensors::serialize_to_file(views, None, &folder.join("model.safetensors")).unwrap();
    let tokenizer =
        json!({"decoder": {"type": "ByteFallback"}, "model": {"type": "BPE", "vocab": {"a": 0}, "merges": []}});
    fs::write(folder.join("tokenizer.json"), tokenizer.to_string()).unwrap();
    fs::write(folder.join("config.json"), config.to_string()).unwrap();
}

fn files(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
}

/// The engine writes to its folder, so it gets a copy.
fn copy_of(folder: &Path) -> tempfile::TempDir {
    let copy = tempfile::tempdir().unwrap();
    for file in files(folder) {
        let to = copy.path().join(file.strip_prefix(folder).unwrap());
        fs::create_dir_all(to.parent().unwrap()).unwrap();
        fs::write(to, fs::read(file).unwrap()).unwrap();
    }
    copy
}

fn logprobs(reply: &Value) -> Vec<f64> {
    serde_json::from_value(reply["choices"][0]["logprobs"]["token_logprobs"].clone()).unwrap()
}

/// A changed digest or block hash finds no block. A changed layout reads one wrongly, which changes the logprobs.
#[tokio::test]
async fn stored_blocks_are_found_and_mean_the_same() {
    let int8 = ["--quantization=int8"].as_slice();
    for (kind, flags, salt) in [
        ("llama", &[][..], None),
        ("llama", int8, Some("tenant")),
        ("llama3", &[], None),
        ("mistral", &[], None),
        ("qwen2", &[], None),
        ("qwen3", &[], None),
    ] {
        let (model, cache) = (tempfile::tempdir().unwrap(), copy_of(&record("kv-cache")));
        write_model(model.path(), kind);
        let paths = ["engine", model.path().to_str().unwrap(), "--kv-cache-dir", cache.path().to_str().unwrap()];
        // The blocks were computed from f32 activations. The bf16 instructions round those, which int8 magnifies.
        let engine = Server::start(&[&paths, flags, &["--kernels=portable"]].concat());
        let mut body = completion(&Vec::from_iter((0..34).map(|n| n * 7 % 64)), 1);
        (body["logprobs"], body["cache_salt"]) = (0.into(), json!(salt));
        let from_disk = engine.reply(COMPLETIONS, &body).await;
        assert_eq!(cached_tokens(&from_disk), 32, "{kind} {flags:?}");
        body["cache_salt"] = "another".into();
        let computed = engine.reply(COMPLETIONS, &body).await;
        assert_eq!(cached_tokens(&computed), 0);
        // The blocks may come from other vector instructions than this machine's.
        let (stored, fresh) = (logprobs(&from_disk)[0], logprobs(&computed)[0]);
        assert!((stored - fresh).abs() < 0.02, "{kind} {flags:?}: {stored} from disk, {fresh} computed");
    }
}

#[tokio::test]
async fn a_real_models_blocks_keep_their_names() {
    let cache = tempfile::tempdir().unwrap();
    let engine = Server::start(&["engine", MODEL, "--kv-cache-dir", cache.path().to_str().unwrap()]);
    let prompt = [
        21411, 9370, 25306, 12748, 27056, 23624, 28574, 25244, 22365, 18368, 1950, 28536, 16257, 26426, 9160, 22265, 1,
    ];
    engine.reply(COMPLETIONS, &completion(&prompt, 1)).await;
    engine.wait_for("kvloom_kv_blocks_stored_total", |blocks| blocks >= 1.0).await;
    let block = "kvloom-v1.model-178874ff53c05e94.bf16.block-16/ae8a59cd7e6a15ff3ffc686a4db7dc277b031bb81a6c2dd095ec9c97b102aa3a.kv";
    let size = fs::metadata(cache.path().join(block)).map(|file| file.len());
    assert_eq!(size.ok(), Some(368_704), "{:?}", files(cache.path()));
}

#[tokio::test]
#[ignore = "needs a release's own files, in the folder that KVLOOM_RELEASE names"]
async fn a_real_models_released_blocks_give_the_released_reply() {
    let release = PathBuf::from(std::env::var_os("KVLOOM_RELEASE").unwrap());
    let interface: Value = serde_json::from_slice(&fs::read(release.join("interface.json")).unwrap()).unwrap();
    let cache = copy_of(&release.join("kv-cache"));
    let engine = Server::start(&["engine", MODEL, "--kv-cache-dir", cache.path().to_str().unwrap()]);
    let body = json!({"prompt": interface["stored_prompt"], "max_tokens": 4, "temperature": 0});
    let reply = engine.reply(COMPLETIONS, &body).await;
    assert_eq!((cached_tokens(&reply), &reply["choices"][0]["text"]), (32, &interface["stored_prompt_reply"]));
}

#[test]
fn a_calibration_gives_its_speeds() {
    let trace =
        crate::config_files::saved(r#"{"timestamp": 0, "input_length": 500, "output_length": 9, "hash_ids": [0]}"#);
    let mut command = kvloom(&["simulate", trace.path().to_str().unwrap(), "--json", "--calibration"]);
    let report: Value =
        serde_json::from_slice(&command.arg(record("calibration.json")).output().unwrap().stdout).unwrap();
    // The request, one step, and the prompt with the 30 tokens of the template. The simulator varies a step a little.
    let first_token = 0.25 + 0.5 + 530.0 * 0.002;
    assert!((report["ttft_mean_s"].as_f64().unwrap() / first_token - 1.0).abs() < 0.1, "{report}");
}
