//! A tiny RoBERTa reranker that `scripts/make_pooling_reference.py` wrote. Real BERT models are tested through `serve`.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use fastrand::Rng;
use kvloom_model::{Isa, LoadError, PoolingBackend, PoolingConfig, PoolingInput, PoolingModel};
use serde_json::{Value, json};

fn file(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/roberta").join(name)
}

fn backend(isa: Isa, threads: usize) -> PoolingBackend {
    let config = PoolingConfig::read::<LoadError>(&file("config.json"), |_| Ok(None)).unwrap();
    assert_eq!(config.max_tokens, 64);
    let model = PoolingModel::load(config, &[file("model.safetensors")], isa, 1).unwrap();
    PoolingBackend::new(Arc::new(model), threads).unwrap()
}

#[test]
fn scores_agree_with_transformers() {
    let expected: Vec<(Vec<u32>, f32)> =
        serde_json::from_slice(&std::fs::read(file("expected.json")).unwrap()).unwrap();
    let inputs =
        Vec::from_iter(expected.iter().map(|(tokens, _)| PoolingInput { tokens: tokens.clone(), first_segment: 3 }));
    for isa in Isa::available_for_floats() {
        for (found, (_, score)) in backend(isa, 2).forward(&inputs).iter().zip(&expected) {
            assert!((found[0] - score).abs() < 0.005, "{isa}: {found:?} is not {score}");
        }
    }
}

#[test]
fn a_score_does_not_depend_on_its_batch_or_the_threads() {
    let (mut together, mut alone, mut rng) = (backend(Isa::best(), 3), backend(Isa::best(), 1), Rng::with_seed(0));
    for longest in [1, 3, 17, 64, 64] {
        let mut batch = Vec::new();
        let mut random =
            || PoolingInput { tokens: (0..rng.usize(1..=longest)).map(|_| rng.u32(..40)).collect(), first_segment: 2 };
        while let Some(next) = Some(random()).filter(|next| PoolingBackend::has_room(&batch, next)) {
            batch.push(next);
        }
        assert_eq!(together.forward(&batch), Vec::from_iter(batch.chunks(1).flat_map(|one| alone.forward(one))));
    }
}

#[test]
fn what_would_give_wrong_vectors_is_refused_by_name() {
    let pooling = json!([{"path": "pool", "type": "sentence_transformers.models.Pooling"}]);
    for (key, value, modules, cause) in [
        ("hidden_act", json!("relu"), &pooling, "hidden_act is \"relu\""),
        ("id2label", json!({"0": "no", "1": "yes"}), &pooling, "2 labels"),
        ("num_attention_heads", json!(4), &pooling, "heads of 16"),
        ("architectures", json!(["XLMRobertaModel"]), &pooling, "max_tokens"),
        ("architectures", json!(["XLMRobertaModel"]), &json!([{"path": "", "type": "models.Dense"}]), "models.Dense"),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let mut config: Value = serde_json::from_slice(&std::fs::read(file("config.json")).unwrap()).unwrap();
        config[key] = value;
        std::fs::create_dir(folder.path().join("pool")).unwrap();
        for (name, json) in [
            ("config.json", &config),
            ("modules.json", modules),
            ("pool/config.json", &json!({"pooling_mode_max_tokens": true})),
        ] {
            std::fs::write(folder.path().join(name), format!("\u{feff}{json:#}\r\n")).unwrap();
        }
        let beside = |name: &str| Ok::<_, LoadError>(Some(folder.path().join(name)).filter(|path| path.exists()));
        let error = PoolingConfig::read(&folder.path().join("config.json"), beside).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
