//! Rotary position embedding, fused with the write to the KV cache.

use crate::kv::{KvCache, Slot};
use crate::norm::inverse_rms;
use crate::rows::Rows;
use crate::simd::{Kernel, Simd};
use crate::tile::TILE_ROWS;
use crate::{Cpu, MAX_HEAD_DIM};

/// The cosines and sines of a batch's positions, computed once for all layers.
pub struct Rotations {
    frequencies: Vec<f32>,
    /// For each row, its cosines and then its sines.
    table: Vec<f32>,
}

impl Rotations {
    /// Dimensions `j` and `j + frequencies.len()` of a head turn by `position × frequencies[j]`.
    pub fn new(frequencies: Vec<f32>) -> Self {
        Self { frequencies, table: Vec::new() }
    }

    pub fn set_positions(&mut self, positions: impl Iterator<Item = u32>) {
        self.table.clear();
        for position in positions {
            let angles = self.frequencies.iter().map(|frequency| position as f32 * frequency);
            self.table.extend(angles.clone().map(f32::cos).chain(angles.map(f32::sin)));
        }
    }
}

/// What some models do to a token's queries, keys and values before the rotation.
#[derive(Default)]
pub struct HeadTuning {
    /// Added to the whole row.
    pub bias: Option<Vec<f32>>,
    pub norm: Option<HeadNorm>,
}

/// RMS normalisation of each query head and key head, with these gains.
pub struct HeadNorm {
    pub queries: Vec<f32>,
    pub keys: Vec<f32>,
    pub epsilon: f32,
}

impl Cpu {
    /// Each row of `qkv` holds a token's query heads, key heads and value heads. Rotates the queries and keys in
    /// place, and stores the keys and values in the row's slot.
    pub fn rotate_and_store(
        &mut self,
        qkv: &mut Rows,
        tuning: &HeadTuning,
        rotations: &Rotations,
        slots: &[Slot],
        kv: &mut KvCache,
        layer: usize,
    ) {
        let (isa, shape, kv) = (self.isa, kv.shape(), &*kv);
        assert_eq!(2 * rotations.frequencies.len(), shape.head_dim);
        qkv.for_each(&mut self.pool, slots.len(), TILE_ROWS, |row, qkv| {
            let rotation = &rotations.table[row * shape.head_dim..][..shape.head_dim];
            isa.run(RotateAndStore { qkv, tuning, rotation, kv, layer, slot: slots[row] });
        });
    }

    /// Copies each token's KV from the first slot of its pair to the second, in every layer, turning its keys as if
    /// the token had moved `shift` positions on.
    pub fn copy_shifted(&mut self, kv: &mut KvCache, rotations: &Rotations, shift: i64, slots: &[[Slot; 2]]) {
        let (isa, shape, kv) = (self.isa, kv.shape(), &*kv);
        let angles = rotations.frequencies.iter().map(|&frequency| shift as f64 * f64::from(frequency));
        let rotation: Vec<_> = angles.clone().map(f64::cos).chain(angles.map(f64::sin)).map(|x| x as f32).collect();
        self.pool.run(shape.layers * shape.heads, &|task| {
            isa.run(CopyShifted {
                kv,
                layer: task / shape.heads,
                head: task % shape.heads,
                rotation: &rotation,
                slots,
            });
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
    fn run<S: Simd>(self, _: S) {
        let (mut key, mut value) = ([0.0; MAX_HEAD_DIM], [0.0; MAX_HEAD_DIM]);
        let (key, value) = (&mut key[..self.rotation.len()], &mut value[..self.rotation.len()]);
        for &[from, to] in self.slots {
            self.kv.read(self.layer, self.head, from, key, value);
            rotate(key, self.rotation);
            self.kv.write(self.layer, self.head, to, key, value);
        }
    }
}

struct RotateAndStore<'a> {
    qkv: &'a mut [f32],
    tuning: &'a HeadTuning,
    rotation: &'a [f32],
    kv: &'a KvCache,
    layer: usize,
    slot: Slot,
}

impl Kernel for RotateAndStore<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let dim = self.rotation.len();
        if let Some(bias) = &self.tuning.bias {
            self.qkv.iter_mut().zip(bias).for_each(|(x, bias)| *x += bias);
        }
        let (rotated, values) = self.qkv.split_at_mut(self.qkv.len() - self.kv.shape().heads * dim);
        let queries = (rotated.len() - values.len()) / dim;
        for (index, head) in rotated.chunks_exact_mut(dim).enumerate() {
            if let Some(norm) = &self.tuning.norm {
                let (scale, gain) =
                    (inverse_rms(s, head, norm.epsilon), if index < queries { &norm.queries } else { &norm.keys });
                head.iter_mut().zip(gain).for_each(|(x, gain)| *x *= scale * gain);
            }
            rotate(head, self.rotation);
        }
        let keys = &rotated[rotated.len() - values.len()..];
        for (head, (key, value)) in keys.chunks_exact(dim).zip(values.chunks_exact(dim)).enumerate() {
            self.kv.write(self.layer, head, self.slot, key, value);
        }
    }
}
