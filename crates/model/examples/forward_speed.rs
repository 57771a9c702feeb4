//! Times forward passes alone, with no scheduler and no HTTP: the thing to run under a profiler.
//!
//! Usage: `forward_speed MODEL_FOLDER [KERNELS[,int8]] [CASE]`

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use kvloom_model::{Arithmetic, Backend, Blocks, Chunk, CpuBackend, CpuModel, ModelConfig, Pool, Precision};

const BLOCK: usize = 16;
const CONTEXT: usize = 4096;

/// A name, the number of sequences, the first position, the tokens of each in a step, and the steps. The
/// sequences share the whole blocks before the first position.
const CASES: [(&str, usize, usize, usize, usize); 8] = [
    ("prefill-512", 1, 0, 512, 1),
    ("prefill-2048", 1, 0, 512, 4),
    ("prefill-64", 1, 0, 64, 1),
    ("decode-1", 1, 8, 1, 64),
    ("decode-1-deep", 1, 2048, 1, 32),
    ("decode-8", 8, 8, 1, 32),
    ("decode-8-shared", 8, 2048, 1, 32),
    ("decode-32", 32, 8, 1, 16),
];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let folder = PathBuf::from(arguments.next().ok_or("usage: forward_speed MODEL_FOLDER [KERNELS[,int8]] [CASE]")?);
    let kernels = arguments.next().unwrap_or("auto".into());
    let arithmetic = match kernels.strip_suffix(",int8") {
        Some(isa) => Arithmetic { isa: isa.parse()?, precision: Precision::Int8 },
        None => Arithmetic { isa: kernels.parse()?, precision: Precision::Bf16 },
    };
    let filter = arguments.next().unwrap_or_default();
    let threads = Pool::default_threads();

    let began = Instant::now();
    let config = ModelConfig::read(&folder.join("config.json"))?;
    let model = Arc::new(CpuModel::load(config, &[folder.join("model.safetensors")], arithmetic, threads)?);
    println!("{:16}{:9.3} s", "load", began.elapsed().as_secs_f64());

    let counting: Vec<u32> = (0..CONTEXT as u32).collect();
    let mut backend = CpuBackend::new(model, threads, CONTEXT / BLOCK, BLOCK)?;
    for (name, sequences, first, size, steps) in CASES.into_iter().filter(|case| case.0.contains(&filter)) {
        let (shared, own) = counting[..CONTEXT / BLOCK].split_at(first / BLOCK);
        let tables: Vec<_> = own.chunks(own.len() / sequences).map(|own| [shared, own].concat()).collect();
        let mut run = |start: usize, end: usize| {
            let run = &counting[start..end];
            let batch: Vec<_> = tables
                .iter()
                .take(if start == 0 && first >= BLOCK { 1 } else { sequences })
                .map(|blocks| Chunk {
                    tokens: run,
                    positions: run,
                    blocks: Blocks { full: blocks, sliding: &[] },
                    recurrence: Default::default(),
                    logit_rows: 1,
                    received: None,
                    overrides: None,
                })
                .collect();
            backend.forward(&batch, &|_, _| {})
        };
        run(0, first.max(1))?;
        let mut rates = Vec::new();
        for _ in 0..7 {
            let began = Instant::now();
            (0..steps).try_for_each(|step| run(first + step * size, first + (step + 1) * size))?;
            rates.push((sequences * size * steps) as f64 / began.elapsed().as_secs_f64());
        }
        rates.sort_by(f64::total_cmp);
        println!("{name:16}{:9.1} tokens/s, best {:.1}", rates[rates.len() / 2], rates[rates.len() - 1]);
    }
    Ok(())
}
