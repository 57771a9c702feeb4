//! The register-blocked product at the heart of both matrix products and attention.
//!
//! The left side is stored as `[tile][column / 32][12 rows][32 columns]`, so a tile is one contiguous stream with its
//! rows at constant offsets. The right side is pairs of [`Element`]s along the summed axis, 32 outputs wide. Each output has
//! one accumulator, which takes the pairs in order.

use half::{bf16, f16};

use crate::kv::KvElement;
use crate::simd::{LANES, Operand, Simd};

/// Rows in a tile of the left side.
pub(crate) const TILE_ROWS: usize = 12;
/// Outputs that a tile computes for each row; also the columns in a group of the left side.
pub(crate) const PANEL: usize = 2 * LANES;
/// Operands in one column group of a tile.
pub(crate) const GROUP: usize = TILE_ROWS * PANEL;

/// Where an operand is, in a left side that is `width` columns wide (a multiple of [`PANEL`]).
#[inline(always)]
pub(crate) fn operand_offset(width: usize, row: usize, column: usize) -> usize {
    row / TILE_ROWS * TILE_ROWS * width + column / PANEL * GROUP + row % TILE_ROWS * PANEL + column % PANEL
}

/// What the right side of a product is made of. A run of [`LANES`] pairs of bf16 has each pair's elements side by side.
/// A run of the others has all the first elements, and then the second ones.
pub(crate) trait Element: Copy {
    const KIND: KvElement;
}

impl Element for bf16 {
    const KIND: KvElement = KvElement::Bf16;
}

impl Element for f16 {
    const KIND: KvElement = KvElement::F16;
}

impl Element for i8 {
    const KIND: KvElement = KvElement::Int8;
}

/// The right side of a product: [`PANEL`] outputs' worth of weights, keys or values.
pub(crate) trait Panel {
    /// Adds the product of some rows of a tile with this panel to `sums`.
    ///
    /// # Safety
    /// `left` must point at a row of a tile as long as this panel, with `A::ROWS` initialised rows from there on.
    unsafe fn multiply<S: Simd, A: Accumulators<S>>(&mut self, s: S, left: *const S::Operand, sums: &mut A);
}

/// The sums that stay in registers during one pass over a panel.
pub(crate) trait Accumulators<S: Simd> {
    const ROWS: usize;
    /// Whether they cover all the panel's outputs, or half.
    const WHOLE: bool;

    /// One step of a product. Each of `right` is a run of [`LANES`] pairs.
    ///
    /// # Safety
    /// As for [`Simd::dot_narrow`], with a tile's stride.
    unsafe fn add<E: Element>(&mut self, s: S, left: *const S::Operand, right: [*const E; 2]);
}

struct Whole<S: Simd, const R: usize>([[S::Vector; 2]; R]);

impl<S: Simd, const R: usize> Accumulators<S> for Whole<S, R> {
    const ROWS: usize = R;
    const WHOLE: bool = true;

    #[inline(always)]
    unsafe fn add<E: Element>(&mut self, s: S, left: *const S::Operand, right: [*const E; 2]) {
        // SAFETY: the caller's promise.
        unsafe {
            if const { matches!(E::KIND, KvElement::Bf16) } {
                s.dot(&mut self.0, left, PANEL, [right[0].cast(), right[1].cast()]);
            } else if const { matches!(E::KIND, KvElement::Int8) }
                && let Some(low) = s.pair_up(widen(s, right[0]), widen(s, right[0].add(LANES)))
                && let Some(high) = s.pair_up(widen(s, right[1]), widen(s, right[1].add(LANES)))
            {
                s.dot(&mut self.0, left, PANEL, [low.as_ptr(), high.as_ptr()]);
            } else {
                dot_widened(s, &mut self.0, left, right);
            }
        }
    }
}

struct Half<S: Simd, const R: usize> {
    sums: [S::Vector; R],
    second: bool,
}

impl<S: Simd, const R: usize> Accumulators<S> for Half<S, R> {
    const ROWS: usize = R;
    const WHOLE: bool = false;

    #[inline(always)]
    unsafe fn add<E: Element>(&mut self, s: S, left: *const S::Operand, [first, second]: [*const E; 2]) {
        let right = if self.second { second } else { first };
        // SAFETY: the caller's promise.
        unsafe {
            if const { matches!(E::KIND, KvElement::Bf16) } {
                s.dot_narrow(&mut self.sums, left, PANEL, right.cast());
            } else {
                dot_widened(s, self.sums.as_chunks_mut().0, left, [right]);
            }
        }
    }
}

/// [`LANES`] elements that are f16 or bytes.
#[inline(always)]
unsafe fn widen<S: Simd, E: Element>(s: S, from: *const E) -> S::Vector {
    // SAFETY: the caller's promise.
    unsafe { if const { size_of::<E>() == 1 } { s.load_i8(&*from.cast()) } else { s.load_f16(&*from.cast()) } }
}

