use std::collections::HashMap;
use std::sync::LazyLock;

use fastrand::Rng;
use kvloom_kernels::{Cpu, Format, Matrix, Packer, Quant, STRIP_ROWS, Strip, reference};

use crate::matmul::{multiply, normalised};
use crate::{assert_close, cpus, pack_as, random};

const OWN: [Quant; 4] = [Quant::Int4, Quant::Int5, Quant::Int6, Quant::Int8];
const GGUF: [(&str, Quant); 11] = [
    ("Q4_0", Quant::Q4_0),
    ("Q4_1", Quant::Q4_1),
    ("Q5_0", Quant::Q5_0),
    ("Q5_1", Quant::Q5_1),
    ("Q8_0", Quant::Q8_0),
    ("Q4_K", Quant::Q4K),
    ("Q5_K", Quant::Q5K),
    ("Q6_K", Quant::Q6K),
    ("IQ4_NL", Quant::Iq4Nl),
    ("IQ4_XS", Quant::Iq4Xs),
    ("MXFP4", Quant::Mxfp4),
];

/// For each type, 256 columns of `bytes`, and the `values` that llama.cpp reads from them.
static BLOCKS: LazyLock<HashMap<String, HashMap<String, Vec<f32>>>> =
    LazyLock::new(|| serde_json::from_str(include_str!("../data/blocks.json")).unwrap());

/// A row of a GGUF type. Bytes 17 to 200 of a block of 256 are codes, and the last four of a block of 32.
fn random_row(rng: &mut Rng, (name, quant): (&str, Quant), columns: usize) -> Vec<u8> {
    let mut row: Vec<u8> =
        BLOCKS[name]["bytes"].iter().map(|&byte| byte as u8).cycle().take(quant.file_row_bytes(columns)).collect();
    for block in row.chunks_mut(quant.file_row_bytes(32)) {
        let codes = if block.len() > 100 { 17..130 } else { block.len() - 4..block.len() };
        rng.fill(&mut block[codes]);
    }
    row
}

/// A matrix whose strips have these two types in turn, and its values.
fn mixed(
    cpu: &mut Cpu,
    rng: &mut Rng,
    types: [(&str, Quant); 2],
    (rows, columns): (usize, usize),
) -> (Matrix, Vec<f32>) {
    let type_of = |row: usize| types[row / STRIP_ROWS % 2];
    let stored: Vec<_> = (0..rows).map(|row| random_row(rng, type_of(row), columns)).collect();
    let read = |strip: usize, into: Strip<'_>| {
        let Strip::Quantized(_, into) = into else { panic!("floats were asked for") };
        into.copy_from_slice(&stored.chunks(STRIP_ROWS).nth(strip).unwrap().concat());
        Ok(())
    };
    let matrix = Packer::default().pack(cpu, (rows, columns), |_| Format::Quantized(types.map(|kind| kind.1)), read);
    (matrix.unwrap(), (0..rows).flat_map(|row| type_of(row).1.widen(&stored[row], columns).unwrap()).collect())
}

fn rows_of(cpu: &Cpu, matrix: &Matrix) -> Vec<f32> {
    let mut values = vec![0.0; matrix.rows() * matrix.columns()];
    values.chunks_mut(matrix.columns()).enumerate().for_each(|(row, into)| matrix.read_row(cpu.isa, row, into));
    values
}

/// Rounding the activations is all that may come between a product and the reference. A row has the same bits alone.
fn check_products(cpu: &mut Cpu, rng: &mut Rng, matrix: &Matrix, weights: &[f32], rows: usize) {
    let input: Vec<_> = (0..rows).map(|_| random(rng, matrix.columns(), 3.0)).collect();
    let found = multiply(cpu, &input, matrix);
    for (input, found) in input.iter().zip(&found).step_by(rows.div_ceil(5)) {
        let expected = reference::matmul(&normalised(input), weights);
        for (found, expected) in found.chunks(STRIP_ROWS).zip(expected.chunks(STRIP_ROWS)) {
            let length = |weights: &[f32]| weights.iter().map(|x| x * x).sum::<f32>().sqrt();
            let limit = 0.035 * weights.chunks(input.len()).map(length).fold(0.0, f32::max);
            assert!(
                found.iter().zip(expected).all(|(a, b)| (a - b).abs() <= limit),
                "{}: {found:?} {expected:?}",
                cpu.isa
            );
        }
        assert_eq!(&multiply(cpu, std::slice::from_ref(input), matrix)[0], found, "{}", cpu.isa);
    }
}

#[test]
fn each_gguf_type_has_exactly_the_values_that_llama_cpp_reads() {
    for (name, quant) in GGUF {
        let bytes: Vec<_> = BLOCKS[name]["bytes"].iter().map(|&byte| byte as u8).collect();
        assert_eq!(quant.widen(&bytes, 256).unwrap(), BLOCKS[name]["values"], "{name}");
    }
}

