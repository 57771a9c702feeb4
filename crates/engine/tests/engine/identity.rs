//! Exact reuse is invisible: the real model's tokens and logprobs, to the bit, however their KV came about.

use std::sync::{Arc, LazyLock};

use kvloom_engine::{Engine, EngineConfig, Event, Lookup, Request, Sampling};
use kvloom_model::{Arithmetic, CacheGroup, CpuModel, Isa, Model, ModelConfig, Precision};
use kvloom_prompt::ModelFiles;

use crate::fake::{Outcome, greedy};

fn load(arithmetic: impl Into<Arithmetic>) -> Arc<CpuModel> {
    let files = ModelFiles::fetch("HuggingFaceTB/SmolLM2-135M-Instruct").unwrap();
    Arc::new(CpuModel::load(ModelConfig::read(&files.config).unwrap(), &files.weights, arithmetic, 2).unwrap())
}

static BEST: LazyLock<Arc<CpuModel>> = LazyLock::new(|| load(Isa::best()));

fn run(engine: &Engine, requests: &[Request]) -> Vec<Outcome> {
    engine.submit(requests.to_vec()).unwrap().into_iter().map(Outcome::of).collect()
}

fn noise(seed: u64, count: usize) -> impl Iterator<Item = u32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..count).map(move |_| rng.u32(100..40_000))
}

fn check_identity(model: &Arc<CpuModel>, prompt_len: usize) {
    let start = |config: EngineConfig| Engine::start(model.clone(), &config).unwrap();
    let plain = EngineConfig::default;
    let sampling = Sampling { temperature: 0.8, top_p: 0.9, seed: Some(1), ..Sampling::default() };
    let request = Request { sampling, ..greedy(noise(0, prompt_len), 20) };
    let cold = run(&start(plain()), std::slice::from_ref(&request)).remove(0);
    let check = |case: &str, engine: &Engine, before: &[Request]| {
        let outcome = run(engine, &[before, std::slice::from_ref(&request)].concat()).pop().unwrap();
        assert!(outcome.visible == cold.visible, "{} differs when {case}", model.isa());
        outcome.cached_tokens
    };

    let engine = start(EngineConfig { threads: 1, ..plain() });
    run(&engine, &[greedy(noise(0, 40).chain([1]), 1)]);
    assert_eq!(check("partly cached, on one thread", &engine, &[]), 32);
    assert_eq!(check("cached", &engine, &[]), (prompt_len - 1) / 16 * 16);

    let others = [greedy(noise(1, 9), 30), greedy(noise(0, 35).chain(noise(2, 5)), 8)];
    assert_eq!(check("batched, on five threads", &start(EngineConfig { threads: 5, ..plain() }), &others), 32);
    check("chunked", &start(EngineConfig { max_num_batched_tokens: 13, block_size: 48, ..plain() }), &others[..1]);

    let lookup = Some(Lookup { least_match: 1, full_match: 1, tokens: 3 });
    check("guessing", &start(EngineConfig { lookup, ..plain() }), &[]);

    let kv_cache_memory = (model.cache_shape(16).block_bytes[CacheGroup::Full] * (prompt_len + 20).div_ceil(16)) as u64;
    let engine = start(EngineConfig { kv_cache_memory, ..plain() });
    check("preempted", &engine, &[greedy(noise(3, 9), 30)]);
    assert!(engine.stats().preemptions > 0);
}

#[test]
fn logprobs_are_bit_identical_however_the_kv_came_about() {
    check_identity(&BEST, 300);
    for isa in Isa::available_for_floats().into_iter().skip(1) {
        check_identity(&load(isa), 52);
    }
}

#[test]
fn quantized_weights_and_kv_are_as_exact_and_each_has_its_own_kv_format() {
    let format =
        |model: &Arc<CpuModel>| Engine::start(model.clone(), &EngineConfig::default()).unwrap().kv_format().to_string();
    for (precision, int8_kv, name) in [(Precision::Int8, false, "int8"), (Precision::Int4, true, "int4.kv-int8")] {
        let model = load(Arithmetic { isa: Isa::best(), precision, int8_kv });
        check_identity(&model, 70);
        assert_eq!(format(&model), format(&BEST).replace("bf16", name));
        assert_ne!(format(&model), format(&BEST));
    }
}

#[test]
fn a_cache_takes_half_of_the_free_memory_or_what_the_context_needs() {
    let context = (8192 / 16 * BEST.cache_shape(16).block_bytes[CacheGroup::Full]) as u64;
    let within = |config: &EngineConfig, free| config.cache_memory_within(&**BEST, free);
    let (plain, short) = (EngineConfig::default(), EngineConfig { max_model_len: Some(64), ..EngineConfig::default() });
    assert_eq!([8 << 30, 300_000_000, 100_000_000].map(|free| within(&plain, free)), [4 << 30, context, 90_000_000]);
    assert_eq!(within(&short, 100_000_000), 50_000_000);
}

#[test]
fn scoring_a_reply_gives_the_logprobs_that_it_was_generated_with() {
    let engine = Engine::start(BEST.clone(), &EngineConfig::default()).unwrap();
    let reply = run(&engine, &[greedy(noise(4, 30), 10)]).remove(0);
    let scored = run(&engine, &[Request { prompt_logprobs: Some(3), ..greedy(noise(4, 30).chain(reply.tokens()), 1) }]);
    let Event::Prefilled { prompt_logprobs, .. } = &scored[0].visible[0] else { panic!("no prefill event") };
    let generated = reply
        .visible
        .into_iter()
        .filter_map(|event| if let Event::Token { logprobs, .. } = event { logprobs } else { None });
    assert_eq!(prompt_logprobs[29..], generated.collect::<Vec<_>>());
}

#[test]
fn settings_that_cannot_work_name_their_flag() {
    let plain = EngineConfig::default;
    for (config, message) in [
        (EngineConfig { threads: 0, ..plain() }, "--threads must be from 1"),
        (EngineConfig { block_size: 24, ..plain() }, "--block-size must be a multiple of 16"),
        (EngineConfig { max_model_len: Some(9000), ..plain() }, "--max-model-len must be from 2 to 8192"),
        (EngineConfig { max_num_batched_tokens: 0, ..plain() }, "--max-num-batched-tokens must be from 1"),
        (EngineConfig { kv_cache_memory: 1000, ..plain() }, "--kv-cache-memory is 1000 bytes"),
        (EngineConfig { kv_cache_memory: 1 << 20, max_model_len: Some(64), ..plain() }, "64 tokens needs"),
        (EngineConfig { kv_cache_memory: u64::MAX, ..plain() }, "lower --kv-cache-memory"),
    ] {
        let error = Engine::start(BEST.clone(), &config).err().expect(message).to_string();
        assert!(error.contains(message), "{error}");
    }
}
