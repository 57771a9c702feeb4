//! On every family, a token's logits have the same bits however they were reached.

use std::sync::Arc;

use fastrand::Rng;
use kvloom_model::{Arithmetic, Backend, Blocks, CacheGroup, Chunk, CpuModel, Isa, Model, Recurrence, Snapshot};

use crate::families::{Family, arithmetics};
use crate::{BLOCK, Runner, backend, forward, stale_behind};

/// More than one pass, and more than two of attention's windows.
const TOKENS: usize = 640;
/// The blocks that a sequence of that length takes in an attention group.
const BLOCKS: usize = TOKENS / BLOCK;

fn each_model(check: impl Fn(&Arc<CpuModel>, &str)) {
    for (index, family) in Family::all().into_iter().enumerate() {
        // Every family meets the best path in each precision, and a third of the other pairings.
        let chosen =
            |&(other, arithmetic): &(usize, Arithmetic)| arithmetic.isa == Isa::best() || (index + other) % 3 == 0;
        for (_, arithmetic) in arithmetics().into_iter().enumerate().filter(chosen) {
            check(&family.load(arithmetic), &format!("{} in {arithmetic}", family.name()));
        }
    }
}

fn tokens(seed: u64) -> Vec<u32> {
    let mut rng = Rng::with_seed(seed);
    (0..TOKENS).map(|_| rng.u32(..40)).collect()
}

/// A chunk that owns what it refers to.
struct Step<'a> {
    tokens: &'a [u32],
    positions: Vec<u32>,
    blocks: Vec<u32>,
    from: Option<u32>,
    snapshots: Vec<Snapshot>,
    logit_rows: usize,
}

fn run(model: &CpuModel, backend: &mut dyn Backend, steps: &[Step<'_>]) -> Vec<Vec<Vec<f32>>> {
    let shape = model.cache_shape(BLOCK);
    let sliding: Vec<_> =
        steps.iter().map(|step| stale_behind(&shape, &step.blocks, step.positions[0] as usize)).collect();
    let batch = steps.iter().zip(&sliding).map(|(step, sliding)| Chunk {
        tokens: &step.tokens[step.positions[0] as usize..][..step.positions.len()],
        positions: &step.positions,
        blocks: Blocks { full: &step.blocks, sliding },
        recurrence: Recurrence { from: step.from, snapshots: &step.snapshots },
        logit_rows: step.logit_rows,
        received: None,
        depths: &[],
        overrides: None,
    });
    forward(backend, &batch.collect::<Vec<_>>())
}

#[test]
fn chunks_batches_and_threads_change_no_bit() {
    let sequences = [1, 2].map(tokens);
    each_model(|model, name| {
        let expected = sequences.each_ref().map(|tokens| Runner::new(model, 1, TOKENS).prefill(tokens, TOKENS));
        let (mut backend, mut rng, mut done) = (backend(model, 3, 2 * BLOCKS), Rng::with_seed(0), [0; 2]);
        while done != [TOKENS; 2] {
            let running: Vec<usize> = (0..2).filter(|&sequence| done[sequence] < TOKENS).collect();
            let step = |&sequence: &usize| {
                let (start, state) = (done[sequence], sequence as u32);
                let end = TOKENS.min(start + [1, 1, 1, 2, 7, 17, 130][rng.usize(..7)]);
                done[sequence] = end;
                Step {
                    tokens: &sequences[sequence],
                    positions: (start as u32..end as u32).collect(),
                    blocks: (0..BLOCKS as u32).map(|block| 2 * block + state).collect(),
                    from: (start > 0).then_some(state),
                    snapshots: vec![Snapshot { tokens: end, block: state }],
                    logit_rows: rng.usize(..=end - start),
                }
            };
            let steps: Vec<_> = running.iter().map(step).collect();
            for (&sequence, found) in running.iter().zip(run(model, &mut *backend, &steps)) {
                let end = done[sequence];
                assert!(found == expected[sequence][end - found.len()..end], "{name} differs before {end}");
            }
        }
    });
}

/// The snapshots lie in both passes of the first chunk and on the cut between them.
#[test]
fn a_sequence_resumes_exactly_from_any_snapshot_even_on_another_back_end() {
    let (tokens, stops) = (tokens(3), [1, 2, 48, TOKENS / 2, TOKENS / 2 + 1, 528, TOKENS]);
    each_model(|model, name| {
        let (mut first, mut second) = (backend(model, 2, 2 * BLOCKS), backend(model, 1, 2 * BLOCKS));
        let step = |start: usize, end: usize, from, snapshots| Step {
            tokens: &tokens,
            positions: (start as u32..end as u32).collect(),
            blocks: (0..BLOCKS as u32).collect(),
            from,
            snapshots,
            logit_rows: end - start,
        };
        let snapshots: Vec<_> = (0..).zip(stops).map(|(block, tokens)| Snapshot { tokens, block }).collect();
        let expected = run(model, &mut *first, &[step(0, TOKENS, None, snapshots.clone())]).remove(0);

        let (from, to) = (first.memory(), second.memory());
        for group in CacheGroup::ALL.into_iter().filter(|&group| from.content_bytes(group) > 0) {
            let mut bytes = vec![0; from.content_bytes(group)];
            for block in 0..BLOCKS as u32 {
                from.read(group, block, &mut bytes);
                to.write(group, block, &bytes).unwrap();
            }
        }
        // The second round shows that resuming from a snapshot leaves it as it was.
        for &Snapshot { tokens: start, block } in
            snapshots[..stops.len() - 1].iter().cycle().take(2 * (stops.len() - 1))
        {
            let end = Snapshot { tokens: start + 20, block: 20 };
            let found = run(model, &mut *second, &[step(start, end.tokens, Some(block), vec![end])]).remove(0);
            assert!(found == expected[start..end.tokens], "{name} differs after {start}");
        }
    });
}

#[test]
fn a_block_takes_only_finite_values_and_discarding_it_spares_its_neighbours() {
    for name in ["gemma3", "qwen3.5"] {
        let memory = backend(&Family::named(name).load(Isa::best()), 1, 3).memory();
        for group in CacheGroup::ALL.into_iter().filter(|&group| memory.content_bytes(group) > 0) {
            let (ones, mut found) = (vec![1; memory.content_bytes(group)], vec![0; memory.content_bytes(group)]);
            (0..3).for_each(|block| memory.write(group, block, &ones).unwrap());
            assert!(memory.write(group, 0, &[&ones[4..], &f32::INFINITY.to_le_bytes()].concat()).is_err());
            memory.discard(group, 1);
            for block in [0, 2] {
                memory.read(group, block, &mut found);
                assert!(found == ones, "{name}, {group:?}");
            }
            // Other systems have larger pages, or keep a discarded page's content until they need it.
            if cfg!(all(target_os = "linux", target_arch = "x86_64")) {
                memory.read(group, 1, &mut found);
                assert!(found.iter().all(|&byte| byte == 0), "{name}, {group:?}");
            }
        }
    }
}
