//! The 16-lane vector that every kernel is written against, once, for all instruction sets.
//!
//! Code that is generic over [`Simd`] must be `#[inline(always)]` and must not put vector operations in closures:
//! it gets its target features only by being inlined into an instruction set's `run`.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

#[cfg(target_arch = "aarch64")]
pub(crate) use neon::{Neon, quarters};
#[cfg(target_arch = "x86_64")]
pub(crate) use {avx2::Avx2, avx512::Avx512};

pub(crate) use self::portable::Portable;

/// Floats in a vector. Heads are padded to a multiple of it.
pub const LANES: usize = 16;
pub(crate) const CACHE_LINE: usize = 64;

/// Adding it to a float within ±2²² leaves the nearest integer in the low bits.
pub(crate) const ROUNDER: f32 = (3 << 22) as f32;

/// At or below this exponent [`Simd::exp2`] gives exactly 0, which also keeps denormals out of the products.
const EXP2_FLOOR: f32 = -100.0;

/// Minimax fits of `2^x = 1 + c₁x + c₂x² + …` on [0, 1). Relative error 9e-5: for results that become bf16.
pub(crate) const EXP2_COARSE: [f32; 3] = [0.695_116_8, 0.227_644_98, 0.077_067_055];
/// Relative error 1e-7.
pub(crate) const EXP2_FINE: [f32; 5] = [0.693_151_3, 0.240_164_44, 0.055_799_94, 0.009_016_995, 0.001_867_146_7];

pub(crate) trait Operand: Copy {
    fn widen(self) -> f32;
}

impl Operand for f32 {
    #[inline(always)]
    fn widen(self) -> f32 {
        self
    }
}

impl Operand for half::bf16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }
}

/// A computation that can run on any instruction set.
pub(crate) trait Kernel {
    type Output;
    fn run<S: Simd>(self, s: S) -> Self::Output;
}

/// An instruction set. Holding a value proves that the CPU has it.
pub(crate) trait Simd: Copy {
    /// [`LANES`] floats.
    type Vector: Copy;
    /// One element of a product's left side, in the form that [`Simd::dot`] takes fastest. At most four bytes.
    type Operand: Operand;
    /// How many rows of two vectors the registers can accumulate at once.
    const ROWS: usize;
    /// How many rows [`Simd::dot_narrow`] should take at once, or 0 if that is never faster.
    /// With few registers, it spreads the cost of widening the right side over more rows.
    const NARROW_ROWS: usize = 0;

