//! NEON with the dot-product extension, which multiplies signed bytes by signed bytes.
#![allow(clippy::undocumented_unsafe_blocks, reason = "a value of `Neon` proves that each intrinsic can run")]

use std::arch::aarch64::*;
use std::arch::asm;

use super::{ByteKernel, Bytes, Step};
use crate::simd::{Neon, quarters};

impl Neon {
    pub(crate) fn run_on_bytes<K: ByteKernel>(self, kernel: K) -> K::Output {
        #[target_feature(enable = "dotprod")]
        fn enabled<K: ByteKernel>(bytes: Neon, kernel: K) -> K::Output {
            kernel.run(bytes)
        }
        unsafe { enabled(self, kernel) }
    }
}

/// Its intrinsic is not yet stable.
#[inline]
#[target_feature(enable = "dotprod")]
fn sdot(mut sum: uint32x4_t, a: uint32x4_t, b: uint32x4_t) -> uint32x4_t {
    unsafe {
        asm!("sdot {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sum, in(vreg) a, in(vreg) b, options(pure, nomem, nostack));
    }
    sum
}

type Words = [uint32x4_t; 4];

impl Bytes for Neon {
    type Simd = Self;
    type Words = Words;
    const ROWS: usize = 6;
    const TWO_STRIPS: bool = false;
    const SHORT_SUMS: bool = false;

    #[inline(always)]
    fn simd(self) -> Self {
        self
    }

    #[inline(always)]
    fn splat(self, word: u32) -> Words {
        unsafe { [vdupq_n_u32(word); 4] }
    }

    #[inline(always)]
    fn load(self, from: &Step) -> Words {
        quarters!(|i| vld1q_u32(from.as_ptr().add(4 * i)))
    }

    #[inline(always)]
    fn store(self, to: &mut Step, a: Words) {
        quarters!(|i| vst1q_u32(to.as_mut_ptr().add(4 * i), a[i]));
    }

    #[inline(always)]
    fn and(self, a: Words, b: Words) -> Words {
        quarters!(|i| vandq_u32(a[i], b[i]))
    }

    #[inline(always)]
    fn or(self, a: Words, b: Words) -> Words {
        quarters!(|i| vorrq_u32(a[i], b[i]))
    }

    #[inline(always)]
    fn add(self, a: Words, b: Words) -> Words {
        quarters!(|i| vaddq_u32(a[i], b[i]))
    }

    #[inline(always)]
    fn shift_left(self, a: Words, bits: u32) -> Words {
        quarters!(|i| vshlq_u32(a[i], vdupq_n_s32(bits.cast_signed())))
    }

    #[inline(always)]
    fn shift_right(self, a: Words, bits: u32) -> Words {
        quarters!(|i| vshlq_u32(a[i], vdupq_n_s32(-bits.cast_signed())))
    }

    #[inline(always)]
    fn look_up(self, table: &[u8; 16], a: Words) -> Words {
        quarters!(|i| vreinterpretq_u32_u8(vqtbl1q_u8(vld1q_u8(table.as_ptr()), vreinterpretq_u8_u32(a[i]))))
    }

    #[inline(always)]
    fn to_floats(self, a: Words) -> [float32x4_t; 4] {
        quarters!(|i| vcvtq_f32_s32(vreinterpretq_s32_u32(a[i])))
    }

    /// Wide codes lose their bias before they are multiplied. The others are valid signed bytes with it.
    #[inline(always)]
    fn start<const WIDE: bool>(self, excess: u32) -> Words {
        self.splat(if WIDE { 0 } else { excess })
    }

    #[inline(always)]
    fn multiply_add<const WIDE: bool>(self, sums: Words, right: Words, left: Words) -> Words {
        quarters!(|i| sdot(sums[i], veorq_u32(right[i], vdupq_n_u32(if WIDE { 0x8080_8080 } else { 0 })), left[i]))
    }

    #[inline(always)]
    fn add_halves(self, a: Words) -> Words {
        quarters!(|i| vreinterpretq_u32_s32(vpaddlq_s16(vreinterpretq_s16_u32(a[i]))))
    }
}
