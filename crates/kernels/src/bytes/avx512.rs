//! AVX-512: with VNNI from Cascade Lake and Zen 4 on, and through 16-bit sums on Skylake.
#![allow(clippy::undocumented_unsafe_blocks, reason = "a value of `Avx512Bytes` proves that each intrinsic can run")]

use std::arch::x86_64::*;

use super::{ByteKernel, Bytes, Step};
use crate::simd::Avx512;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Avx512Bytes<const VNNI: bool>(Avx512<f32>);

impl<const VNNI: bool> Avx512Bytes<VNNI> {
    pub(crate) fn detect() -> Option<Self> {
        Avx512::<f32>::detect().filter(|_| !VNNI || is_x86_feature_detected!("avx512vnni")).map(Self)
    }

    pub(crate) fn run<K: ByteKernel>(self, kernel: K) -> K::Output {
        #[target_feature(enable = "avx512bw,avx512dq,avx512vl,avx512vnni")]
        fn with_vnni<B: Bytes, K: ByteKernel>(bytes: B, kernel: K) -> K::Output {
            kernel.run(bytes)
        }
        #[target_feature(enable = "avx512bw,avx512dq,avx512vl")]
        fn without<B: Bytes, K: ByteKernel>(bytes: B, kernel: K) -> K::Output {
            kernel.run(bytes)
        }
        unsafe { if VNNI { with_vnni(self, kernel) } else { without(self, kernel) } }
    }
}

impl<const VNNI: bool> Bytes for Avx512Bytes<VNNI> {
    type Simd = Avx512<f32>;
    type Words = __m512i;
    const ROWS: usize = if VNNI { 12 } else { 6 };
    const TWO_STRIPS: bool = true;
    const SHORT_SUMS: bool = !VNNI;

    #[inline(always)]
    fn simd(self) -> Avx512<f32> {
        self.0
    }

    #[inline(always)]
    fn splat(self, word: u32) -> __m512i {
        unsafe { _mm512_set1_epi32(word.cast_signed()) }
    }

    #[inline(always)]
    fn load(self, from: &Step) -> __m512i {
        unsafe { _mm512_loadu_si512(from.as_ptr().cast()) }
    }

    #[inline(always)]
    fn store(self, to: &mut Step, a: __m512i) {
        unsafe { _mm512_storeu_si512(to.as_mut_ptr().cast(), a) }
    }

    #[inline(always)]
    fn and(self, a: __m512i, b: __m512i) -> __m512i {
        unsafe { _mm512_and_si512(a, b) }
    }

    #[inline(always)]
    fn or(self, a: __m512i, b: __m512i) -> __m512i {
        unsafe { _mm512_or_si512(a, b) }
    }

    #[inline(always)]
    fn add(self, a: __m512i, b: __m512i) -> __m512i {
        unsafe { _mm512_add_epi32(a, b) }
    }

    #[inline(always)]
    fn shift_left(self, a: __m512i, bits: u32) -> __m512i {
        unsafe { _mm512_sllv_epi32(a, self.splat(bits)) }
    }

    #[inline(always)]
    fn shift_right(self, a: __m512i, bits: u32) -> __m512i {
        unsafe { _mm512_srlv_epi32(a, self.splat(bits)) }
    }

    #[inline(always)]
    fn look_up(self, table: &[u8; 16], a: __m512i) -> __m512i {
        unsafe { _mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast())), a) }
    }

    #[inline(always)]
    fn to_floats(self, a: __m512i) -> __m512 {
        unsafe { _mm512_cvtepi32_ps(a) }
    }

    #[inline(always)]
    fn multiply_add<const WIDE: bool>(self, sums: __m512i, right: __m512i, left: __m512i) -> __m512i {
        unsafe {
            match (VNNI, WIDE) {
                (true, _) => _mm512_dpbusd_epi32(sums, right, left),
                (false, true) => self.add(sums, self.add_halves(_mm512_maddubs_epi16(right, left))),
                (false, false) => _mm512_add_epi16(sums, _mm512_maddubs_epi16(right, left)),
            }
        }
    }

    #[inline(always)]
    fn add_halves(self, a: __m512i) -> __m512i {
        unsafe { _mm512_madd_epi16(a, _mm512_set1_epi16(1)) }
    }
}
