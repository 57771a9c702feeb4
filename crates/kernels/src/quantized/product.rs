//! The register-blocked product of a band of activations with a panel of quantized weights.

use std::cell::RefCell;
use std::hint::black_box;
use std::ops::Range;

use super::inputs::{DOT_COLUMNS, Dot, Head, group_words};
use super::quant::blocks;
use super::stream::RowByPanel;
use super::unpack::{Strip, Unpack, Unpacked};
use super::{Grid, Inputs, Quant};
use crate::Isa;
use crate::bytes::{ByteKernel, Bytes, DOT_STEPS, Step};
use crate::matmul::RowSums;
use crate::simd::{CACHE_LINE, LANES, Simd, prefetch, prefetch_near};
use crate::tile::{TILE_ROWS, each_row, with_row_count};

/// The most rows in a band. Their sums share the L1 cache with a block of weights.
pub(crate) const BAND_ROWS: usize = 11 * TILE_ROWS;

#[repr(C, align(64))]
struct Scratch {
    strips: [Unpacked; 2],
    sums: [RowSums; BAND_ROWS],
}

thread_local! {
    static SCRATCH: RefCell<Box<Scratch>> =
        RefCell::new(Box::new(Scratch { strips: [Unpacked::EMPTY; 2], sums: [[[0.0; LANES]; 2]; BAND_ROWS] }));
}

/// Multiplies the rows of `band` by a panel of `columns` columns, and hands their sums to `finish`.
pub(crate) fn with_product(
    isa: Isa,
    (inputs, band): (&Inputs, &Range<usize>),
    (quants, panel): ([Quant; 2], &[u8]),
    columns: usize,
    finish: impl FnOnce(&[RowSums]),
) {
    if band.len() == 1
        && quants[0].grid() == quants[1].grid()
        && let Some(sums) = isa.run_on_bytes(RowByPanel { inputs, band, quants, panel, columns })
    {
        return finish(&[sums]);
    }
    SCRATCH.with_borrow_mut(|scratch| {
        let (Scratch { strips: [first, second], sums }, grid) = (&mut **scratch, Grid::of(quants));
        let sums = &mut sums[..band.len()];
        sums.fill([[0.0; LANES]; 2]);
        for block in blocks(quants, columns) {
            let unpack = |strip: usize, into| {
                let (stored, columns) = (&panel[block.strips[strip].clone()], block.columns.len());
                isa.run_on_bytes(Unpack { quant: quants[strip], grid, stored, columns, into })
            };
            let stored = &panel[block.strips[0].start..block.strips[1].end];
            let left = inputs.block(grid, columns, band, block.columns.start);
            let groups = grid.groups(block.columns.len());
            isa.run_on_bytes(Multiply {
                grid,
                left,
                groups,
                strips: [unpack(0, first), unpack(1, second)],
                stored,
                sums,
            });
        }
        finish(sums);
    });
}

/// One block of a band by one block of a panel.
struct Multiply<'a> {
    grid: Grid,
    left: &'a [u32],
    groups: usize,
    strips: [Strip<'a>; 2],
    /// What the strips were unpacked from. The weights that are needed next follow it.
    stored: &'a [u8],
    sums: &'a mut [RowSums],
}

impl ByteKernel for Multiply<'_> {
    type Output = ();

    #[inline(always)]
    fn run<B: Bytes>(self, b: B) {
        // Where the width of the codes makes no difference, one copy of the loops serves both.
        let uniform = const { !B::SHORT_SUMS && cfg!(target_arch = "x86_64") };
        if uniform || !self.grid.is_wide() { self.tiles::<B, false>(b) } else { self.tiles::<B, true>(b) }
    }
}

impl Multiply<'_> {
    #[inline(always)]
    fn tiles<B: Bytes, const WIDE: bool>(self, b: B) {
        let Self { grid, left, groups, strips, stored, sums } = self;
        let (dots, per_row) = (grid.group() / DOT_COLUMNS, if B::TWO_STRIPS { 1 } else { 2 });
        assert!(
            strips.iter().all(|strip| strip.codes.len() >= groups * dots * DOT_STEPS && groups <= strip.scales.len())
        );
        let mut ahead = Lookahead::new(stored, per_row * sums.len().div_ceil(B::ROWS) * groups * dots);
        let tile_words = groups * group_words(grid.group());
        for (tile, sums) in sums.chunks_mut(TILE_ROWS).enumerate() {
            let words = &left[tile * tile_words..][..tile_words];
            ahead.inputs = words.as_ptr_range().end.cast();
            let mut first = 0;
            for sums in sums.chunks_mut(pass_rows::<B>(sums.len())) {
                // A count that the compiler cannot see keeps each dot a block of its own. Otherwise it moves the
                // products down among the stores that follow them, and runs out of registers.
                let left = Left { words: words.as_ptr(), first, groups, dots: black_box(dots) };
                first += sums.len();
                // SAFETY: the tile has these rows, and both sides have that many groups.
                with_row_count!(sums.len(), B::ROWS, R => unsafe {
                    let sums = sums.as_mut_ptr().cast::<[f32; LANES]>();
                    if B::TWO_STRIPS {
                        left.multiply::<B, R, 2, WIDE>(b, strips, &mut ahead, sums);
                    } else {
                        for (index, strip) in strips.into_iter().enumerate() {
                            left.multiply::<B, R, 1, WIDE>(b, [strip], &mut ahead, sums.add(index));
                        }
                    }
                });
            }
        }
    }
}