    fn splat(self, x: f32) -> Self::Vector;
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn div(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn min(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a × b + c`.
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    /// `then` in the lanes where `a` is above `b`, and `otherwise` in the rest.
    fn select_above(
        self,
        a: Self::Vector,
        b: Self::Vector,
        then: Self::Vector,
        otherwise: Self::Vector,
    ) -> Self::Vector;
    fn sum(self, a: Self::Vector) -> f32;
    fn largest(self, a: Self::Vector) -> f32;
    /// `x − floor(x)`.
    fn fraction(self, x: Self::Vector) -> Self::Vector;
    /// `a × 2^floor(x)` for `x` below 128, and 0 where `x` is NaN or at most [`EXP2_FLOOR`].
    fn scale(self, a: Self::Vector, x: Self::Vector) -> Self::Vector;

    /// Lane `i` gets lane `i ^ DISTANCE`, which is 1, 2, 4 or 8.
    fn swap<const DISTANCE: usize>(self, a: Self::Vector) -> Self::Vector;

    fn load(self, from: &[f32; LANES]) -> Self::Vector;
    fn store(self, to: &mut [f32; LANES], a: Self::Vector);

    /// Widens finite values.
    #[inline(always)]
    fn load_f16(self, from: &[half::f16; LANES]) -> Self::Vector {
        let mut floats = [0.0; LANES];
        for lane in 0..LANES {
            // With its fields where an f32 has them, it lacks only the difference between the exponents' biases.
            let bits = u32::from(from[lane].to_bits());
            floats[lane] =
                f32::from_bits((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * f32::from_bits((127 + 112) << 23);
        }
        self.load(&floats)
    }

    #[inline(always)]
    fn load_i8(self, from: &[i8; LANES]) -> Self::Vector {
        let mut floats = [0.0; LANES];
        for lane in 0..LANES {
            floats[lane] = from[lane].into();
        }
        self.load(&floats)
    }

    /// # Safety
    /// `from` must be valid for reading [`LANES`] operands.
    #[inline(always)]
    unsafe fn load_operands(self, from: *const Self::Operand) -> Self::Vector {
        // SAFETY: the caller's promise.
        let operands = unsafe { from.cast::<[Self::Operand; LANES]>().read_unaligned() };
        let mut floats = [0.0; LANES];
        for lane in 0..LANES {
            floats[lane] = operands[lane].widen();
        }
        self.load(&floats)
    }

    /// # Safety
    /// `to` must be valid for writing [`LANES`] operands.
    unsafe fn store_operands(self, to: *mut Self::Operand, a: Self::Vector);

    /// # Safety
    /// `to` must be valid for writing twice [`LANES`] operands.
    #[inline(always)]
    unsafe fn store_operands_twice(self, to: *mut Self::Operand, a: Self::Vector, b: Self::Vector) {
        // SAFETY: the caller's promise covers both halves.
        unsafe {
            self.store_operands(to, a);
            self.store_operands(to.add(LANES), b);
        }
    }

    /// One step of a product. Row `r` has two operands at `left + r × stride`; each of `right` has [`LANES`] pairs of
    /// bf16. Adds each row's dot product with each pair to `sums`.
    ///
    /// # Safety
    /// All of that must be readable.
    unsafe fn dot<const R: usize>(
        self,
        sums: &mut [[Self::Vector; 2]; R],
        left: *const Self::Operand,
        stride: usize,
        right: [*const u32; 2],
    );

    /// Half of [`Self::dot`], with the same bits.
    ///
    /// # Safety
    /// As for that, and `right` must be aligned to a vector.
    #[inline(always)]
    unsafe fn dot_narrow<const R: usize>(
        self,
        sums: &mut [Self::Vector; R],
        left: *const Self::Operand,
        stride: usize,
        right: *const u32,
    ) {
        for (row, sum) in sums.iter_mut().enumerate() {
            let mut both = [[*sum; 2]];
            // SAFETY: the caller's promise.
            unsafe { self.dot(&mut both, left.add(row * stride), stride, [right; 2]) };
            *sum = both[0][0];
        }
    }

    /// Makes pairs of bf16 from floats that bf16 holds exactly, if [`Self::dot`] multiplies such pairs as they are.
    #[inline(always)]
    fn pair_up(self, _firsts: Self::Vector, _seconds: Self::Vector) -> Option<[u32; LANES]> {
        None
    }

    /// `2^x` by one of the polynomials above. Exactly 1 at 0, and exactly 0 at −∞.
    #[inline(always)]
    fn exp2<const N: usize>(self, x: Self::Vector, coefficients: [f32; N]) -> Self::Vector {
        let fraction = self.fraction(x);
        let mut power = self.splat(coefficients[N - 1]);
        for i in (0..N - 1).rev() {
            power = self.mul_add(power, fraction, self.splat(coefficients[i]));
        }
        self.scale(self.mul_add(power, fraction, self.splat(1.0)), x)
    }
}

/// At most [`LANES`] floats, and zeros after them.
#[inline(always)]
pub(crate) fn padded(values: &[f32]) -> [f32; LANES] {
    let mut lanes = [0.0; LANES];
    lanes[..values.len()].copy_from_slice(values);
    lanes
}

/// Starts loading a cache line into the L2 cache. Any address will do.
#[inline(always)]
pub(crate) fn prefetch(address: *const u8) {
    prefetch_to::<2>(address);
}

/// The same into the L1 cache, for a line that is about to be used.
#[inline(always)]
pub(crate) fn prefetch_near(address: *const u8) {
    prefetch_to::<3>(address);
}

#[inline(always)]
fn prefetch_to<const HINT: i32>(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 CPU has it.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<HINT>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}