#[inline(always)]
unsafe fn dot_widened<S: Simd, E: Element, const W: usize>(
    s: S,
    sums: &mut [[S::Vector; W]],
    left: *const S::Operand,
    right: [*const E; W],
) {
    for second in 0..2 {
        let mut widened = [s.splat(0.0); W];
        for (widened, right) in widened.iter_mut().zip(right) {
            // SAFETY: the caller's promise.
            *widened = unsafe { widen(s, right.add(second * LANES)) };
        }
        for (row, sums) in sums.iter_mut().enumerate() {
            // SAFETY: as above.
            let operand = s.splat(unsafe { *left.add(row * PANEL + second) }.widen());
            for (sum, widened) in sums.iter_mut().zip(widened) {
                *sum = s.mul_add(operand, widened, *sum);
            }
        }
    }
}

/// Evaluates `$body` with the constant `$name` set to `$rows`, which is from 1 to `$most`.
macro_rules! with_row_count {
    ($rows:expr, $most:expr, $name:ident => $body:expr) => {
        with_row_count!($rows, $most, $name => $body, 1 2 3 4 5 6 7 8 9 10 11 12)
    };
    ($rows:expr, $most:expr, $name:ident => $body:expr, $($count:literal)*) => {
        match $rows {
            $($count if const { $count <= $most } => {
                const $name: usize = $count;
                $body
            })*
            _ => unreachable!(),
        }
    };
}
pub(crate) use with_row_count;

/// A loop over a tile's first `$rows` rows, written out. Sums stay in registers only while every index into them is a
/// constant, and the compiler does not unroll a loop whose body is long.
macro_rules! each_row {
    ($row:ident < $rows:expr => $body:expr) => {
        each_row!($row < $rows => $body, 0 1 2 3 4 5 6 7 8 9 10 11)
    };
    ($row:ident < $rows:expr => $body:expr, $($index:literal)*) => {
        $(if const { $index < $rows } {
            let $row: usize = $index;
            $body
        })*
    };
}
pub(crate) use each_row;

/// Writes the product of a tile's first `rows` rows with `panel` to `out`, whose rows are `stride` floats apart.
///
/// # Safety
/// `left` must be such a tile, and `out` valid for writing [`PANEL`] floats in each row.
#[inline(always)]
pub(crate) unsafe fn product<S: Simd>(
    s: S,
    left: *const S::Operand,
    rows: usize,
    panel: &mut impl Panel,
    out: *mut f32,
    stride: usize,
) {
    let narrow = narrow_rows::<S>(rows);
    for first in (0..narrow).step_by(S::NARROW_ROWS.max(1)) {
        for half in 0..2 {
            // SAFETY: these rows are among the caller's.
            with_row_count!(S::NARROW_ROWS.min(narrow - first), S::NARROW_ROWS, R => unsafe {
                let mut sums = Half::<S, R> { sums: [s.splat(0.0); R], second: half == 1 };
                panel.multiply(s, left.add(first * PANEL), &mut sums);
                for (row, sum) in (first..).zip(sums.sums) {
                    s.store(&mut *out.add(row * stride + half * LANES).cast(), sum);
                }
            }, 5 6);
        }
    }
    for first in (narrow..rows).step_by(S::ROWS) {
        // SAFETY: as above.
        with_row_count!(S::ROWS.min(rows - first), S::ROWS, R => unsafe {
            rows_product::<S, R>(s, left.add(first * PANEL), panel, out.add(first * stride), stride)
        });
    }
}

/// How many of `rows` [`product`] takes half a panel at a time: only those that make a full pass, or one row short.
#[inline(always)]
fn narrow_rows<S: Simd>(rows: usize) -> usize {
    match rows.checked_rem(S::NARROW_ROWS) {
        None => 0,
        Some(rest) if rest + 1 < S::NARROW_ROWS => rows - rest,
        Some(_) => rows,
    }
}

/// How many times [`product`] passes over a panel for `rows` rows, whatever tiles they are in.
#[inline(always)]
pub(crate) fn passes<S: Simd>(rows: usize) -> usize {
    let narrow = narrow_rows::<S>(rows);
    2 * narrow.div_ceil(S::NARROW_ROWS.max(1)) + (rows - narrow).div_ceil(S::ROWS)
}

#[inline(always)]
unsafe fn rows_product<S: Simd, const R: usize>(
    s: S,
    left: *const S::Operand,
    panel: &mut impl Panel,
    out: *mut f32,
    stride: usize,
) {
    let mut sums = Whole::<S, R>([[s.splat(0.0); 2]; R]);
    // SAFETY: as for `product`.
    unsafe {
        panel.multiply(s, left, &mut sums);
        for (row, sums) in sums.0.into_iter().enumerate() {
            s.store(&mut *out.add(row * stride).cast(), sums[0]);
            s.store(&mut *out.add(row * stride + LANES).cast(), sums[1]);
        }
    }
}
