//! The integer vector that the kernels for quantized weights are written against, once, for all instruction sets.
//!
//! The rules of [`crate::simd`] on inlining hold here too.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

use crate::simd::{LANES, Simd};
use crate::tile::each_row;
#[cfg(target_arch = "x86_64")]
pub(crate) use {avx2::Avx2Bytes, avx512::Avx512Bytes};

/// One step of a product: four consecutive columns of each of [`LANES`] outputs, a byte for each.
pub(crate) type Step = [u32; LANES];
/// The steps that [`Bytes::dot`] takes.
pub(crate) const DOT_STEPS: usize = 4;

pub(crate) type Floats<B> = <<B as Bytes>::Simd as Simd>::Vector;

/// A computation on integers that can run on any instruction set.
pub(crate) trait ByteKernel {
    type Output;
    fn run<B: Bytes>(self, b: B) -> Self::Output;
}

/// An instruction set. Holding a value proves that the CPU has it.
pub(crate) trait Bytes: Copy {
    type Simd: Simd;
    /// [`LANES`] words of 32 bits.
    type Words: Copy;
    /// How many rows the registers can accumulate at once. It divides a tile.
    const ROWS: usize;
    /// Whether those rows can be two vectors wide.
    const TWO_STRIPS: bool;
    /// Whether products are added in 16 bits on their way to 32. See [`Bytes::dot`].
    const SHORT_SUMS: bool;
    /// Whether it can multiply one row about as fast as memory brings the weights.
    const STREAMS: bool = true;

    fn simd(self) -> Self::Simd;
    fn splat(self, word: u32) -> Self::Words;
    fn load(self, from: &Step) -> Self::Words;
    fn store(self, to: &mut Step, a: Self::Words);
    fn and(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn or(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn add(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn shift_left(self, a: Self::Words, bits: u32) -> Self::Words;
    /// Zeros come in.
    fn shift_right(self, a: Self::Words, bits: u32) -> Self::Words;
    /// Replaces each byte, which is below 16, by its entry in `table`.
    fn look_up(self, table: &[u8; 16], a: Self::Words) -> Self::Words;
    /// Takes each word as a signed integer.
    fn to_floats(self, a: Self::Words) -> Floats<Self>;

    /// Where a row's sums start. `excess` takes off what the bias of the right side adds.
    #[inline(always)]
    fn start<const WIDE: bool>(self, excess: u32) -> Self::Words {
        self.splat(excess)
    }

    /// Adds to each word of `sums` the products of its four unsigned bytes in `right` with the signed ones in `left`.
    fn multiply_add<const WIDE: bool>(self, sums: Self::Words, right: Self::Words, left: Self::Words) -> Self::Words;

    /// [`DOT_STEPS`] steps of a product. `left` has that many words of signed bytes for each row.
    ///
    /// The bytes of `right` are below 64 unless it is `WIDE`. With [`Self::SHORT_SUMS`], the two products of each half
    /// of a word must add up to what 16 bits hold, over all the steps unless it is `WIDE`.
    ///
    /// # Safety
    /// `left` must have those words.
    #[inline(always)]
    unsafe fn dot<const R: usize, const W: usize, const WIDE: bool>(
        self,
        sums: &mut [[Self::Words; W]; R],
        left: *const u32,
        right: [&[Step; DOT_STEPS]; W],
    ) {
        let short = const { Self::SHORT_SUMS && !WIDE };
        let mut partial = if short { [[self.splat(0); W]; R] } else { *sums };
        macro_rules! steps {
            ($($step:literal)*) => {$(
                let codes = [self.load(&right[0][$step]), self.load(&right[W - 1][$step])];
                each_row!(row < R => {
                    // SAFETY: the caller's promise.
                    let own = self.splat(unsafe { *left.add(row * DOT_STEPS + $step) });
                    for strip in 0..W {
                        partial[row][strip] = self.multiply_add::<WIDE>(partial[row][strip], codes[strip], own);
                    }
                });
            )*};
        }
        steps!(0 1 2 3);
        each_row!(row < R => for strip in 0..W {
            let partial = partial[row][strip];
            sums[row][strip] = if short { self.add(sums[row][strip], self.add_halves(partial)) } else { partial };
        });
    }

    /// The sum of the two signed halves of each word. With [`Self::SHORT_SUMS`], [`Self::multiply_add`] keeps a sum in
    /// each half unless it is `WIDE`.
    fn add_halves(self, a: Self::Words) -> Self::Words;
}
