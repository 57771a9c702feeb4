//! The mean KL divergence of a model from reference logits, over the whole vocabulary.
//!
//! Usage: `divergence REFERENCE MODEL [KERNELS[,int8][,int4][,kv8]]`. `llama-perplexity --kl-divergence-base REFERENCE`
//! writes the reference from a text and a BF16 file, and its `--kl-divergence` measures llama.cpp against the same one.

mod support;

use std::sync::Mutex;

use kvloom_model::{Blocks, Chunk, Model, Pool, Recurrence, Snapshot};

const BLOCK: usize = 16;
/// The reference leaves out tokens whose logprob is lower.
const LEAST_LOGPROB: f32 = -16.0;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [reference, model, rest @ ..] = &arguments[..] else {
        return Err("usage: divergence REFERENCE MODEL [KERNELS[,int8][,int4][,kv8]]".into());
    };
    let file = std::fs::read(reference)?;
    let words = file.strip_prefix(b"_logits_").ok_or("the reference is not a file of logits")?.as_chunks::<4>().0;
    let [context, vocabulary, texts] = [0, 1, 2].map(|index| u32::from_le_bytes(words[index]) as usize);
    let (tokens, rows) = words[3..].split_at(texts * context);
    // The second half of each text is scored, but for its last token. A row is a scale, an offset and a u16 for each token.
    let (first, row_words) = (context / 2, vocabulary.div_ceil(2) + 2);
    let scored = context - 1 - first;

    let model = support::load(model, rest.first().map_or("auto", String::as_str))?;
    let (isa, largest) = (model.info().isa, model.cache_shape(BLOCK).block_bytes.0.into_iter().max().unwrap_or(0));
    let mut backend = model.backend(Pool::default_threads(), BLOCK, context.div_ceil(BLOCK) * largest)?;
    let (counting, divergences): (Vec<u32>, _) = ((0..context as u32).collect(), Mutex::new(Vec::new()));
    for (tokens, rows) in tokens.chunks(context).zip(rows.chunks(scored * row_words)) {
        let tokens: Vec<_> = tokens[..context - 1].iter().copied().map(u32::from_le_bytes).collect();
        let chunk = Chunk {
            tokens: &tokens,
            positions: &counting[..tokens.len()],
            blocks: Blocks { full: &counting, sliding: &counting },
            recurrence: Recurrence { from: None, snapshots: &[Snapshot { tokens: tokens.len(), block: 0 }] },
            logit_rows: scored,
            received: None,
            depths: &[],
            overrides: None,
        };
        backend.forward(&[chunk], &|row, logits| {
            let row = &rows[(row.position as usize - first) * row_words..][..row_words];
            let ([scale, offset], total) = ([row[0], row[1]].map(f32::from_le_bytes), isa.log_sum_exp(logits));
            let exact = row[2..]
                .as_flattened()
                .as_chunks()
                .0
                .iter()
                .map(|&code| scale * f32::from(u16::from_le_bytes(code)) + offset);
            let terms = exact.zip(&*logits).filter(|(exact, _)| *exact > LEAST_LOGPROB);
            let divergence: f64 = terms.map(|(exact, logit)| f64::from(exact.exp() * (exact - logit + total))).sum();
            divergences.lock().expect("pushing does not panic").push(divergence);
        })?;
    }
    let divergences = divergences.into_inner()?;
    let (count, sum) = (divergences.len() as f64, divergences.iter().sum::<f64>());
    let variance = divergences.iter().map(|divergence| (divergence - sum / count).powi(2)).sum::<f64>() / (count - 1.0);
    println!("mean KL {:.5} ± {:.5} nats over {count} positions", sum / count, (variance / count).sqrt());
    Ok(())
}
