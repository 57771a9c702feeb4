//! The two forms of activations: plain floats, and the left side of a matrix product.

use std::io;

use crate::buffer::{Buffer, Shared};
use crate::pool::Pool;
use crate::tile::{PANEL, TILE_ROWS, operand_offset};

/// Rows of floats, one for each token of a batch.
pub struct Rows {
    pub(crate) buffer: Buffer,
    capacity: usize,
    columns: usize,
}

impl Rows {
    pub fn new(capacity: usize, columns: usize) -> io::Result<Self> {
        let buffer = Buffer::zeroed(capacity * columns.next_multiple_of(PANEL) * size_of::<f32>())?;
        Ok(Self { buffer, capacity, columns })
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
        assert!(rows <= self.capacity);
        let (stride, columns, shared) = (self.stride(), self.columns, self.buffer.share());
        pool.run(rows.div_ceil(per_task), &|task| {
            for row in task * per_task..rows.min((task + 1) * per_task) {
                // SAFETY: the row is in the buffer, and no other task visits it.
                visit(row, unsafe { std::slice::from_raw_parts_mut(shared.at(row * stride), columns) });
            }
        });
    }
}

/// The left side of a matrix product, in tiles. Only kernels write and read it, and all of one [`crate::Isa`].
pub struct Operands {
    pub(crate) buffer: Buffer,
    capacity: usize,
    pub(crate) rows: usize,
    pub(crate) columns: usize,
}

impl Operands {
    pub fn new(capacity: usize, columns: usize) -> io::Result<Self> {
        let elements = capacity.next_multiple_of(TILE_ROWS) * columns.next_multiple_of(PANEL);
        Ok(Self { buffer: Buffer::zeroed(elements * size_of::<f32>())?, capacity, rows: 0, columns })
    }

    /// Makes this a matrix of `rows` rows, which the caller is about to write.
    pub(crate) fn rewrite(&mut self, rows: usize, columns: usize) -> OperandWriter {
        assert!(rows <= self.capacity && columns == self.columns, "the operands have another shape");
        self.rows = rows;
        OperandWriter { shared: self.buffer.share(), width: columns.next_multiple_of(PANEL) }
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
}
