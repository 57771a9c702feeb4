//! Rotary position embedding, fused with the write to the KV cache.

use crate::hadamard::turn_head;
use crate::heads::Heads;
use crate::kv::{KvCache, KvElement, Slot};
use crate::rows::{RowKernel, Rows};
use crate::simd::{Kernel, Simd};
use crate::{Cpu, MAX_HEAD_DIM};

/// How a layer's queries and keys depend on their position.
#[derive(Clone, Debug, PartialEq)]
pub struct Rotary {
    /// Dimensions `j` and `j + frequencies.len()` of a head turn by `position × frequencies[j]`. Later ones stay.
    pub frequencies: Vec<f32>,
    /// A factor on the dimensions that turn.
    pub magnitude: f32,
    /// `(beta, period)`: queries are multiplied by `1 + beta × ln(1 + ⌊position ÷ period⌋)`.
    pub query_growth: Option<(f32, u32)>,
}

impl Rotary {
    pub fn new(frequencies: Vec<f32>) -> Self {
        Self { frequencies, magnitude: 1.0, query_growth: None }
    }
}

/// The cosines and sines of a batch's positions, computed once for all the layers that have one [`Rotary`].
pub struct Rotations {
    rotary: Rotary,
    positions: Vec<u32>,
    /// For each row, its cosines and then its sines.
    table: Vec<f32>,
}

impl Rotations {
    pub fn new(rotary: Rotary) -> Self {
        Self { rotary, positions: Vec::new(), table: Vec::new() }
    }

    pub fn set_positions(&mut self, positions: impl Iterator<Item = u32>) {
        self.positions.clear();
        self.positions.extend(positions);
        self.table.clear();
        for &position in &self.positions {
            let angles = self.rotary.frequencies.iter().map(|frequency| position as f32 * frequency);
            let turns = angles.clone().map(f32::cos).chain(angles.map(f32::sin));
            self.table.extend(turns.map(|x| x * self.rotary.magnitude));
        }
    }
}

impl Cpu {
    /// Normalises and rotates the heads of a row for each of the rotations' positions, in place. If there are `slots`,
    /// the rows have keys and values, and these are stored there.
    pub fn rotate_and_store(
        &mut self,
        qkv: &mut Rows,
        heads: &Heads,
        rotations: &Rotations,
        slots: Option<&[Slot]>,
        kv: &KvCache,
        layer: usize,
    ) {
        assert!(2 * rotations.rotary.frequencies.len() <= kv.shape().head_dim);
        self.map_rows(qkv, rotations.positions.len(), &RotateAndStore { heads, rotations, slots, kv, layer });
    }

    /// Copies each token's KV from the first slot of its pair to the second, turning its keys as if the token had
    /// moved `shift` positions on. Each layer of `kv` has its own of `rotaries`.
    pub fn copy_shifted(&mut self, kv: &KvCache, rotaries: &[&Rotary], shift: i64, slots: &[[Slot; 2]]) {
        let (isa, shape) = (self.isa, kv.shape());
        self.pool.run(shape.layers * shape.heads, &|task| {
            let (layer, head) = (task / shape.heads, task % shape.heads);
            let angles = rotaries[layer].frequencies.iter().map(|&frequency| shift as f64 * f64::from(frequency));
            let rotation: Vec<_> = angles.clone().map(f64::cos).chain(angles.map(f64::sin)).map(|x| x as f32).collect();
            isa.run(CopyShifted { kv, layer, head, rotation: &rotation, slots });
        });
    }
}

/// `rotation` is the cosines and then the sines.
#[inline(always)]
fn rotate(head: &mut [f32], rotation: &[f32]) {
    let ((low, high), (cosines, sines)) =
        (head.split_at_mut(rotation.len() / 2), rotation.split_at(rotation.len() / 2));
    for ((low, high), (cos, sin)) in low.iter_mut().zip(high).zip(cosines.iter().zip(sines)) {
        (*low, *high) = (*low * cos - *high * sin, *high * cos + *low * sin);
    }
}

struct CopyShifted<'a> {
    kv: &'a KvCache,
    layer: usize,
    head: usize,
    rotation: &'a [f32],
    slots: &'a [[Slot; 2]],
}

impl Kernel for CopyShifted<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let (mut key, mut value) = ([0.0; MAX_HEAD_DIM], [0.0; MAX_HEAD_DIM]);
        let (key, value) = (&mut key[..self.kv.shape().head_dim], &mut value[..self.kv.shape().head_dim]);
        for &[from, to] in self.slots {
            self.kv.read(s, (self.layer, self.head), from, key, value);
            rotate(key, self.rotation);
            self.kv.write(s, (self.layer, self.head), to, key, value);
        }
    }
}

struct RotateAndStore<'a> {
    heads: &'a Heads,
    rotations: &'a Rotations,
    slots: Option<&'a [Slot]>,
    kv: &'a KvCache,
    layer: usize,
}

impl RowKernel for RotateAndStore<'_> {
    #[inline(always)]
    fn apply<S: Simd>(&self, s: S, row: usize, qkv: &mut [f32]) {
        let (Rotations { rotary, positions, table }, shape) = (self.rotations, self.kv.shape());
        let (dim, turning) = (shape.head_dim, 2 * rotary.frequencies.len());
        let rotation = &table[row * turning..][..turning];
        let (queries, rest) = qkv.split_at_mut(self.heads.count * dim);
        for query in queries.chunks_exact_mut(dim) {
            if let Some(norm) = &self.heads.query_norm {
                norm.apply(s, query);
            }
            rotate(query, rotation);
            if shape.element == KvElement::Int8 {
                turn_head(s, query);
            }
        }
        if let Some((beta, period)) = rotary.query_growth {
            let growth = 1.0 + beta * ((positions[row] / period) as f32).ln_1p();
            queries.iter_mut().for_each(|x| *x *= growth);
        }
        let Some(slots) = self.slots else { return };
        let (keys, values) = rest.split_at_mut(shape.heads * dim);
        for (head, (key, value)) in keys.chunks_exact_mut(dim).zip(values.chunks_exact_mut(dim)).enumerate() {
            if let Some(norm) = &self.heads.key_norm {
                norm.apply(s, key);
            }
            if let Some(norm) = &self.heads.value_norm {
                norm.apply(s, value);
            }
            rotate(key, rotation);
            self.kv.write(s, (self.layer, head), slots[row], key, value);
        }
    }
}
