//! Every kernel path against the scalar reference, on seeded shapes that leave ragged edges.

mod attention;
mod encoder;
mod logits;
mod matmul;
mod pool;
mod quantized;

use fastrand::Rng;
use kvloom_kernels::{Cpu, Format, Isa, Matrix, Operands, Output, Packer, Rows, STRIP_ROWS, Strip, bf16, f16};

fn cpus(threads: usize) -> impl Iterator<Item = Cpu> {
    Isa::available().into_iter().map(move |isa| Cpu::new(isa, threads).unwrap())
}

fn float_cpus(threads: usize) -> impl Iterator<Item = Cpu> {
    cpus(threads).filter(|cpu| Isa::available_for_floats().contains(&cpu.isa))
}

/// Values in ±`scale` that bf16 holds exactly.
fn random(rng: &mut Rng, count: usize, scale: f32) -> Vec<f32> {
    (0..count).map(|_| bf16::from_f32((rng.f32() * 2.0 - 1.0) * scale).to_f32()).collect()
}

fn rows_of(values: &[Vec<f32>]) -> Rows {
    let mut rows = Rows::new(values.len(), values[0].len()).unwrap();
    values.iter().enumerate().for_each(|(index, row)| rows.row_mut(index).copy_from_slice(row));
    rows
}

fn values_of(rows: &Rows) -> Vec<Vec<f32>> {
    (0..rows.capacity()).map(|row| rows.row(row).to_vec()).collect()
}

fn pack(cpu: &mut Cpu, weights: &[f32], columns: usize) -> Matrix {
    pack_as(Format::Bf16, cpu, weights, columns)
}

fn pack_as(format: Format, cpu: &mut Cpu, weights: &[f32], columns: usize) -> Matrix {
    let read = |strip: usize, into: Strip<'_>| {
        let source = &weights[strip * STRIP_ROWS * columns..];
        match into {
            Strip::Bf16(into) => into.iter_mut().zip(source).for_each(|(into, &x)| *into = bf16::from_f32(x)),
            Strip::F16(into) => into.iter_mut().zip(source).for_each(|(into, &x)| *into = f16::from_f32(x)),
            Strip::Quantized(..) => panic!("the weights are floats"),
        }
        Ok(())
    };
    Packer::default().pack(cpu, (weights.len() / columns, columns), |_| format, read).unwrap()
}

/// Reads operands back through a product with the identity.
fn unpack(cpu: &mut Cpu, operands: &Operands, rows: usize, columns: usize) -> Vec<Vec<f32>> {
    let identity: Vec<f32> = (0..columns * columns).map(|index| f32::from(index % (columns + 1) == 0)).collect();
    let (identity, mut out) = (pack(cpu, &identity, columns), Rows::new(rows, columns).unwrap());
    cpu.matmul(operands, &identity, Output::Store(&mut out));
    values_of(&out)
}

/// Allows an error of `share` of the largest expected value.
#[track_caller]
fn assert_close(isa: Isa, found: &[f32], expected: &[f32], share: f32) {
    assert_eq!(found.len(), expected.len());
    let limit = share * expected.iter().fold(0.0, |largest: f32, x| largest.max(x.abs()));
    for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
        assert!((found - expected).abs() <= limit, "{isa}, element {index}: {found} is not {expected}");
    }
}
