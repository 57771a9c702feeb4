//! What each kernel computes, as the textbook writes it: scalar, in f64, one token at a time. For tests.

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

/// `weights × input`, with `weights` given row by row.
pub fn matmul(input: &[f32], weights: &[f32]) -> Vec<f32> {
    weights.chunks(input.len()).map(|row| dot(input, row) as f32).collect()
}

pub fn gated(gate: &[f32], up: &[f32]) -> Vec<f32> {
    let silu = |x: f64| x / (1.0 + (-x).exp());
    gate.iter().zip(up).map(|(&gate, &up)| silu(gate.into()) as f32 * up).collect()
}

pub fn rms_norm(input: &[f32], gain: &[f32], epsilon: f32) -> Vec<f32> {
    let rms = (dot(input, input) / input.len() as f64 + f64::from(epsilon)).sqrt() as f32;
    input.iter().zip(gain).map(|(x, gain)| x / rms * gain).collect()
}

pub fn gelu(x: f32) -> f32 {
    let x = f64::from(x);
    (0.5 * x * (1.0 + (std::f64::consts::FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh())) as f32
}

pub fn layer_norm(input: &[f32], gain: &[f32], bias: &[f32], epsilon: f32) -> Vec<f32> {
    let mean = (input.iter().copied().map(f64::from).sum::<f64>() / input.len() as f64) as f32;
    let centred: Vec<f32> = input.iter().map(|x| x - mean).collect();
    rms_norm(&centred, gain, epsilon).iter().zip(bias).map(|(x, bias)| x + bias).collect()
}

pub fn rotate(head: &[f32], position: u32, frequencies: &[f32]) -> Vec<f32> {
    let half = frequencies.len();
    let turned = |j: usize| {
        let (sin, cos) = (position as f32 * frequencies[j % half]).sin_cos();
        head[j] * cos + if j < half { -head[j + half] } else { head[j - half] } * sin
    };
    (0..head.len()).map(turned).collect()
}

pub fn log_sum_exp(logits: &[f32]) -> f32 {
    let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    largest + logits.iter().map(|&logit| f64::from(logit - largest).exp()).sum::<f64>().ln() as f32
}

/// One query head's attention over the given keys and values, and over a `sink` score that has no value.
pub fn attention(query: &[f32], keys: &[Vec<f32>], values: &[Vec<f32>], sink: Option<f32>) -> Vec<f32> {
    let scores: Vec<f32> = keys.iter().map(|key| (dot(query, key) / (query.len() as f64).sqrt()) as f32).collect();
    let total = log_sum_exp(&[&scores, sink.as_slice()].concat());
    let weights: Vec<f64> = scores.iter().map(|score| f64::from(score - total).exp()).collect();
    let mean =
        |dim: usize| weights.iter().zip(values).map(|(weight, value)| weight * f64::from(value[dim])).sum::<f64>();
    (0..query.len()).map(|dim| mean(dim) as f32).collect()
}
