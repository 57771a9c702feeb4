//! The weights of a transformer encoder, of images or of text.

use kvloom_kernels::{Cpu, Format, Isa, LayerNorm, Matrix, Packer, STRIP_ROWS, Strip};

use crate::checkpoint::Tensor;
use crate::digest::Digest;
use crate::error::LoadError;

pub(crate) struct Layer {
    pub(crate) attention_norm: LayerNorm,
    pub(crate) qkv: Linear,
    pub(crate) attention_out: Linear,
    pub(crate) mlp_norm: LayerNorm,
    pub(crate) up: Linear,
    pub(crate) down: Linear,
}

pub(crate) struct Linear {
    pub(crate) weights: Matrix,
    pub(crate) bias: Vec<f32>,
}

/// Makes a matrix of each stack of tensors of one shape.
pub(crate) fn pack(
    sources: &[Vec<Tensor>],
    digest: &Digest,
    isa: Isa,
    threads: usize,
) -> Result<Vec<Matrix>, LoadError> {
    let (mut cpu, mut packer) = (Cpu::new(isa, threads).map_err(LoadError::Load)?, Packer::default());
    let pack = |(matrix, stack): (u64, &Vec<Tensor>)| {
        let (rows, columns) = (stack[0].shape[0], stack[0].shape[1..].iter().product());
        packer.pack(
            &mut cpu,
            (stack.len() * rows, columns),
            |_| Format::Bf16,
            |strip, into| {
                let (row, Strip::Bf16(into)) = (strip * STRIP_ROWS, into) else { unreachable!("the format is bf16") };
                stack[row / rows].read_bf16(row % rows * columns, into)?;
                digest.add(bytemuck::bytes_of(&[matrix, strip as u64]), into);
                Ok(())
            },
        )
    };
    (0..).zip(sources).map(pack).collect::<Result<_, _>>().map_err(LoadError::Load)
}
