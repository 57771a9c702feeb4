//! AVX2: with AVX-VNNI from Alder Lake on, and through 16-bit sums before that.
#![allow(clippy::undocumented_unsafe_blocks, reason = "a value of `Avx2Bytes` proves that each intrinsic can run")]

use std::arch::x86_64::*;

use super::{ByteKernel, Bytes, Step};
use crate::simd::Avx2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Avx2Bytes<const VNNI: bool>(Avx2);

impl<const VNNI: bool> Avx2Bytes<VNNI> {
    pub(crate) fn detect() -> Option<Self> {
        Avx2::detect().filter(|_| !VNNI || is_x86_feature_detected!("avxvnni")).map(Self)
    }

    pub(crate) fn run<K: ByteKernel>(self, kernel: K) -> K::Output {
        #[target_feature(enable = "avx2,fma,f16c,avxvnni")]
        fn with_vnni<B: Bytes, K: ByteKernel>(bytes: B, kernel: K) -> K::Output {
            kernel.run(bytes)
        }
        #[target_feature(enable = "avx2,fma,f16c")]
        fn without<B: Bytes, K: ByteKernel>(bytes: B, kernel: K) -> K::Output {
            kernel.run(bytes)
        }
        unsafe { if VNNI { with_vnni(self, kernel) } else { without(self, kernel) } }
    }
}

type Words = [__m256i; 2];

/// The array of `$body` for each half `$i` of a vector.
macro_rules! halves {
    (|$i:ident| $body:expr) => {
        halves!(|$i| $body, 0 1)
    };
    (|$i:ident| $body:expr, $($index:literal)*) => {
        unsafe { [$({ let $i: usize = $index; $body }),*] }
    };
}

impl<const VNNI: bool> Bytes for Avx2Bytes<VNNI> {
    type Simd = Avx2;
    type Words = Words;
    const ROWS: usize = if VNNI { 6 } else { 3 };
    const TWO_STRIPS: bool = false;
    const SHORT_SUMS: bool = !VNNI;

    #[inline(always)]
    fn simd(self) -> Avx2 {
        self.0
    }

    #[inline(always)]
    fn splat(self, word: u32) -> Words {
        unsafe { [_mm256_set1_epi32(word.cast_signed()); 2] }
    }

    #[inline(always)]
    fn load(self, from: &Step) -> Words {
        halves!(|i| _mm256_loadu_si256(from.as_ptr().cast::<__m256i>().add(i)))
    }

    #[inline(always)]
    fn store(self, to: &mut Step, a: Words) {
        halves!(|i| _mm256_storeu_si256(to.as_mut_ptr().cast::<__m256i>().add(i), a[i]));
    }

    #[inline(always)]
    fn and(self, a: Words, b: Words) -> Words {
        halves!(|i| _mm256_and_si256(a[i], b[i]))
    }

    #[inline(always)]
    fn or(self, a: Words, b: Words) -> Words {
        halves!(|i| _mm256_or_si256(a[i], b[i]))
    }

    #[inline(always)]
    fn add(self, a: Words, b: Words) -> Words {
        halves!(|i| _mm256_add_epi32(a[i], b[i]))
    }

    #[inline(always)]
    fn shift_left(self, a: Words, bits: u32) -> Words {
        halves!(|i| _mm256_sllv_epi32(a[i], self.splat(bits)[i]))
    }

    #[inline(always)]
    fn shift_right(self, a: Words, bits: u32) -> Words {
        halves!(|i| _mm256_srlv_epi32(a[i], self.splat(bits)[i]))
    }

    #[inline(always)]
    fn look_up(self, table: &[u8; 16], a: Words) -> Words {
        halves!(|i| _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast())), a[i]))
    }

    #[inline(always)]
    fn to_floats(self, a: Words) -> [__m256; 2] {
        halves!(|i| _mm256_cvtepi32_ps(a[i]))
    }

    #[inline(always)]
    fn multiply_add<const WIDE: bool>(self, sums: Words, right: Words, left: Words) -> Words {
        match (VNNI, WIDE) {
            (true, _) => halves!(|i| _mm256_dpbusd_avx_epi32(sums[i], right[i], left[i])),
            (false, true) => self.add(sums, self.add_halves(halves!(|i| _mm256_maddubs_epi16(right[i], left[i])))),
            (false, false) => halves!(|i| _mm256_add_epi16(sums[i], _mm256_maddubs_epi16(right[i], left[i]))),
        }
    }

    #[inline(always)]
    fn add_halves(self, a: Words) -> Words {
        halves!(|i| _mm256_madd_epi16(a[i], _mm256_set1_epi16(1)))
    }
}
