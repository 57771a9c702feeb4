//! What an encoder of images or text needs beyond a decoder's kernels: inputs that are not tokens, layer normalisation, and keys
//! that are not rotated.

use crate::Cpu;
use crate::kv::{KvCache, Slot};
use crate::rows::{OperandWriter, Operands, Rows};
use crate::simd::{Kernel, LANES, Simd};
use crate::tile::TILE_ROWS;

/// The parameters of a layer normalisation.
pub struct LayerNorm {
    pub gain: Vec<f32>,
    pub bias: Vec<f32>,
    pub epsilon: f32,
}

impl Cpu {
    /// Makes `out` `rows` rows, each of which `write` fills in.
    pub fn fill(&mut self, rows: usize, out: &mut Operands, write: impl Fn(usize, &mut [f32]) + Sync) {
        let columns = out.columns;
        let (isa, out) = (self.isa, out.rewrite(rows, columns));
        self.pool.run(rows.div_ceil(TILE_ROWS), &|tile| {
            let mut values = vec![0.0; columns];
            for row in tile * TILE_ROWS..rows.min((tile + 1) * TILE_ROWS) {
                write(row, &mut values);
                isa.run(Put { values: &values, out, row });
            }
        });
    }

    /// Adds `bias` to every row of `rows`, and makes `out` their layer normalisation. If `out` is several times as
    /// wide, that many consecutive rows go side by side in each of its rows.
    pub fn add_and_layer_norm(&mut self, rows: &mut Rows, bias: &[f32], norm: &LayerNorm, out: &mut Operands) {
        self.layer_norm::<false>(rows.capacity(), rows, bias, norm, out);
    }

    /// As [`Self::add_and_layer_norm`] on the first `count` rows, which become their normalisation too.
    pub fn add_and_layer_norm_in_place(
        &mut self,
        rows: &mut Rows,
        count: usize,
        bias: &[f32],
        norm: &LayerNorm,
        out: &mut Operands,
    ) {
        self.layer_norm::<true>(count, rows, bias, norm, out);
    }

    fn layer_norm<const IN_PLACE: bool>(
        &mut self,
        count: usize,
        rows: &mut Rows,
        bias: &[f32],
        norm: &LayerNorm,
        out: &mut Operands,
    ) {
        let columns = rows.columns();
        assert!(columns.is_multiple_of(LANES) && [bias.len(), norm.gain.len(), norm.bias.len()] == [columns; 3]);
        let abreast = out.columns / columns;
        assert!(count.is_multiple_of(abreast), "the rows fill the output evenly");
        let (isa, out) = (self.isa, out.rewrite(count / abreast, abreast * columns));
        rows.for_each(&mut self.pool, count, TILE_ROWS, |row, values| {
            isa.run(Normalise::<IN_PLACE> {
                values,
                bias,
                norm,
                out,
                row: row / abreast,
                column: row % abreast * columns,
            });
        });
    }

    /// Each row of `qkv` holds a token's query, key and value heads. Adds `bias` to one for each of `slots`, and stores
    /// its keys and values there, in the first layer of `kv`.
    pub fn add_and_store(&mut self, qkv: &mut Rows, bias: &[f32], slots: &[Slot], kv: &mut KvCache) {
        let (isa, shape, kv) = (self.isa, kv.shape(), &*kv);
        assert!(bias.len() == qkv.columns() && bias.len() == 3 * shape.heads * shape.head_dim);
        // Several pages at a time, so that two threads seldom write to one cache line.
        qkv.for_each(&mut self.pool, slots.len(), 4 * crate::PAGE_TOKENS, |row, qkv| {
            isa.run(AddAndStore { qkv, bias, kv, slot: slots[row] });
        });
    }
}

struct Put<'a> {
    values: &'a [f32],
    out: OperandWriter,
    row: usize,
}

impl Kernel for Put<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        // SAFETY: `fill` gave the operands this shape, and this task alone writes this row.
        unsafe { self.out.put(s, self.row, self.values) }
    }
}

struct Normalise<'a, const IN_PLACE: bool> {
    values: &'a mut [f32],
    bias: &'a [f32],
    norm: &'a LayerNorm,
    out: OperandWriter,
    row: usize,
    column: usize,
}

impl<const IN_PLACE: bool> Kernel for Normalise<'_, IN_PLACE> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let (count, values) = (self.values.len() as f32, self.values.as_chunks_mut().0);
        let (mut sum, mut squares) = (s.splat(0.0), s.splat(0.0));
        for (x, bias) in values.iter_mut().zip(self.bias.as_chunks().0) {
            let biased = s.add(s.load(x), s.load(bias));
            s.store(x, biased);
            sum = s.add(sum, biased);
        }
        let mean = s.splat(s.sum(sum) / count);
        for x in &*values {
            let centred = s.sub(s.load(x), mean);
            squares = s.mul_add(centred, centred, squares);
        }
        let scale = s.splat((s.sum(squares) / count + self.norm.epsilon).sqrt().recip());
        let parameters = self.norm.gain.as_chunks().0.iter().zip(self.norm.bias.as_chunks().0);
        for (index, (x, (gain, bias))) in values.iter_mut().zip(parameters).enumerate() {
            let normalised = s.mul_add(s.mul(s.sub(s.load(x), mean), scale), s.load(gain), s.load(bias));
            if IN_PLACE {
                s.store(x, normalised);
            }
            // SAFETY: `layer_norm` checked the shape, and this task alone writes these columns of this row.
            unsafe { s.store_operands(self.out.at(self.row, self.column + index * LANES), normalised) }
        }
    }
}

struct AddAndStore<'a> {
    qkv: &'a mut [f32],
    bias: &'a [f32],
    kv: &'a KvCache,
    slot: Slot,
}

impl Kernel for AddAndStore<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        for (x, bias) in self.qkv.iter_mut().zip(self.bias) {
            *x += bias;
        }
        let (dim, width) = (self.kv.shape().head_dim, self.qkv.len() / 3);
        let (keys, values) = self.qkv[width..].split_at_mut(width);
        for (head, (key, value)) in keys.chunks_exact_mut(dim).zip(values.chunks_exact(dim)).enumerate() {
            self.kv.write(s, (0, head), self.slot, key, value);
        }
    }
}
