//! The text encoder's forward pass. Inputs of any lengths lie end to end in one batch, with no padding.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use kvloom_kernels::{
    Cpu, Growth, Heads, KvCache, KvElement, KvShape, Operands, Output, PAGE_TOKENS, Queries, Rows, Slot,
};

use super::PoolingModel;
use super::config::Head;
use super::weights::Dense;

/// The tokens in a pass, unless one input has more. Their activations stay in the CPU's caches.
const PASS_TOKENS: usize = 768;
const PASS_INPUTS: usize = 64;

/// A text, or a query and a document, with its special tokens.
#[derive(Clone, Debug)]
pub struct PoolingInput {
    /// From 1 to the model's `max_tokens`, each within its vocabulary.
    pub tokens: Vec<u32>,
    /// How many of them belong to the first text.
    pub first_segment: usize,
}

/// Runs a [`PoolingModel`] on its own threads.
pub struct PoolingBackend {
    model: Arc<PoolingModel>,
    cpu: Cpu,
    /// One layer, which each layer overwrites.
    kv: KvCache,
    residual: Rows,
    normed: Operands,
    qkv: Rows,
    inner: Operands,
}

/// Where an input is in a pass.
struct Seat {
    rows: Range<usize>,
    blocks: Vec<u32>,
    /// Every token stands at the last position, so causal attention lets it see all the others.
    positions: Vec<u32>,
}

impl PoolingBackend {
    pub fn new(model: Arc<PoolingModel>, threads: usize) -> io::Result<Self> {
        let config = model.config();
        let (rows, hidden, heads) = (config.max_tokens.max(PASS_TOKENS), config.hidden_size, config.heads);
        let shape =
            KvShape { element: KvElement::Bf16, layers: 1, heads, head_dim: hidden / heads, block_size: PAGE_TOKENS };
        Ok(Self {
            cpu: Cpu::new(model.isa, threads)?,
            kv: KvCache::new(shape, rows / PAGE_TOKENS + PASS_INPUTS, Growth::Grows)?,
            residual: Rows::new(rows, hidden)?,
            normed: Operands::new(rows, hidden)?,
            qkv: Rows::new(rows, 3 * hidden)?,
            inner: Operands::new(rows, config.intermediate_size)?,
            model,
        })
    }

    /// Whether one pass takes `next` after `batch`. It takes any one input.
    pub fn has_room(batch: &[PoolingInput], next: &PoolingInput) -> bool {
        let tokens: usize = batch.iter().chain([next]).map(|input| input.tokens.len()).sum();
        batch.is_empty() || batch.len() < PASS_INPUTS && tokens <= PASS_TOKENS
    }

    /// The embedding or the one score of each input. It depends on that input alone, never on the batch.
    pub fn forward(&mut self, batch: &[PoolingInput]) -> Vec<Vec<f32>> {
        let (model, mut seats) = (Arc::clone(&self.model), seats(batch));
        let slots =
            seats.iter().flat_map(|seat| (0..seat.rows.len()).map(|at| Slot::of(&seat.blocks, PAGE_TOKENS, at)));
        let (slots, config) = (Vec::from_iter(slots), model.config());
        let (heads, mut rows) = (Heads::new(config.heads, self.kv.shape().head_dim), slots.len());
        self.embed(batch);
        for (index, layer) in model.layers.iter().enumerate() {
            self.cpu.matmul(&self.normed, &layer.qkv.weights, Output::Store(&mut self.qkv));
            self.cpu.add_and_store(&mut self.qkv, &layer.qkv.bias, &slots, &mut self.kv);
            if index + 1 == model.layers.len() && !matches!(config.head, Head::Embedding { is_mean: true, .. }) {
                self.keep_first_tokens(&mut seats);
                rows = seats.len();
            }
            let queries = seats.iter().map(|seat| Queries { positions: &seat.positions, blocks: &seat.blocks });
            self.cpu.attention(&self.qkv, &heads, &Vec::from_iter(queries), &self.kv, 0, &mut self.normed);
            let (cpu, residual, normed) = (&mut self.cpu, &mut self.residual, &mut self.normed);
            cpu.matmul(normed, &layer.attention_out.weights, Output::Add(residual));
            cpu.add_and_layer_norm_in_place(residual, rows, &layer.attention_out.bias, &layer.attention_norm, normed);
            cpu.matmul(normed, &layer.up.weights, Output::Gelu(&mut self.inner, &layer.up.bias));
            cpu.matmul(&self.inner, &layer.down.weights, Output::Add(residual));
            cpu.add_and_layer_norm_in_place(residual, rows, &layer.down.bias, &layer.mlp_norm, normed);
        }
        seats.into_iter().map(|seat| self.pool(seat.rows)).collect()
    }

