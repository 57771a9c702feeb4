//! Times forward passes alone, with no scheduler and no HTTP: the thing to run under a profiler.
//!
//! Usage: `forward_speed MODEL [KERNELS[,int8][,int4][,kv8]] [CASE,...] [REPEATS]`, where `MODEL` is as for `kvloom serve`.

use std::time::Instant;

use kvloom_model::{Blocks, CacheGroup, Chunk, Model, Pool, Recurrence, Snapshot};

mod support;

const BLOCK: usize = 16;
const CONTEXT: usize = 4096;
const MOST_SEQUENCES: usize = 32;

/// A name, the number of sequences, the first position, the tokens of each in a step, and the steps. The
/// sequences share the whole blocks before the first position.
const CASES: [(&str, usize, usize, usize, usize); 9] = [
    ("prefill-512", 1, 0, 512, 1),
    ("prefill-2048", 1, 0, 512, 4),
    ("prefill-64", 1, 0, 64, 1),
    ("decode-1", 1, 8, 1, 64),
    ("decode-1-deep", 1, 4000, 1, 32),
    ("guess-4", 1, 8, 4, 32),
    ("decode-8", 8, 8, 1, 32),
    ("decode-8-shared", 8, 2048, 1, 32),
    ("decode-32", MOST_SEQUENCES, 8, 1, 16),
];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let path =
        arguments.next().ok_or("usage: forward_speed MODEL [KERNELS[,int8][,int4][,kv8]] [CASE,...] [REPEATS]")?;
    let arithmetic = arguments.next().unwrap_or("auto".into());
    let chosen = arguments.next();
    let wanted = |name: &str| chosen.as_ref().is_none_or(|chosen| chosen.split(',').any(|chosen| chosen == name));
    let repeats =
        arguments.next().map_or(Ok(7), |repeats| repeats.parse::<std::num::NonZeroUsize>().map(usize::from))?;
    let threads = Pool::default_threads();

    let began = Instant::now();
    let model = support::load(&path, &arithmetic)?;
    let vocab_size = model.info().vocab_size as u32;
    println!("{:16}{:9.3} s", "load", began.elapsed().as_secs_f64());

    let counting: Vec<u32> = (0..CONTEXT as u32).collect();
    // Sequences differ in their tokens, so that they choose different experts.
    let mut rng = fastrand::Rng::with_seed(0);
    let tokens: Vec<u32> = (0..2 * CONTEXT).map(|_| rng.u32(..vocab_size)).collect();
    let bytes = model.cache_shape(BLOCK).block_bytes;
    let kv_bytes = CONTEXT / BLOCK * bytes[CacheGroup::Full].max(bytes[CacheGroup::Sliding]);
    let mut backend = model.backend(threads, BLOCK, kv_bytes.max(MOST_SEQUENCES * bytes[CacheGroup::Recurrent]))?;
    for (name, sequences, first, size, steps) in CASES.into_iter().filter(|case| wanted(case.0)) {
        let (shared, own) = counting[..CONTEXT / BLOCK].split_at(first / BLOCK);
        let tables: Vec<_> = own.chunks(own.len() / sequences).map(|own| [shared, own].concat()).collect();
        let mut run = |start: usize, end: usize| {
            let states: Vec<_> = (0..sequences as u32).map(|block| [Snapshot { tokens: end, block }]).collect();
            let batch: Vec<_> = (0..if start == 0 && first >= BLOCK { 1 } else { sequences })
                .map(|sequence| Chunk {
                    tokens: &tokens[64 * sequence..][start..end],
                    positions: &counting[start..end],
                    blocks: Blocks { full: &tables[sequence], sliding: &tables[sequence] },
                    recurrence: Recurrence {
                        from: (start > 0).then_some(sequence as u32),
                        snapshots: &states[sequence],
                    },
                    logit_rows: 1,
                    received: None,
                    depths: &[],
                    overrides: None,
                })
                .collect();
            backend.forward(&batch, &|_, _| {})
        };
        run(0, first.max(1))?;
        let mut rates = Vec::new();
        for _ in 0..repeats {
            let began = Instant::now();
            (0..steps).try_for_each(|step| run(first + step * size, first + (step + 1) * size))?;
            rates.push((sequences * size * steps) as f64 / began.elapsed().as_secs_f64());
        }
        rates.sort_by(f64::total_cmp);
        println!("{name:16}{:9.1} tokens/s, best {:.1}", rates[rates.len() / 2], rates[rates.len() - 1]);
    }
    Ok(())
}