#[test]
fn products_with_gguf_types_match_the_reference_alone_and_mixed_in_a_panel() {
    let pairs = (0..GGUF.len())
        .flat_map(|first| [0, 1, 4].map(|distance| [GGUF[first], GGUF[(first + distance) % GGUF.len()]]));
    for (seed, types) in pairs.enumerate() {
        for mut cpu in cpus(2) {
            let mut rng = Rng::with_seed(seed as u64);
            let has_long_blocks = types.iter().any(|kind| kind.1.file_row_bytes(32) > 100);
            let shape =
                (rng.usize(17..70), if has_long_blocks { 256 * rng.usize(1..3) } else { 32 * rng.usize(1..20) });
            let (matrix, weights) = mixed(&mut cpu, &mut rng, types, shape);
            assert_eq!(rows_of(&cpu, &matrix), weights, "{types:?} on {}", cpu.isa);
            check_products(&mut cpu, &mut rng, &matrix, &weights, seed + 1);
        }
    }
}

#[test]
fn a_scale_that_is_not_finite_is_refused() {
    let mut row = random_row(&mut Rng::with_seed(0), GGUF[5], 256);
    row[2..4].copy_from_slice(&[0, 0x7c]);
    assert_eq!(Quant::Q4K.widen(&row, 256).unwrap_err().to_string(), "a block's scale is not finite");
}

#[test]
fn products_with_own_forms_match_the_reference_and_every_path_converts_alike() {
    for seed in 0..28 {
        let format = Format::Quantized([OWN[seed % 4], OWN[(seed + seed / 16) % 4]]);
        let mut rng = Rng::with_seed(seed as u64);
        let (columns, rows) = (16 * rng.usize(1..40), if seed == 27 { 300 } else { seed + 1 });
        let source = random(&mut rng.clone(), rng.usize(17..70) * columns, 1.0);
        let first = pack_as(format, &mut cpus(1).next().unwrap(), &source, columns);
        for mut cpu in cpus(2) {
            let matrix = pack_as(format, &mut cpu, &source, columns);
            assert!(matrix.bytes() == first.bytes(), "{format:?} on {}", cpu.isa);
            // The padding of a group gets some of its rounding error, and meets zeros.
            let weights = rows_of(&cpu, &matrix);
            check_products(&mut cpu, &mut rng, &matrix, &weights, rows);
        }
    }
}

#[test]
fn each_further_bit_quarters_the_squared_error() {
    let (mut cpu, source) = (cpus(1).next().unwrap(), random(&mut Rng::with_seed(0), 64 * 512, 1.0));
    for (quant, limit) in OWN.into_iter().zip([0.0072, 0.0023, 0.0006, 0.00004]) {
        let matrix = pack_as(quant.into(), &mut cpu, &source, 512);
        let error: f32 = rows_of(&cpu, &matrix).iter().zip(&source).map(|(a, b)| (a - b).powi(2)).sum();
        let share = error / source.iter().map(|x| x * x).sum::<f32>();
        assert!(share < limit, "{quant:?}: {share}");
    }
}

/// Every byte of both sides is as large as can be here, which would overflow a 16-bit sum.
#[test]
fn the_largest_bytes_do_not_overflow_and_zeros_stay_zeros() {
    for mut cpu in cpus(1) {
        let spike = |height: f32| [vec![height], vec![0.0; 63]].concat();
        for quant in OWN {
            let matrix = pack_as(quant.into(), &mut cpu, &[spike(1.0), spike(-1.0), spike(0.0)].concat(), 64);
            let found = multiply(&mut cpu, &[spike(5.0), spike(-5.0), spike(0.0)], &matrix).concat();
            assert_close(cpu.isa, &found, &[8.0, -8.0, 0.0, -8.0, 8.0, 0.0, 0.0, 0.0, 0.0], 0.015);
        }
        // A scale of 1, and then the largest code everywhere.
        for (quant, codes, value) in [(Quant::Q8_0, vec![0x7f; 32], 127.0), (Quant::Q5_0, vec![0xff; 20], 15.0)] {
            let read = |_, into: Strip<'_>| {
                let Strip::Quantized(_, into) = into else { panic!("floats were asked for") };
                into.copy_from_slice(&[&[0, 0x3c], &codes[..]].concat());
                Ok(())
            };
            let matrix = Packer::default().pack(&mut cpu, (1, 32), |_| quant.into(), read).unwrap();
            let found = multiply(&mut cpu, &[vec![1.0; 32], vec![-1.0; 32]], &matrix).concat();
            assert_close(cpu.isa, &found, &[32.0 * value, -32.0 * value], 0.015);
        }
    }
}
