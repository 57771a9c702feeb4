//! AVX2 with FMA and F16C. Weights and KV stay bf16 in memory and are widened in registers.
#![allow(clippy::undocumented_unsafe_blocks, reason = "a value of `Avx2` proves that each intrinsic can run")]

use std::arch::x86_64::*;

use super::{EXP2_FLOOR, Kernel, LANES, Simd};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Avx2(());

impl Avx2 {
    pub(crate) fn detect() -> Option<Self> {
        (is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c"))
            .then_some(Self(()))
    }

    pub(crate) fn run<K: Kernel>(self, kernel: K) -> K::Output {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enabled<K: Kernel>(simd: Avx2, kernel: K) -> K::Output {
            kernel.run(simd)
        }
        unsafe { enabled(self, kernel) }
    }

    #[inline(always)]
    fn scale_half(self, a: __m256, x: __m256) -> __m256 {
        unsafe {
            let exponent = _mm256_slli_epi32::<23>(_mm256_cvtps_epi32(_mm256_floor_ps(x)));
            let scaled = _mm256_castsi256_ps(_mm256_add_epi32(_mm256_castps_si256(a), exponent));
            _mm256_and_ps(scaled, _mm256_cmp_ps::<_CMP_GT_OQ>(x, _mm256_set1_ps(EXP2_FLOOR)))
        }
    }
}

type Vector = [__m256; 2];

/// The bits of the second bf16 in each pair.
const UPPER: __m256i = unsafe { std::mem::transmute([0xffff_0000_u32; 8]) };

/// The first bf16 of each pair, or the `second`. `upper` is [`UPPER`].
#[inline(always)]
unsafe fn widen(pairs: __m256i, second: usize, upper: __m256i) -> __m256 {
    unsafe {
        _mm256_castsi256_ps(match second {
            0 => _mm256_slli_epi32::<16>(pairs),
            _ => _mm256_and_si256(pairs, upper),
        })
    }
}

macro_rules! binary {
    ($($name:ident = $intrinsic:ident),*) => {$(
        #[inline(always)]
        fn $name(self, a: Vector, b: Vector) -> Vector {
            unsafe { [$intrinsic(a[0], b[0]), $intrinsic(a[1], b[1])] }
        }
    )*};
}

macro_rules! reduction {
    ($($name:ident = $wide:ident, $narrow:ident);*) => {$(
        #[inline(always)]
        fn $name(self, a: Vector) -> f32 {
            unsafe {
                let eight = $wide(a[0], a[1]);
                let four = $narrow(_mm256_castps256_ps128(eight), _mm256_extractf128_ps::<1>(eight));
                let two = $narrow(four, _mm_movehl_ps(four, four));
                _mm_cvtss_f32($narrow(two, _mm_movehdup_ps(two)))
            }
        }
    )*};
}

impl Simd for Avx2 {
    type Vector = Vector;
    type Operand = f32;
    /// Three would need all 16 registers, and the compiler then keeps sums in memory.
    const ROWS: usize = 2;
    const NARROW_ROWS: usize = 6;

    binary!(add = _mm256_add_ps, sub = _mm256_sub_ps, mul = _mm256_mul_ps, div = _mm256_div_ps);
    binary!(max = _mm256_max_ps, min = _mm256_min_ps);
    reduction!(sum = _mm256_add_ps, _mm_add_ps; largest = _mm256_max_ps, _mm_max_ps);

    #[inline(always)]
    fn splat(self, x: f32) -> Vector {
        unsafe { [_mm256_set1_ps(x); 2] }
    }

    #[inline(always)]
    fn mul_add(self, a: Vector, b: Vector, c: Vector) -> Vector {
        unsafe { [_mm256_fmadd_ps(a[0], b[0], c[0]), _mm256_fmadd_ps(a[1], b[1], c[1])] }
    }

    #[inline(always)]
    fn fraction(self, x: Vector) -> Vector {
        self.sub(x, unsafe { [_mm256_floor_ps(x[0]), _mm256_floor_ps(x[1])] })
    }

