//! AVX-512. AMD Zen 4 and Intel Sapphire Rapids onwards multiply bf16 as it is; earlier CPUs widen it in registers.
#![allow(clippy::undocumented_unsafe_blocks, reason = "a value of `Avx512` proves that each intrinsic can run")]

use std::arch::x86_64::*;
use std::marker::PhantomData;
use std::mem::transmute;

use half::bf16;

use super::{EXP2_FLOOR, Kernel, LANES, Operand, Simd};

/// `O` is the form of a product's left side.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Avx512<O>(PhantomData<fn(O)>);

impl Avx512<f32> {
    pub(crate) fn detect() -> Option<Self> {
        let found = is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl");
        found.then_some(Self(PhantomData))
    }

    pub(crate) fn run<K: Kernel>(self, kernel: K) -> K::Output {
        #[target_feature(enable = "avx512bw,avx512dq,avx512vl")]
        fn enabled<K: Kernel>(simd: Avx512<f32>, kernel: K) -> K::Output {
            kernel.run(simd)
        }
        unsafe { enabled(self, kernel) }
    }
}

impl Avx512<bf16> {
    pub(crate) fn detect() -> Option<Self> {
        Avx512::<f32>::detect().filter(|_| is_x86_feature_detected!("avx512bf16")).map(|_| Self(PhantomData))
    }

    pub(crate) fn run<K: Kernel>(self, kernel: K) -> K::Output {
        #[target_feature(enable = "avx512bf16,avx512bw,avx512dq,avx512vl")]
        fn enabled<K: Kernel>(simd: Avx512<bf16>, kernel: K) -> K::Output {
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

impl<O: Form> Simd for Avx512<O> {
    type Vector = __m512;
    type Operand = O;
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
    fn select_above(self, a: __m512, b: __m512, then: __m512, otherwise: __m512) -> __m512 {
        unsafe { _mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_GT_OQ>(a, b), otherwise, then) }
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
    fn swap<const DISTANCE: usize>(self, a: __m512) -> __m512 {
        unsafe {
            match DISTANCE {
                1 => _mm512_permute_ps::<0b10_11_00_01>(a),
                2 => _mm512_permute_ps::<0b01_00_11_10>(a),
                4 => _mm512_shuffle_f32x4::<0b10_11_00_01>(a, a),
                _ => _mm512_shuffle_f32x4::<0b01_00_11_10>(a, a),
            }
        }
    }

    #[inline(always)]
    fn load(self, from: &[f32; LANES]) -> __m512 {
        unsafe { _mm512_loadu_ps(from.as_ptr()) }
    }

    #[inline(always)]
    fn load_f16(self, from: &[half::f16; LANES]) -> __m512 {
        unsafe { _mm512_cvtph_ps(_mm256_loadu_si256(from.as_ptr().cast())) }
    }

    #[inline(always)]
    fn store(self, to: &mut [f32; LANES], a: __m512) {
        unsafe { _mm512_storeu_ps(to.as_mut_ptr(), a) }
    }

    #[inline(always)]
    unsafe fn store_operands(self, to: *mut O, a: __m512) {
        unsafe { O::store(to, a) }
    }

    #[inline(always)]
    unsafe fn store_operands_twice(self, to: *mut O, a: __m512, b: __m512) {
        unsafe { O::store_twice(to, a, b) }
    }

    #[inline(always)]
    unsafe fn dot<const R: usize>(
        self,
        sums: &mut [[__m512; 2]; R],
        left: *const O,
        stride: usize,
        right: [*const u32; 2],
    ) {
        unsafe {
            O::dot(sums, left, stride, [_mm512_loadu_si512(right[0].cast()), _mm512_loadu_si512(right[1].cast())])
        }
    }

    #[inline(always)]
    fn load_i8(self, from: &[i8; LANES]) -> __m512 {
        unsafe { _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from.as_ptr().cast()))) }
    }

    #[inline(always)]
    fn pair_up(self, firsts: __m512, seconds: __m512) -> Option<[u32; LANES]> {
        let pairs = unsafe {
            _mm512_or_si512(_mm512_srli_epi32::<16>(_mm512_castps_si512(firsts)), _mm512_castps_si512(seconds))
        };
        (size_of::<O>() == size_of::<bf16>()).then_some(unsafe { transmute::<__m512i, [u32; LANES]>(pairs) })
    }
}

/// The parts of [`Simd`] in which the two paths differ, under the same conditions.
pub(crate) trait Form: Operand {
    unsafe fn store(to: *mut Self, a: __m512);
    unsafe fn store_twice(to: *mut Self, a: __m512, b: __m512);
    unsafe fn dot<const R: usize>(sums: &mut [[__m512; 2]; R], left: *const Self, stride: usize, right: [__m512i; 2]);
}

impl Form for bf16 {
    #[inline(always)]
    unsafe fn store(to: *mut Self, a: __m512) {
        unsafe { to.cast::<__m256bh>().write_unaligned(_mm512_cvtneps_pbh(a)) }
    }

    #[inline(always)]
    unsafe fn store_twice(to: *mut Self, a: __m512, b: __m512) {
        unsafe { to.cast::<__m512bh>().write_unaligned(_mm512_cvtne2ps_pbh(b, a)) }
    }

    #[inline(always)]
    unsafe fn dot<const R: usize>(sums: &mut [[__m512; 2]; R], left: *const Self, stride: usize, right: [__m512i; 2]) {
        unsafe {
            let [low, high] = transmute::<[__m512i; 2], [__m512bh; 2]>(right);
            for (row, sums) in sums.iter_mut().enumerate() {
                let pair = _mm512_set1_epi32(left.add(row * stride).cast::<i32>().read_unaligned());
                let pair = transmute::<__m512i, __m512bh>(pair);
                sums[0] = _mm512_dpbf16_ps(sums[0], low, pair);
                sums[1] = _mm512_dpbf16_ps(sums[1], high, pair);
            }
        }
    }
}

impl Form for f32 {
    #[inline(always)]
    unsafe fn store(to: *mut Self, a: __m512) {
        unsafe { _mm512_storeu_ps(to, a) }
    }

    #[inline(always)]
    unsafe fn store_twice(to: *mut Self, a: __m512, b: __m512) {
        unsafe { to.cast::<[__m512; 2]>().write_unaligned([a, b]) }
    }

    #[inline(always)]
    unsafe fn dot<const R: usize>(sums: &mut [[__m512; 2]; R], left: *const Self, stride: usize, right: [__m512i; 2]) {
        unsafe {
            let upper = _mm512_set1_epi32(-1 << 16);
            let firsts = [_mm512_slli_epi32::<16>(right[0]), _mm512_slli_epi32::<16>(right[1])];
            let seconds = [_mm512_and_si512(right[0], upper), _mm512_and_si512(right[1], upper)];
            for (column, [low, high]) in
                transmute::<[[__m512i; 2]; 2], [[__m512; 2]; 2]>([firsts, seconds]).into_iter().enumerate()
            {
                for (row, sums) in sums.iter_mut().enumerate() {
                    let operand = _mm512_set1_ps(*left.add(row * stride + column));
                    sums[0] = _mm512_fmadd_ps(operand, low, sums[0]);
                    sums[1] = _mm512_fmadd_ps(operand, high, sums[1]);
                }
            }
        }
    }
}