    fn embed(&mut self, batch: &[PoolingInput]) {
        let (model, config) = (&*self.model, self.model.config());
        let places = Vec::from_iter(batch.iter().flat_map(|input| (0..input.tokens.len()).map(move |at| (input, at))));
        self.residual.for_each(&mut self.cpu.pool, places.len(), 64, |row, into| {
            let (input, at) = places[row];
            let segment = usize::from(at >= input.first_segment).min(config.segments - 1);
            let [word, position, segment] = [
                (&model.words, input.tokens[at] as usize),
                (&model.positions, config.first_position + at),
                (&model.segments, segment),
            ]
            .map(|(table, row)| &table[row * config.hidden_size..][..config.hidden_size]);
            for (sum, ((word, position), segment)) in into.iter_mut().zip(word.iter().zip(position).zip(segment)) {
                *sum = word + position + segment;
            }
        });
        let no_bias = vec![0.0; config.hidden_size];
        self.cpu.add_and_layer_norm_in_place(
            &mut self.residual,
            places.len(),
            &no_bias,
            &model.input_norm,
            &mut self.normed,
        );
    }

    /// Once the last keys and values are stored, the other rows have no work left.
    fn keep_first_tokens(&mut self, seats: &mut [Seat]) {
        for (row, seat) in seats.iter_mut().enumerate() {
            if row != seat.rows.start {
                self.residual.copy_row(seat.rows.start, row);
                self.qkv.copy_row(seat.rows.start, row);
            }
            seat.rows = row..row + 1;
            seat.positions.truncate(1);
        }
    }

    fn pool(&self, rows: Range<usize>) -> Vec<f32> {
        let (mut vector, count) = (vec![0.0; self.residual.columns()], rows.len() as f32);
        for row in rows {
            vector.iter_mut().zip(self.residual.row(row)).for_each(|(sum, x)| *sum += x);
        }
        if let Some([first, last]) = &self.model.classifier {
            vector = apply(last, &Vec::from_iter(apply(first, &vector).into_iter().map(f32::tanh)));
        }
        let divisor = match self.model.config().head {
            Head::Score { has_sigmoid: true } => return vec![(1.0 + (-vector[0]).exp()).recip()],
            Head::Embedding { normalizes: true, .. } => dot(&vector, &vector).sqrt().max(f32::MIN_POSITIVE),
            _ => count,
        };
        vector.into_iter().map(|x| x / divisor).collect()
    }
}

fn seats(batch: &[PoolingInput]) -> Vec<Seat> {
    let (mut row, mut block) = (0, 0);
    let seat = |input: &PoolingInput| {
        let (len, first_row, first_block) = (input.tokens.len(), row, block);
        (row, block) = (row + len, block + len.div_ceil(PAGE_TOKENS) as u32);
        Seat { rows: first_row..row, blocks: (first_block..block).collect(), positions: vec![len as u32 - 1; len] }
    };
    batch.iter().map(seat).collect()
}

fn apply(Dense { weights, bias }: &Dense, input: &[f32]) -> Vec<f32> {
    weights.chunks(input.len()).zip(bias).map(|(row, bias)| dot(row, input) + bias).collect()
}

fn dot(left: &[f32], right: &[f32]) -> f32 {
    left.iter().zip(right).map(|(left, right)| left * right).sum()
}
