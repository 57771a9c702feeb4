use fastrand::Rng;
use kvloom_kernels::{Activation, Cpu, Format, Matrix, Operands, Output, Quant, RmsNorm, Rows, STRIP_ROWS, reference};

use crate::{assert_close, cpus, pack, pack_as, random, rows_of, unpack, values_of};

const EPSILON: f32 = 1e-5;

fn normalise(cpu: &mut Cpu, input: &[Vec<f32>], gain: &[f32]) -> Operands {
    let mut operands = Operands::new(input.len(), gain.len()).unwrap();
    cpu.rms_norm(&rows_of(input), 0..input.len(), &RmsNorm { gain: gain.to_vec(), epsilon: EPSILON }, &mut operands);
    operands
}

pub(crate) fn normalised(input: &[f32]) -> Vec<f32> {
    reference::rms_norm(input, &vec![1.0; input.len()], EPSILON)
}

/// The product of each row, [`normalised`], with the matrix.
pub(crate) fn multiply(cpu: &mut Cpu, input: &[Vec<f32>], matrix: &Matrix) -> Vec<Vec<f32>> {
    let (operands, mut out) =
        (normalise(cpu, input, &vec![1.0; matrix.columns()]), Rows::new(input.len(), matrix.rows()).unwrap());
    cpu.matmul(&operands, matrix, Output::Store(&mut out));
    values_of(&out)
}

#[test]
fn norms_and_products_match_the_reference() {
    for (mut cpu, seed) in (0..30).flat_map(|seed| cpus(2).map(move |cpu| (cpu, seed))) {
        let mut rng = Rng::with_seed(seed);
        let (rows, columns, outputs) = (seed as usize + 1, rng.usize(16..128), rng.usize(1..100));
        let input: Vec<_> = (0..rows).map(|_| random(&mut rng, columns, 3.0)).collect();
        let (gain, weights) = (random(&mut rng, columns, 2.0), random(&mut rng, outputs * columns, 1.0));
        let before: Vec<_> = (0..rows).map(|_| random(&mut rng, outputs, 5.0)).collect();

        let format = [Format::Bf16, Format::F16][seed as usize % 2];
        let (operands, matrix) = (normalise(&mut cpu, &input, &gain), pack_as(format, &mut cpu, &weights, columns));
        let normed = unpack(&mut cpu, &operands, rows, columns);
        let (mut stored, mut added) = (rows_of(&before), rows_of(&before));
        cpu.matmul(&operands, &matrix, Output::Store(&mut stored));
        cpu.matmul(&operands, &matrix, Output::Add(&mut added));

        for row in 0..rows {
            assert_close(cpu.isa, &normed[row], &reference::rms_norm(&input[row], &gain, EPSILON), 0.004);
            let product = reference::matmul(&normed[row], &weights);
            assert_close(cpu.isa, stored.row(row), &product, 1e-4);
            let sum: Vec<_> = product.iter().zip(&before[row]).map(|(a, b)| a + b).collect();
            assert_close(cpu.isa, added.row(row), &sum, 1e-4);
        }
    }
}

#[test]
fn a_gated_product_matches_the_reference_even_for_huge_gates() {
    for (mut cpu, scale) in [0.3, 100.0].into_iter().flat_map(|scale| cpus(2).map(move |cpu| (cpu, scale))) {
        let mut rng = Rng::with_seed(1);
        let (rows, columns, outputs) = (14, 48, 3 * STRIP_ROWS);
        let input: Vec<_> = (0..rows).map(|_| random(&mut rng, columns, 1.0)).collect();
        let (gate, up) = (random(&mut rng, outputs * columns, scale), random(&mut rng, outputs * columns, 1.0));
        let strips = gate.chunks(STRIP_ROWS * columns).zip(up.chunks(STRIP_ROWS * columns));
        let weights: Vec<f32> = strips.flat_map(|(gate, up)| [gate, up].concat()).collect();

        let (operands, matrix) = (normalise(&mut cpu, &input, &vec![1.0; columns]), pack(&mut cpu, &weights, columns));
        let mut gated = Operands::new(rows, outputs).unwrap();
        cpu.matmul(&operands, &matrix, Output::Gated(&mut gated, Activation::Silu));

        let normed = unpack(&mut cpu, &operands, rows, columns);
        for (found, normed) in unpack(&mut cpu, &gated, rows, outputs).iter().zip(normed) {
            let expected = reference::gated(&reference::matmul(&normed, &gate), &reference::matmul(&normed, &up));
            assert_close(cpu.isa, found, &expected, 0.005);
        }
    }
}

#[test]
fn a_row_has_the_same_bits_alone_as_in_a_batch_of_several_bands() {
    let each = |format| cpus(1).zip(cpus(3)).map(move |cpus| (cpus, format));
    for ((mut alone, mut together), format) in
        [Format::Bf16, Format::F16, Quant::Int8.into()].into_iter().flat_map(each)
    {
        let mut rng = Rng::with_seed(2);
        let (rows, columns, outputs) = (407, 1552, 70);
        let input: Vec<_> = (0..rows).map(|_| random(&mut rng, columns, 1.0)).collect();
        let matrix = pack_as(format, &mut alone, &random(&mut rng, outputs * columns, 1.0), columns);
        let singly: Vec<_> = input.chunks(1).flat_map(|row| multiply(&mut alone, row, &matrix)).collect();
        assert_eq!(multiply(&mut together, &input, &matrix), singly, "{}", alone.isa);
    }
}

#[test]
fn a_packed_row_reads_back_exactly() {
    let (columns, mut cpu) = (37, cpus(2).next().unwrap());
    let weights = random(&mut Rng::with_seed(3), 45 * columns, 1.0);
    let matrix = pack(&mut cpu, &weights, columns);
    for (index, expected) in weights.chunks(columns).enumerate() {
        let mut row = vec![0.0; columns];
        matrix.read_row(cpu.isa, index, &mut row);
        assert_eq!(row, expected);
    }
}
