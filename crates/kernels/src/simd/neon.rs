//! NEON with the dot-product extension: Apple silicon, Graviton 2 and Raspberry Pi 5 onwards. Weights and KV stay
//! bf16 in memory and are widened in registers.
#![allow(clippy::undocumented_unsafe_blocks, reason = "a value of `Neon` proves that each intrinsic can run")]

use std::arch::aarch64::*;
use std::arch::is_aarch64_feature_detected;

use super::{EXP2_FLOOR, Kernel, LANES, Simd};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Neon(());

impl Neon {
    pub(crate) fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("dotprod").then_some(Self(()))
    }

    pub(crate) fn run<K: Kernel>(self, kernel: K) -> K::Output {
        #[target_feature(enable = "dotprod")]
        fn enabled<K: Kernel>(simd: Neon, kernel: K) -> K::Output {
            kernel.run(simd)
        }
        unsafe { enabled(self, kernel) }
    }
}

type Vector = [float32x4_t; 4];

/// The array of `$body` for each quarter `$i` of a vector.
macro_rules! quarters {
    (|$i:ident| $body:expr) => {
        quarters!(|$i| $body, 0 1 2 3)
    };
    (|$i:ident| $body:expr, $($index:literal)*) => {
        unsafe { [$({ let $i: usize = $index; $body }),*] }
    };
}
pub(crate) use quarters;

macro_rules! binary {
    ($($name:ident = $intrinsic:ident),*) => {$(
        #[inline(always)]
        fn $name(self, a: Vector, b: Vector) -> Vector {
            quarters!(|i| $intrinsic(a[i], b[i]))
        }
    )*};
}

impl Simd for Neon {
    type Vector = Vector;
    type Operand = f32;
    const ROWS: usize = 3;

    binary!(add = vaddq_f32, sub = vsubq_f32, mul = vmulq_f32, div = vdivq_f32, max = vmaxnmq_f32, min = vminnmq_f32);

    #[inline(always)]
    fn splat(self, x: f32) -> Vector {
        unsafe { [vdupq_n_f32(x); 4] }
    }

    #[inline(always)]
    fn mul_add(self, a: Vector, b: Vector, c: Vector) -> Vector {
        quarters!(|i| vfmaq_f32(c[i], a[i], b[i]))
    }

    #[inline(always)]
    fn sum(self, a: Vector) -> f32 {
        unsafe { vaddvq_f32(vaddq_f32(vaddq_f32(a[0], a[1]), vaddq_f32(a[2], a[3]))) }
    }

    #[inline(always)]
    fn largest(self, a: Vector) -> f32 {
        unsafe { vmaxnmvq_f32(vmaxnmq_f32(vmaxnmq_f32(a[0], a[1]), vmaxnmq_f32(a[2], a[3]))) }
    }

    #[inline(always)]
    fn fraction(self, x: Vector) -> Vector {
        quarters!(|i| vsubq_f32(x[i], vrndmq_f32(x[i])))
    }

    #[inline(always)]
    fn scale(self, a: Vector, x: Vector) -> Vector {
        quarters!(|i| {
            let scaled = vaddq_s32(vreinterpretq_s32_f32(a[i]), vshlq_n_s32::<23>(vcvtmq_s32_f32(x[i])));
            vreinterpretq_f32_u32(vandq_u32(vreinterpretq_u32_s32(scaled), vcgtq_f32(x[i], vdupq_n_f32(EXP2_FLOOR))))
        })
    }

    #[inline(always)]
    fn swap<const DISTANCE: usize>(self, a: Vector) -> Vector {
        match DISTANCE {
            1 => quarters!(|i| vrev64q_f32(a[i])),
            2 => quarters!(|i| vextq_f32::<2>(a[i], a[i])),
            4 => [a[1], a[0], a[3], a[2]],
            _ => [a[2], a[3], a[0], a[1]],
        }
    }

    #[inline(always)]
    fn load(self, from: &[f32; LANES]) -> Vector {
        unsafe { from.as_ptr().cast::<Vector>().read_unaligned() }
    }

    #[inline(always)]
    fn store(self, to: &mut [f32; LANES], a: Vector) {
        unsafe { self.store_operands(to.as_mut_ptr(), a) }
    }

    #[inline(always)]
    unsafe fn store_operands(self, to: *mut f32, a: Vector) {
        unsafe { to.cast::<Vector>().write_unaligned(a) }
    }

    #[inline(always)]
    unsafe fn dot<const R: usize>(
        self,
        sums: &mut [[Vector; 2]; R],
        left: *const f32,
        stride: usize,
        right: [*const u32; 2],
    ) {
        unsafe {
            for eighth in 0..8 {
                let pairs = vld1q_u32(right[eighth / 4].add(eighth % 4 * 4));
                let first = vreinterpretq_f32_u32(vshlq_n_u32::<16>(pairs));
                let second = vreinterpretq_f32_u32(vandq_u32(pairs, vdupq_n_u32(0xffff_0000)));
                for (row, sums) in sums.iter_mut().enumerate() {
                    let (sum, operands) = (&mut sums[eighth / 4][eighth % 4], vld1_f32(left.add(row * stride)));
                    *sum = vfmaq_lane_f32::<1>(vfmaq_lane_f32::<0>(*sum, first, operands), second, operands);
                }
            }
        }
    }

    #[inline(always)]
    fn select_above(self, a: Vector, b: Vector, then: Vector, otherwise: Vector) -> Vector {
        quarters!(|i| vbslq_f32(vcgtq_f32(a[i], b[i]), then[i], otherwise[i]))
    }
}
