//! AVX-512 with BF16 dot products: AMD Zen 4 and Intel Sapphire Rapids onwards.
#![allow(clippy::undocumented_unsafe_blocks, reason = "a value of `Avx512` proves that each intrinsic can run")]

use std::arch::x86_64::*;
use std::mem::transmute;

use super::{EXP2_FLOOR, Kernel, LANES, Simd};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Avx512(());

impl Avx512 {
    pub(crate) fn detect() -> Option<Self> {
        let found = is_x86_feature_detected!("avx512bf16")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl");
        found.then_some(Self(()))
    }

    pub(crate) fn run<K: Kernel>(self, kernel: K) -> K::Output {
        #[target_feature(enable = "avx512bf16,avx512bw,avx512dq,avx512vl")]
        fn enabled<K: Kernel>(simd: Avx512, kernel: K) -> K::Output {
            kernel.run(simd)
        }
        unsafe { enabled(self, kernel) }
    }
}

macro_rules! binary {
    ($($name:ident = $intrinsic:ident),*) => {$(
        #[inline(always)]
        fn $name(self, a: __m512, b: __m512) -> __m512 {
            unsafe { $intrinsic(a, b) }
        }
    )*};
}

impl Simd for Avx512 {
    type Vector = __m512;
    type Operand = u16;
    const ROWS: usize = 12;

    binary!(add = _mm512_add_ps, sub = _mm512_sub_ps, mul = _mm512_mul_ps, div = _mm512_div_ps);
    binary!(max = _mm512_max_ps, min = _mm512_min_ps);

    #[inline(always)]
    fn splat(self, x: f32) -> __m512 {
        unsafe { _mm512_set1_ps(x) }
    }

    #[inline(always)]
    fn mul_add(self, a: __m512, b: __m512, c: __m512) -> __m512 {
        unsafe { _mm512_fmadd_ps(a, b, c) }
    }

    #[inline(always)]
    fn sum(self, a: __m512) -> f32 {
        unsafe { _mm512_reduce_add_ps(a) }
    }

    #[inline(always)]
    fn largest(self, a: __m512) -> f32 {
        unsafe { _mm512_reduce_max_ps(a) }
    }

    #[inline(always)]
    fn fraction(self, x: __m512) -> __m512 {
        unsafe { _mm512_reduce_ps::<{ _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC }>(x) }
    }

    #[inline(always)]
    fn scale(self, a: __m512, x: __m512) -> __m512 {
        unsafe { _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask::<_CMP_GT_OQ>(x, self.splat(EXP2_FLOOR)), a, x) }
    }

    #[inline(always)]
    fn load(self, from: &[f32; LANES]) -> __m512 {
        unsafe { _mm512_loadu_ps(from.as_ptr()) }
    }

    #[inline(always)]
    fn store(self, to: &mut [f32; LANES], a: __m512) {
        unsafe { _mm512_storeu_ps(to.as_mut_ptr(), a) }
    }

    #[inline(always)]
    unsafe fn store_operands(self, to: *mut u16, a: __m512) {
        unsafe { to.cast::<__m256bh>().write_unaligned(_mm512_cvtneps_pbh(a)) }
    }

    #[inline(always)]
    unsafe fn store_operands_twice(self, to: *mut u16, a: __m512, b: __m512) {
        unsafe { to.cast::<__m512bh>().write_unaligned(_mm512_cvtne2ps_pbh(b, a)) }
    }

    #[inline(always)]
    unsafe fn dot<const R: usize>(
        self,
        sums: &mut [[__m512; 2]; R],
        left: *const u16,
        stride: usize,
        right: [*const u32; 2],
    ) {
        unsafe {
            let low = right[0].cast::<__m512bh>().read_unaligned();
            let high = right[1].cast::<__m512bh>().read_unaligned();
            for (row, sums) in sums.iter_mut().enumerate() {
                let pair = _mm512_set1_epi32(left.add(row * stride).cast::<i32>().read_unaligned());
                let pair = transmute::<__m512i, __m512bh>(pair);
                sums[0] = _mm512_dpbf16_ps(sums[0], low, pair);
                sums[1] = _mm512_dpbf16_ps(sums[1], high, pair);
            }
        }
    }
}
