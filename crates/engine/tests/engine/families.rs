//! Exact reuse is invisible in every family of models, tried on its tiny seeded checkpoint.

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use kvloom_engine::{
    DiskTier, Draft, Engine, EngineConfig, EngineInfo, Export, Exported, Exports, KvStore, Lookup, Request, Sampling,
    Scheduler, Sequence,
};
use kvloom_model::{Arithmetic, CpuModel, Isa, Model, ModelConfig, Precision};

use crate::fake::{Outcome, greedy};

const PROMPT_LEN: usize = 250;

fn load(folder: &Path, arithmetic: Arithmetic) -> Arc<CpuModel> {
    let files = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let weights: Vec<_> =
        files.filter(|path| path.extension().is_some_and(|extension| extension == "safetensors")).collect();
    let config = ModelConfig::read(&folder.join("config.json")).unwrap();
    Arc::new(CpuModel::load(config, &weights, arithmetic, 1).unwrap())
}

fn run(engine: &Engine, requests: &[Request]) -> Vec<Outcome> {
    let generations: Vec<_> = engine.submit(requests.to_vec()).unwrap();
    generations.into_iter().map(Outcome::of).collect()
}

fn export(engine: &Engine, request: &Request, exports: Exports) -> Export {
    let mut generation = engine.submit(vec![Request { exports, ..request.clone() }]).unwrap().remove(0);
    let (Exported::Prompt(export) | Exported::Reusable(export)) =
        generation.take_exports().unwrap().blocking_recv().unwrap();
    export
}

/// Runs `request`, which loses its seat to `other` in its prompt and again in its reply.
fn preempted(model: Arc<dyn Model>, info: EngineInfo, request: &Request, other: Request) -> Outcome {
    let (info, now) = (EngineInfo { max_num_seqs: 1, max_num_batched_tokens: 100, ..info }, Instant::now());
    let mut backend = model.backend(1, info.block_size, info.cache_bytes).unwrap();
    let mut scheduler = Scheduler::new(info, Isa::best(), KvStore::new(&info, backend.memory()));
    let urgent = Request { priority: -1, ..other };
    let [generation, ..] = [(request, 1), (&urgent, 30), (&urgent, 100)].map(|(request, steps)| {
        let (sequence, generation) = Sequence::new(request.clone(), &info, now).unwrap();
        scheduler.add([sequence]);
        (0..steps).for_each(|_| _ = scheduler.step(&mut *backend, now));
        generation
    });
    scheduler.send_events();
    assert_eq!(scheduler.stats().preemptions, 2);
    Outcome::of(generation)
}

fn check_family(folder: &Path, arithmetic: Arithmetic) {
    let (model, plain) = (load(folder, arithmetic), || EngineConfig {
        threads: 1,
        kv_cache_memory: 64 << 20,
        ..EngineConfig::default()
    });
    let start = |config: EngineConfig| Engine::start(model.clone(), &config).unwrap();
    let info = *start(plain()).info();
    // Few distinct tokens, so that prompt lookup has guesses to make.
    let noise = |seed, count| {
        let mut rng = fastrand::Rng::with_seed(seed);
        (0..count).map(move |_| rng.u32(3..9))
    };
    let logit_bias = vec![(3, 9.0), (4, 9.0)];
    let sampling = Sampling { temperature: 0.8, seed: Some(1), logit_bias, ..Sampling::default() };
    let request = Request { sampling, ..greedy(noise(0, PROMPT_LEN), 40) };
    let cold = run(&start(plain()), std::slice::from_ref(&request)).remove(0);
    let check = |case: &str, engine: &Engine, before: &[Request]| {
        let outcome = run(engine, &[before, std::slice::from_ref(&request)].concat()).pop().unwrap();
        assert!(outcome.visible == cold.visible, "{} in {arithmetic} differs when {case}", folder.display());
        outcome.cached_tokens
    };

    let engine = start(plain());
    run(&engine, &[greedy(noise(0, 100), 1)]);
    assert!(check("partly cached", &engine, &[]) >= 100 - 32);
    assert!(check("cached", &engine, &[]) >= PROMPT_LEN - 32);

    let others = [greedy(noise(1, 9), 30), greedy(noise(0, 70).chain([9; 50]), 8)];
    assert_eq!(check("batched, on three threads", &start(EngineConfig { threads: 3, ..plain() }), &others), 64);
    check("chunked", &start(EngineConfig { max_num_batched_tokens: 13, block_size: 48, ..plain() }), &others[..1]);

    let engine = start(EngineConfig { lookup: Some(Lookup { least_match: 1, full_match: 1, tokens: 3 }), ..plain() });
    check("guessing", &engine, &[]);
    assert!((1..engine.stats().guessed_tokens).contains(&engine.stats().right_guesses));

    let engine = start(EngineConfig { draft: Some(Draft { model: model.clone(), tokens: 4 }), ..plain() });
    check("drafted", &engine, &[]);
    assert!(engine.stats().guessed_tokens > 0);

    let outcome = preempted(model.clone(), info, &request, greedy(noise(2, 20), 2));
    assert!(outcome.visible == cold.visible, "{} in {arithmetic} differs when preempted", folder.display());

    let (leased, decode) =
        (export(&start(plain()), &request, Exports { reusable: false, prompt: true }), start(plain()));
    let (chain, mut block) = (Arc::new(request.chain(&info)), Vec::new());
    let mut import = decode.store().import(&chain, decode.store().handover(&chain)).unwrap();
    while let Some(name) = import.missing().first() {
        leased.read(leased.hashes().iter().position(|found| found == name).unwrap(), &mut block);
        import.add(&block).unwrap();
    }
    assert!(check("split", &decode, &[]) >= PROMPT_LEN - 32);

    let (root, engine) = (tempfile::tempdir().unwrap(), start(plain()));
    let disk = DiskTier::open(root.path(), 1 << 30, engine.kv_format().clone(), engine.store().block_bytes()).unwrap();
    disk.save(&export(&start(plain()), &request, Exports { reusable: true, prompt: false })).unwrap();
    disk.load(&mut engine.store().import(&chain, engine.store().reachable(&chain, |name| disk.has(name))).unwrap());
    assert!(check("read from disk", &engine, &[]) >= PROMPT_LEN - 32);
}

#[test]
fn every_family_is_bit_identical_however_its_state_came_about() {
    let folders = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../model/tests/data/families")).unwrap();
    for folder in folders.map(|entry| entry.unwrap().path()) {
        for (precision, int8_kv) in [(Precision::Bf16, false), (Precision::Int8, false), (Precision::Int4, true)] {
            check_family(&folder, Arithmetic { isa: Isa::best(), precision, int8_kv });
        }
    }
}