/// The rows in each of the fewest even passes over `rows` rows.
#[inline(always)]
const fn pass_rows<B: Bytes>(rows: usize) -> usize {
    if rows <= B::ROWS { rows } else { rows.div_ceil(rows.div_ceil(B::ROWS)) }
}

/// Fetches what comes next while a block is being multiplied, a little at each call of [`Bytes::dot`].
struct Lookahead {
    /// Two blocks on, since the next one is unpacked all at once as soon as this one ends.
    weights: *const u8,
    pace: usize,
    /// The next tile.
    inputs: *const u8,
}

impl Lookahead {
    #[inline(always)]
    fn new(stored: &[u8], dots: usize) -> Self {
        let weights = stored.as_ptr().wrapping_add(2 * stored.len());
        Self { weights, pace: (stored.len() as u32).div_ceil(dots as u32) as usize, inputs: std::ptr::null() }
    }

    #[inline(always)]
    fn step(&mut self) {
        let (mut line, end) = (self.weights, self.weights.wrapping_add(self.pace));
        loop {
            prefetch(line);
            line = line.wrapping_add(CACHE_LINE);
            if line >= end {
                break;
            }
        }
        self.weights = end;
    }

    /// The passes over a full tile together fetch the next one. This pass has `share` halves of its rows.
    #[inline(always)]
    fn inputs(&mut self, bytes: usize, share: usize) {
        let bytes = (bytes * share).div_ceil(2 * TILE_ROWS);
        for line in 0..bytes.div_ceil(CACHE_LINE) {
            prefetch_near(self.inputs.wrapping_add(line * CACHE_LINE));
        }
        self.inputs = self.inputs.wrapping_add(bytes);
    }
}

/// The rows of a tile from `first` on, in one block.
#[derive(Clone, Copy)]
struct Left {
    words: *const u32,
    first: usize,
    groups: usize,
    /// The calls of [`Bytes::dot`] in a group.
    dots: usize,
}

impl Left {
    /// Adds the product of `R` rows and `W` strips to `out`, in which a row is two vectors. The integers take all the
    /// registers, so each group's are added to floats in the nearest cache. Half the rows with both in registers is slower.
    #[inline(always)]
    unsafe fn multiply<B: Bytes, const R: usize, const W: usize, const WIDE: bool>(
        self,
        b: B,
        strips: [Strip<'_>; W],
        ahead: &mut Lookahead,
        out: *mut [f32; LANES],
    ) {
        let (s, share) = (b.simd(), if R == B::ROWS { R * W } else { 0 });
        let (mut at, mut codes) = (self.words, strips.map(|strip| strip.codes.as_ptr().cast::<[Step; DOT_STEPS]>()));
        // SAFETY: the caller's promise covers every access.
        unsafe {
            for group in 0..self.groups {
                let (head, mut sums) = (at.add(self.first).cast::<Head>(), [[b.splat(0); W]; R]);
                at = at.byte_add(size_of::<Head>());
                ahead.inputs(size_of::<Head>(), share);
                each_row!(row < R => sums[row] = [b.start::<WIDE>((*head).excess[row]); W]);
                let end = at.byte_add(self.dots * size_of::<Dot>());
                loop {
                    ahead.step();
                    ahead.inputs(size_of::<Dot>(), share);
                    b.dot::<R, W, WIDE>(&mut sums, at.add(self.first * DOT_STEPS), codes.map(|codes| &*codes));
                    (at, codes) = (at.byte_add(size_of::<Dot>()), codes.map(|codes| codes.add(1)));
                    if at == end {
                        break;
                    }
                }
                // Or the compiler would keep a second copy of the floats, in registers that it does not have.
                let out = black_box(out);
                let scales =
                    [s.load(strips[0].scales.get_unchecked(group)), s.load(strips[W - 1].scales.get_unchecked(group))];
                each_row!(row < R => for strip in 0..W {
                    let (scale, out) = (s.mul(s.splat((*head).scales[row]), scales[strip]), &mut *out.add(2 * row + strip));
                    s.store(out, s.mul_add(b.to_floats(sums[row][strip]), scale, s.load(out)));
                });
            }
            for (index, strip) in strips.into_iter().enumerate() {
                if let Some(offsets) = strip.offsets {
                    self.add_offsets::<B::Simd, R>(s, offsets, out.add(index));
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn add_offsets<S: Simd, const R: usize>(self, s: S, offsets: &[[f32; LANES]], out: *mut [f32; LANES]) {
        // SAFETY: as for `multiply`.
        unsafe {
            let mut sums = [s.splat(0.0); R];
            each_row!(row < R => sums[row] = s.load(&*out.add(2 * row)));
            for group in 0..self.groups {
                let head = self.words.add(group * group_words(self.dots * DOT_COLUMNS) + self.first).cast::<Head>();
                let offsets = s.load(offsets.get_unchecked(group));
                each_row!(row < R => sums[row] = s.mul_add(s.splat((*head).totals[row]), offsets, sums[row]));
            }
            each_row!(row < R => s.store(&mut *out.add(2 * row), sums[row]));
        }
    }
}
