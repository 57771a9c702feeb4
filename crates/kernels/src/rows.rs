//! The two forms of activations: plain floats, and the left side of a matrix product.

use std::io;
use std::ops::Range;

use crate::Cpu;
use crate::buffer::{Buffer, Shared};
use crate::pool::Pool;
use crate::simd::{Kernel, LANES, Simd, padded};
use crate::tile::{PANEL, TILE_ROWS, operand_offset};

/// Rows of floats, one for each token of a batch. A product that is stored in them can make them narrower.
pub struct Rows {
    pub(crate) buffer: Buffer,
    capacity: usize,
    columns: usize,
    most_columns: usize,
}

impl Rows {
    pub fn new(capacity: usize, columns: usize) -> io::Result<Self> {
        let buffer = Buffer::zeroed(capacity * columns.next_multiple_of(PANEL) * size_of::<f32>())?;
        Ok(Self { buffer, capacity, columns, most_columns: columns })
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    pub fn columns(&self) -> usize {
        self.columns
    }

    pub(crate) fn stride(&self) -> usize {
        self.columns.next_multiple_of(PANEL)
    }

    /// Changes the width, and leaves the content to be written.
    pub(crate) fn reshape(&mut self, columns: usize) {
        assert!(columns <= self.most_columns, "the rows are too narrow");
        self.columns = columns;
    }

    pub fn row(&self, row: usize) -> &[f32] {
        &self.buffer.as_slice()[row * self.stride()..][..self.columns]
    }

    pub fn row_mut(&mut self, row: usize) -> &mut [f32] {
        let start = row * self.stride();
        &mut self.buffer.as_mut_slice()[start..][..self.columns]
    }

    pub fn copy_row(&mut self, from: usize, to: usize) {
        let stride = self.stride();
        self.buffer.as_mut_slice::<f32>().copy_within(from * stride..(from + 1) * stride, to * stride);
    }

    /// Visits the first `rows` rows in parallel, `per_task` at a time.
    pub fn for_each(
        &mut self,
        pool: &mut Pool,
        rows: usize,
        per_task: usize,
        visit: impl Fn(usize, &mut [f32]) + Sync,
    ) {
        let shared = self.share(rows);
        pool.run(rows.div_ceil(per_task), &|task| {
            for row in task * per_task..rows.min((task + 1) * per_task) {
                // SAFETY: no other task visits the row.
                visit(row, unsafe { shared.part(row, 0..shared.columns) });
            }
        });
    }

    pub(crate) fn share(&mut self, rows: usize) -> SharedRows {
        assert!(rows <= self.capacity);
        SharedRows { rows, columns: self.columns, stride: self.stride(), start: self.buffer.share() }
    }
}

/// Rows, handed to tasks that each write a different part of them.
#[derive(Clone, Copy)]
pub(crate) struct SharedRows {
    start: Shared,
    rows: usize,
    columns: usize,
    stride: usize,
}

impl SharedRows {
    /// # Safety
    /// The rows must outlive the result, and nothing else may use this part meanwhile.
    #[inline(always)]
    pub(crate) unsafe fn part<'a>(self, row: usize, columns: Range<usize>) -> &'a mut [f32] {
        assert!(row < self.rows && columns.end <= self.columns);
        // SAFETY: the part is in the buffer; the rest is the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.start.at(row * self.stride + columns.start), columns.len()) }
    }

    /// # Safety
    /// The rows must outlive the result, and nothing may write this part meanwhile.
    #[inline(always)]
    pub(crate) unsafe fn read<'a>(self, row: usize, columns: Range<usize>) -> &'a [f32] {
        assert!(row < self.rows && columns.end <= self.columns);
        // SAFETY: as for `part`.
        unsafe { std::slice::from_raw_parts(self.start.at(row * self.stride + columns.start), columns.len()) }
    }
}

/// The left side of a matrix product, in tiles. Only kernels write and read it, and all of one [`crate::Isa`].
pub struct Operands {
    pub(crate) buffer: Buffer,
    capacity: usize,
    most_columns: usize,
    /// The rows in use. Each group starts a tile, and is multiplied by a matrix of its own.
    pub(crate) groups: Vec<Range<usize>>,
    pub(crate) columns: usize,
}

impl Operands {
    /// Has room for `capacity` rows of up to `columns` columns.
    pub fn new(capacity: usize, columns: usize) -> io::Result<Self> {
        let elements = capacity.next_multiple_of(TILE_ROWS) * columns.next_multiple_of(PANEL);
        let buffer = Buffer::zeroed(elements * size_of::<f32>())?;
        Ok(Self { buffer, capacity, most_columns: columns, groups: Vec::new(), columns })
    }