    #[inline(always)]
    fn scale(self, a: Vector, x: Vector) -> Vector {
        [self.scale_half(a[0], x[0]), self.scale_half(a[1], x[1])]
    }

    #[inline(always)]
    fn swap<const DISTANCE: usize>(self, [a, b]: Vector) -> Vector {
        unsafe {
            match DISTANCE {
                1 => [_mm256_permute_ps::<0b10_11_00_01>(a), _mm256_permute_ps::<0b10_11_00_01>(b)],
                2 => [_mm256_permute_ps::<0b01_00_11_10>(a), _mm256_permute_ps::<0b01_00_11_10>(b)],
                4 => [_mm256_permute2f128_ps::<1>(a, a), _mm256_permute2f128_ps::<1>(b, b)],
                _ => [b, a],
            }
        }
    }

    #[inline(always)]
    fn load(self, from: &[f32; LANES]) -> Vector {
        unsafe { from.as_ptr().cast::<Vector>().read_unaligned() }
    }

    #[inline(always)]
    fn load_f16(self, from: &[half::f16; LANES]) -> Vector {
        let from = from.as_ptr().cast::<__m128i>();
        unsafe { [_mm256_cvtph_ps(_mm_loadu_si128(from)), _mm256_cvtph_ps(_mm_loadu_si128(from.add(1)))] }
    }

    #[inline(always)]
    fn store(self, to: &mut [f32; LANES], a: Vector) {
        unsafe { self.store_operands(to.as_mut_ptr(), a) }
    }

    #[inline(always)]
    unsafe fn store_operands(self, to: *mut f32, a: Vector) {
        unsafe {
            _mm256_storeu_ps(to, a[0]);
            _mm256_storeu_ps(to.add(LANES / 2), a[1]);
        }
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
            for second in 0..2 {
                for quarter in 0..4 {
                    let pairs = _mm256_loadu_si256(right[quarter / 2].add(quarter % 2 * LANES / 2).cast());
                    let widened = widen(pairs, second, UPPER);
                    for (row, sums) in sums.iter_mut().enumerate() {
                        let sum = &mut sums[quarter / 2][quarter % 2];
                        *sum = _mm256_fmadd_ps(_mm256_set1_ps(*left.add(row * stride + second)), widened, *sum);
                    }
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn dot_narrow<const R: usize>(
        self,
        sums: &mut [Vector; R],
        left: *const f32,
        stride: usize,
        right: *const u32,
    ) {
        unsafe {
            for second in 0..2 {
                // No register is left for the pairs or the mask. Volatile reads stop the compiler from spilling a sum
                // to keep them in one.
                let (low, high) =
                    (right.cast::<__m256i>().read_volatile(), right.cast::<__m256i>().add(1).read_volatile());
                let upper = if second == 0 { UPPER } else { std::ptr::from_ref(&UPPER).read_volatile() };
                let (low, high) = (widen(low, second, upper), widen(high, second, upper));
                for (row, sums) in sums.iter_mut().enumerate() {
                    let operand = _mm256_set1_ps(*left.add(row * stride + second));
                    *sums = [_mm256_fmadd_ps(operand, low, sums[0]), _mm256_fmadd_ps(operand, high, sums[1])];
                }
            }
        }
    }

    #[inline(always)]
    fn select_above(self, a: Vector, b: Vector, then: Vector, otherwise: Vector) -> Vector {
        unsafe {
            let above = [_mm256_cmp_ps::<_CMP_GT_OQ>(a[0], b[0]), _mm256_cmp_ps::<_CMP_GT_OQ>(a[1], b[1])];
            [_mm256_blendv_ps(otherwise[0], then[0], above[0]), _mm256_blendv_ps(otherwise[1], then[1], above[1])]
        }
    }

    #[inline(always)]
    fn load_i8(self, from: &[i8; LANES]) -> Vector {
        unsafe {
            let (low, high) =
                (_mm_loadl_epi64(from.as_ptr().cast()), _mm_loadl_epi64(from[LANES / 2..].as_ptr().cast()));
            [_mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(low)), _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(high))]
        }
    }
}
