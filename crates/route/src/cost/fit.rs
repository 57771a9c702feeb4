//! Least squares in three unknowns, over samples that fade.

type Row = [f64; 3];

/// The normal equations.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Fit {
    matrix: [Row; 3],
    right: Row,
}

impl Fit {
    pub(crate) fn add(&mut self, x: Row, y: f64, weight: f64) {
        for (row, factor) in x.into_iter().enumerate() {
            self.matrix[row] = std::array::from_fn(|column| self.matrix[row][column] + weight * factor * x[column]);
            self.right[row] += weight * factor * y;
        }
    }

    pub(crate) fn fade(&mut self, factor: f64) {
        self.matrix.as_flattened_mut().iter_mut().chain(&mut self.right).for_each(|sum| *sum *= factor);
    }

    /// Solves by Cramer's rule. The matrix is symmetric, so its rows serve as its columns.
    pub(crate) fn solve(&self) -> Option<Row> {
        let solution: Row = std::array::from_fn(|unknown| {
            let mut replaced = self.matrix;
            replaced[unknown] = self.right;
            determinant(replaced) / determinant(self.matrix)
        });
        solution.iter().all(|value| value.is_finite()).then_some(solution)
    }
}

fn determinant([a, b, c]: [Row; 3]) -> f64 {
    a[0] * (b[1] * c[2] - b[2] * c[1]) - a[1] * (b[0] * c[2] - b[2] * c[0]) + a[2] * (b[0] * c[1] - b[1] * c[0])
}
