//! The Hadamard transform. Turning both sides of a dot product by it leaves the product as it was, and spreads a few
//! huge values over all the others, so that they no longer set the scale at which those are rounded.

use crate::simd::{LANES, Simd};

/// The product with the Hadamard matrix of ±1, for 1, 2 or 4 vectors. Doing it twice multiplies by their lanes.
#[inline(always)]
pub(crate) fn hadamard<S: Simd, const N: usize>(s: S, mut block: [S::Vector; N]) -> [S::Vector; N] {
    for distance in [1, 2] {
        for low in 0..N {
            if low & distance == 0 && low + distance < N {
                let (a, b) = (block[low], block[low + distance]);
                (block[low], block[low + distance]) = (s.add(a, b), s.sub(a, b));
            }
        }
    }
    for vector in &mut block {
        *vector =
            butterflies::<S, 8>(s, butterflies::<S, 4>(s, butterflies::<S, 2>(s, butterflies::<S, 1>(s, *vector))));
    }
    block
}

/// Turns an attention head, in the longest blocks that divide it. It keeps its length, and doing it twice undoes it.
#[inline(always)]
pub(crate) fn turn_head<S: Simd>(s: S, head: &mut [f32]) {
    let vectors = head.as_chunks_mut().0;
    match vectors.len() % 4 {
        0 => turn_blocks::<S, 4>(s, vectors.as_chunks_mut().0),
        2 => turn_blocks::<S, 2>(s, vectors.as_chunks_mut().0),
        _ => turn_blocks::<S, 1>(s, vectors.as_chunks_mut().0),
    }
}

#[inline(always)]
fn turn_blocks<S: Simd, const N: usize>(s: S, blocks: &mut [[[f32; LANES]; N]]) {
    let scale = s.splat(((N * LANES) as f32).sqrt().recip());
    for block in blocks {
        let mut vectors = [scale; N];
        for (vector, floats) in vectors.iter_mut().zip(&*block) {
            *vector = s.mul(s.load(floats), scale);
        }
        for (floats, vector) in block.iter_mut().zip(hadamard(s, vectors)) {
            s.store(floats, vector);
        }
    }
}

/// Replaces each two lanes that are `DISTANCE` apart by their sum and their difference.
#[inline(always)]
fn butterflies<S: Simd, const DISTANCE: usize>(s: S, a: S::Vector) -> S::Vector {
    let signs = const {
        let (mut signs, mut lane) = ([1.0; LANES], 0);
        while lane < LANES {
            signs[lane] = if lane & DISTANCE == 0 { 1.0 } else { -1.0 };
            lane += 1;
        }
        signs
    };
    s.mul_add(a, s.load(&signs), s.swap::<DISTANCE>(a))
}
