//! The register-blocked product at the heart of both matrix products and attention.
//!
//! The left side is stored as `[tile][column / 32][12 rows][32 columns]`, so a tile is one contiguous stream with its
//! rows at constant offsets. The right side is pairs of bf16 along the summed axis, 32 outputs wide. Each output has
//! one accumulator, which takes the pairs in order.

use crate::simd::{LANES, Simd};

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

    /// # Safety
    /// As for [`Simd::dot_narrow`], with a tile's stride.
    unsafe fn add(&mut self, s: S, left: *const S::Operand, right: [*const u32; 2]);
}

struct Whole<S: Simd, const R: usize>([[S::Vector; 2]; R]);

impl<S: Simd, const R: usize> Accumulators<S> for Whole<S, R> {
    const ROWS: usize = R;
    const WHOLE: bool = true;

    #[inline(always)]
    unsafe fn add(&mut self, s: S, left: *const S::Operand, right: [*const u32; 2]) {
        // SAFETY: the caller's promise.
        unsafe { s.dot(&mut self.0, left, PANEL, right) }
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
    unsafe fn add(&mut self, s: S, left: *const S::Operand, [first, second]: [*const u32; 2]) {
        // SAFETY: the caller's promise.
        unsafe { s.dot_narrow(&mut self.sums, left, PANEL, if self.second { second } else { first }) }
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
