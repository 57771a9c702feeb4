//! A seeded checkpoint in SmolVLM's layout. A tile is 64 pixels and 16 tokens.

use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use kvloom_prompt::ModelFiles;
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::json;

const VOCAB: usize = 49_280;
const WIDTH: usize = 32;

pub(super) static FOLDER: LazyLock<String> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("tiny-vision");
    let draft = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    write(draft.path());
    // File by file, so that a server of another test process never reads half of one.
    fs::create_dir_all(&folder).unwrap();
    for file in fs::read_dir(draft.path()).unwrap().flatten() {
        fs::rename(file.path(), folder.join(file.file_name())).unwrap();
    }
    folder.to_str().unwrap().into()
});

fn write(folder: &Path) {
    let real = ModelFiles::fetch(super::MODEL).unwrap();
    for file in [real.tokenizer, real.tokenizer_config.unwrap()] {
        fs::write(folder.join(file.file_name().unwrap()), fs::read(&file).unwrap()).unwrap();
    }
    let layer =
        json!({"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2});
    let config = json!({
        "model_type": "idefics3", "image_token_id": 49_190, "scale_factor": 2, "tie_word_embeddings": true,
        "text_config": super::with(layer.clone(), json!({"model_type": "llama", "vocab_size": VOCAB})),
        "vision_config": super::with(layer, json!({"image_size": 64, "patch_size": 8})),
    });
    let preprocessor = json!({
        "do_image_splitting": true, "size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 64},
        "image_mean": [0.5, 0.5, 0.5], "image_std": [0.5, 0.5, 0.5],
    });
    fs::write(folder.join("config.json"), config.to_string()).unwrap();
    fs::write(folder.join("preprocessor_config.json"), preprocessor.to_string()).unwrap();

    let mut rng = fastrand::Rng::with_seed(0);
    let mut values = |shape: &[usize]| -> Vec<u8> {
        let centre = if shape.len() == 1 { 0.5 } else { 0.0 };
        (0..shape.iter().product()).flat_map(|_| (centre + (rng.f32() - 0.5) * 0.6).to_le_bytes()).collect()
    };
    let tensors: Vec<_> = shapes().into_iter().map(|(name, shape)| (name, values(&shape), shape)).collect();
    let views =
        tensors.iter().map(|(name, bytes, shape)| (name, TensorView::new(Dtype::F32, shape.clone(), bytes).unwrap()));
    safetensors::serialize_to_file(views, None, &folder.join("model.safetensors")).unwrap();
}

fn shapes() -> Vec<(String, Vec<usize>)> {
    let groups: [(&str, &str, &[usize]); 10] = [
        ("text_model.{}.weight", "embed_tokens", &[VOCAB, WIDTH]),
        ("text_model.{}.weight", "norm layers.0.input_layernorm layers.0.post_attention_layernorm", &[WIDTH]),
        (
            "text_model.layers.0.{}_proj.weight",
            "self_attn.q self_attn.k self_attn.v self_attn.o mlp.gate mlp.up mlp.down",
            &[WIDTH, WIDTH],
        ),
        ("connector.{}.proj.weight", "modality_projection", &[WIDTH, 4 * WIDTH]),
        ("vision_model.embeddings.{}.weight", "patch_embedding", &[WIDTH, 3, 8, 8]),
        ("vision_model.embeddings.{}.weight", "position_embedding", &[64, WIDTH]),
        ("vision_model.{}", "embeddings.patch_embedding.bias post_layernorm.weight post_layernorm.bias", &[WIDTH]),
        ("vision_model.encoder.layers.0.layer_norm{}", "1.weight 1.bias 2.weight 2.bias", &[WIDTH]),
        ("vision_model.encoder.layers.0.{}.weight", LINEAR, &[WIDTH, WIDTH]),
        ("vision_model.encoder.layers.0.{}.bias", LINEAR, &[WIDTH]),
    ];
    const LINEAR: &str = "self_attn.q_proj self_attn.k_proj self_attn.v_proj self_attn.out_proj mlp.fc1 mlp.fc2";
    let named = groups.iter().flat_map(|(pattern, parts, shape)| {
        parts.split(' ').map(|part| (format!("model.{}", pattern.replace("{}", part)), shape.to_vec()))
    });
    named.collect()
}
