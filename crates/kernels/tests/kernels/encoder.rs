use fastrand::Rng;
use kvloom_kernels::{LayerNorm, Operands, Output, reference};

use crate::{assert_close, cpus, pack, random, rows_of, unpack, values_of};

fn plus(values: &[f32], bias: &[f32]) -> Vec<f32> {
    values.iter().zip(bias).map(|(x, bias)| x + bias).collect()
}

#[test]
fn layer_norm_adds_its_bias_first_and_can_put_rows_side_by_side() {
    let (mut rng, columns) = (Rng::with_seed(0), 48);
    let input: Vec<_> = (0..28).map(|_| random(&mut rng, columns, 3.0)).collect();
    let bias = plus(&random(&mut rng, columns, 1.0), &[20.0; 48]);
    let norm = LayerNorm { gain: random(&mut rng, columns, 2.0), bias: random(&mut rng, columns, 1.0), epsilon: 1e-6 };
    let biased: Vec<_> = input.iter().map(|row| plus(row, &bias)).collect();
    let expected: Vec<_> = biased.iter().map(|row| reference::layer_norm(row, &norm.gain, &norm.bias, 1e-6)).collect();
    for (mut cpu, abreast) in cpus(2).map(|cpu| (cpu, 1)).chain(cpus(3).map(|cpu| (cpu, 4))) {
        let (mut rows, mut out) = (rows_of(&input), Operands::new(28 / abreast, abreast * columns).unwrap());
        cpu.add_and_layer_norm(&mut rows, &bias, &norm, &mut out);
        assert_eq!(values_of(&rows), biased);
        let found = unpack(&mut cpu, &out, 28 / abreast, abreast * columns);
        assert_close(cpu.isa, &found.concat(), &expected.concat(), 0.005);
    }
}

#[test]
fn a_product_can_end_in_a_bias_and_gelu() {
    let (mut rng, rows, columns, outputs) = (Rng::with_seed(1), 17, 48, 96);
    let input: Vec<_> = (0..rows).map(|_| random(&mut rng, columns, 1.0)).collect();
    let (weights, mut bias) = (random(&mut rng, outputs * columns, 1.0), random(&mut rng, outputs, 2.0));
    // Far enough out to overflow a careless exponential.
    bias[0] = -300.0;
    for mut cpu in cpus(2) {
        let [mut operands, mut out] = [columns, outputs].map(|width| Operands::new(rows, width).unwrap());
        cpu.fill(rows, &mut operands, |row, into| into.copy_from_slice(&input[row]));
        let matrix = pack(&mut cpu, &weights, columns);
        cpu.matmul(&operands, &matrix, Output::Gelu(&mut out, &bias));
        for (found, input) in unpack(&mut cpu, &out, rows, outputs).iter().zip(&input) {
            let sums = plus(&reference::matmul(input, &weights), &bias);
            assert_close(cpu.isa, found, &sums.into_iter().map(reference::gelu).collect::<Vec<_>>(), 0.005);
        }
    }
}