    /// Makes this a matrix of `rows` rows, which the caller is about to write in whole vectors.
    pub(crate) fn rewrite(&mut self, rows: usize, columns: usize) -> OperandWriter {
        self.rewrite_groups(std::slice::from_ref(&(0..rows)), columns)
    }

    pub(crate) fn rewrite_groups(&mut self, groups: &[Range<usize>], columns: usize) -> OperandWriter {
        groups.clone_into(&mut self.groups);
        assert!(self.end() <= self.capacity && columns <= self.most_columns, "the operands are too small");
        self.columns = columns;
        let width = columns.next_multiple_of(PANEL);
        if width - columns >= LANES {
            // What another shape left in the padding would move the scale of a quantized group. Operands are one of these
            // two types, and clearing as the other type does no harm before the rows are written.
            for row in groups.iter().cloned().flatten() {
                let start = operand_offset(width, row, width - LANES);
                self.buffer.as_mut_slice::<u16>()[start..][..LANES].fill(0);
                self.buffer.as_mut_slice::<f32>()[start..][..LANES].fill(0.0);
            }
        }
        OperandWriter { shared: self.buffer.share(), width }
    }

    /// The row after the last group.
    pub(crate) fn end(&self) -> usize {
        self.groups.last().map_or(0, |group| group.end)
    }

    /// The address of an operand. Those after it are contiguous up to the next multiple of [`PANEL`] columns.
    #[inline(always)]
    pub(crate) fn at<T>(&self, row: usize, column: usize) -> *const T {
        let offset = operand_offset(self.columns.next_multiple_of(PANEL), row, column);
        self.buffer.as_slice::<u8>().as_ptr().cast::<T>().wrapping_add(offset)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct OperandWriter {
    shared: Shared,
    width: usize,
}

impl OperandWriter {
    /// The address of an operand. Those after it are contiguous up to the next multiple of [`PANEL`] columns.
    #[inline(always)]
    pub(crate) fn at<T>(self, row: usize, column: usize) -> *mut T {
        self.shared.at(operand_offset(self.width, row, column))
    }

    /// # Safety
    /// The operands must have this row and be as wide as `values`, and nothing else may use the row meanwhile.
    #[inline(always)]
    pub(crate) unsafe fn put<S: Simd>(self, s: S, row: usize, values: &[f32]) {
        let (whole, rest) = values.as_chunks();
        // SAFETY: the caller's promise.
        unsafe {
            for (index, values) in whole.iter().enumerate() {
                s.store_operands(self.at(row, index * LANES), s.load(values));
            }
            if !rest.is_empty() {
                s.store_operands(self.at(row, whole.len() * LANES), s.load(&padded(rest)));
            }
        }
    }
}

/// A change to each row of a batch that needs no other row.
pub(crate) trait RowKernel: Sync {
    fn apply<S: Simd>(&self, s: S, row: usize, values: &mut [f32]);
}

impl Cpu {
    /// Makes `out` the first `columns` columns of the first `count` rows.
    pub fn to_operands(&mut self, rows: &mut Rows, count: usize, columns: usize, out: &mut Operands) {
        self.map_into(rows, count, &Unchanged, columns, out);
    }

    pub(crate) fn map_rows(&mut self, rows: &mut Rows, count: usize, kernel: &impl RowKernel) {
        let isa = self.isa;
        rows.for_each(&mut self.pool, count, TILE_ROWS, |row, values| isa.run(Map { kernel, row, values, out: None }));
    }

    /// Applies `kernel` to the first `count` rows, and makes `out` their first `columns` columns.
    pub(crate) fn map_into(
        &mut self,
        rows: &mut Rows,
        count: usize,
        kernel: &impl RowKernel,
        columns: usize,
        out: &mut Operands,
    ) {
        let (isa, out) = (self.isa, Some((out.rewrite(count, columns), columns)));
        rows.for_each(&mut self.pool, count, TILE_ROWS, |row, values| isa.run(Map { kernel, row, values, out }));
    }
}

struct Unchanged;

impl RowKernel for Unchanged {
    #[inline(always)]
    fn apply<S: Simd>(&self, _: S, _: usize, _: &mut [f32]) {}
}

struct Map<'a, K> {
    kernel: &'a K,
    row: usize,
    values: &'a mut [f32],
    out: Option<(OperandWriter, usize)>,
}

impl<K: RowKernel> Kernel for Map<'_, K> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        self.kernel.apply(s, self.row, self.values);
        if let Some((out, columns)) = self.out {
            // SAFETY: `map_into` gave the operands this shape, and this task alone has this row.
            unsafe { out.put(s, self.row, &self.values[..columns]) };
        }
    }
}
