//! Loading a mixer. Each gives the projection into it, whose rows are in the order that its kernels take, and the
//! projection out of it.

use kvloom_kernels::{Convolution, ConvolutionOutput, Heads, Rotary, Scan, ScanRule, ScanShape};

use super::Loader;
use super::stack::{Stack, pad_heads};
use crate::checkpoint::Slab;
use crate::config::layers::{self, KvSource, Recurrence};
use crate::cpu::weights::{Attention, Mixer, Recurrent};
use crate::error::LoadError;
use crate::precision::Role;

type Loaded = Result<(Stack, Mixer, Stack), LoadError>;

impl Loader<'_> {
    pub(super) fn mixer(&mut self, layer: &str, mixer: &layers::Mixer) -> Loaded {
        match *mixer {
            layers::Mixer::Attention(ref attention) => self.attention(&format!("{layer}.self_attn"), attention),
            layers::Mixer::ShortConvolution { taps, bias } => {
                self.short_convolution(&format!("{layer}.conv"), taps, bias)
            }
            layers::Mixer::DeltaNet(shape) => self.delta_net(&format!("{layer}.linear_attn"), shape),
            layers::Mixer::Mamba2 { shape, convolution_bias, projection_bias, step_limits } => {
                self.mamba(&format!("{layer}.mamba"), shape, [convolution_bias, projection_bias], step_limits)
            }
        }
    }

    fn attention(&mut self, path: &str, layer: &layers::Attention) -> Loaded {
        let (input, dim, stores) = (self.qkv(path, layer)?, layer.head_dim, layer.kv_source != KvSource::Shared);
        let out = self.linear_as(
            Role::MixerOutput,
            &format!("{path}.o_proj"),
            [self.config.hidden_size, layer.heads * dim],
            layer.out_bias,
        )?;
        let norm = |name: &str, has: bool| has.then(|| self.norm(&format!("{path}.{name}"), dim)).transpose();
        let heads = Heads {
            count: layer.heads,
            temperature: layer.temperature,
            window: self.config.decoder.window.filter(|_| layer.slides).unwrap_or(usize::MAX),
            query_norm: norm("q_norm", layer.head_norm)?,
            key_norm: norm("k_norm", layer.head_norm && stores)?,
            value_norm: layer.value_norm.then(|| self.norm_with(vec![1.0; dim])),
            sinks: layer.sinks.then(|| self.floats(&format!("{path}.sinks"), &[layer.heads])).transpose()?,
            gated: layer.gated,
        };

        let rotary = layer.rope.as_ref().map_or(Rotary::new(Vec::new()), |rope| rope.rotary(dim));
        let rotary = self.rotaries.iter().position(|known| *known == rotary).unwrap_or_else(|| {
            self.rotaries.push(rotary);
            self.rotaries.len() - 1
        });
        let group = layer.group();
        self.kv_layers[group] += usize::from(stores);
        let attention = Attention { heads, rotary, group, kv_layer: self.kv_layers[group] - 1, stores };
        Ok((input, Mixer::Attention(attention), Stack::after_heads(out, dim)))
    }

    fn qkv(&self, path: &str, layer: &layers::Attention) -> Result<Stack, LoadError> {
        let (dim, parts) = (layer.head_dim, 1 + usize::from(layer.gated));
        let (queries, keys) = (parts * layer.heads * dim, layer.kv_heads * dim);
        let get =
            |name, rows| self.linear(&format!("{path}.{name}_proj"), [rows, self.config.hidden_size], layer.qkv_bias);
        let slabs = match layer.kv_source {
            KvSource::Own if self.checkpoint.has(&format!("{path}.qkv_proj.weight")) => {
                get("qkv", queries + 2 * keys)?.split([queries, keys, keys]).to_vec()
            }
            KvSource::Own => vec![get("q", queries)?, get("k", keys)?, get("v", keys)?],
            KvSource::KeysAsValues => vec![get("q", queries)?, get("k", keys)?, get("k", keys)?],
            KvSource::Shared => vec![get("q", queries)?],
        };
        let adjacent_pairs = self.config.gguf.is_some_and(|gguf| gguf.adjacent_pairs) && dim.is_multiple_of(2);
        let turning = |stack: Stack, head: Slab| match head.alternate_rows() {
            [firsts, seconds] if adjacent_pairs => stack.then(firsts).padded(seconds),
            _ => stack.padded(head),
        };
        // A gated layer stores each head's gate after its query.
        let (queries, gates) = (slabs[0].chunks(dim).step_by(parts), slabs[0].chunks(dim).skip(1).step_by(2));
        let stack =
            queries.chain(slabs.get(1).into_iter().flat_map(|keys| keys.chunks(dim))).fold(Stack::default(), turning);
        let values = slabs.get(2).map(|values| self.held_as(Role::Values, values.clone()));
        Ok(values
            .iter()
            .flat_map(|values| values.chunks(dim))
            .chain(gates.filter(|_| layer.gated))
            .fold(stack, Stack::padded))
    }

    fn short_convolution(&mut self, path: &str, taps: usize, bias: bool) -> Loaded {
        let hidden = self.config.hidden_size;
        let [before, after, input] =
            self.linear(&format!("{path}.in_proj"), [3 * hidden, hidden], bias)?.split([hidden; 3]);
        let (weights, biases) = self.taps(&format!("{path}.conv"), hidden, taps, bias)?;
        let (weights, biases) = (pad_heads(&weights, hidden, taps), pad_heads(&biases, hidden, 1));
        let out = self.linear_as(Role::MixerOutput, &format!("{path}.out_proj"), [hidden; 2], bias)?;
        let mixer = self.recurrent(Convolution::new(&weights, &biases, ConvolutionOutput::Gated), None);
        Ok((Stack::default().padded(input).padded(before).padded(after), mixer, out.into()))
    }

    fn delta_net(&mut self, path: &str, shape: Recurrence) -> Loaded {
        let (hidden, keys, values) = (self.config.hidden_size, shape.keys(), shape.values());
        let get =
            |names: [&str; 3], rows| self.linear_pair(names.map(|name| format!("{path}.in_proj_{name}")), rows, false);
        let [channels, gates] = get(["qkv", "z", "qkv_z"], [2 * keys + values, values])?;
        let [rates, steps] = get(["b", "a", "b_a"], [shape.heads; 2])?;
        let mixed = Channels { values: 2 * keys, keys, queries: 0 };
        let input = mixed.stack(&channels, shape).heads(&gates, shape.value_dim).then(rates).then(steps);
        let norm = self.norm_with(self.floats(&format!("{path}.norm.weight"), &[shape.value_dim])?);
        let mixer = self.scan(path, shape, mixed, false, ScanRule::Delta { norm })?;
        let out = self.linear_as(Role::MixerOutput, &format!("{path}.out_proj"), [hidden, values], false)?;
        Ok((input, mixer, Stack::after_heads(out, shape.value_dim)))
    }

    fn mamba(
        &mut self,
        path: &str,
        shape: Recurrence,
        [convolution_bias, bias]: [bool; 2],
        step_limits: [f32; 2],
    ) -> Loaded {
        let (hidden, keys, values) = (self.config.hidden_size, shape.keys(), shape.values());
        let heights = [values, values + 2 * keys, shape.heads];
        let [gates, channels, steps] =
            self.linear(&format!("{path}.in_proj"), [heights.iter().sum(), hidden], bias)?.split(heights);
        let mixed = Channels { values: 0, keys: values, queries: values + keys };
        let input = mixed.stack(&channels, shape).heads(&gates, shape.value_dim).then(steps.clone()).then(steps);
        let norm =
            self.norm_with(pad_heads(&self.floats(&format!("{path}.norm.weight"), &[values])?, shape.value_dim, 1));
        let rule = ScanRule::Mamba { skip: self.floats(&format!("{path}.D"), &[shape.heads])?, step_limits, norm };
        let mixer = self.scan(path, shape, mixed, convolution_bias, rule)?;
        let out = self.linear_as(Role::MixerOutput, &format!("{path}.out_proj"), [hidden, values], bias)?;
        Ok((input, mixer, Stack::after_heads(out, shape.value_dim)))
    }

    /// A linear recurrence and the convolution before it, which may have a `bias`.
    fn scan(
        &mut self,
        path: &str,
        shape: Recurrence,
        mixed: Channels,
        bias: bool,
        rule: ScanRule,
    ) -> Result<Mixer, LoadError> {
        let Recurrence { heads, key_heads, key_dim, value_dim, taps } = shape;
        let (weights, biases) = self.taps(&format!("{path}.conv1d"), shape.values() + 2 * shape.keys(), taps, bias)?;
        let (weights, biases) = (mixed.arrange(&weights, shape, taps), mixed.arrange(&biases, shape, 1));
        let from_gguf = self.config.gguf.is_some();
        let speeds = if from_gguf {
            self.floats(&format!("{path}.A"), &[heads])?.into_iter().map(|negated| -negated).collect()
        } else {
            self.floats(&format!("{path}.A_log"), &[heads])?.into_iter().map(f32::exp).collect()
        };
        // A quantized block of the output projection can span two heads, so they stay in the order of the file.
        let keys_in_turn = from_gguf && matches!(rule, ScanRule::Delta { .. });
        let scan = Scan {
            shape: ScanShape { heads, key_heads, keys_in_turn, key_dim, value_dim },
            rule,
            speeds,
            step_biases: self.floats(&format!("{path}.dt_bias"), &[heads])?,
        };
        Ok(self.recurrent(Convolution::new(&weights, &biases, ConvolutionOutput::Silu), Some(scan)))
    }

    /// A convolution's weights and biases, which are zeros if it has none.
    fn taps(&self, module: &str, channels: usize, taps: usize, bias: bool) -> Result<(Vec<f32>, Vec<f32>), LoadError> {
        let weights = self.floats(&format!("{module}.weight"), &[channels, 1, taps])?;
        Ok((weights, if bias { self.floats(&format!("{module}.bias"), &[channels])? } else { vec![0.0; channels] }))
    }

    /// Gives a layer its place in the state.
    fn recurrent(&mut self, convolution: Convolution, scan: Option<Scan>) -> Mixer {
        let offset = self.state_len;
        self.state_len += convolution.state_len() + scan.as_ref().map_or(0, |scan| scan.shape.state_len());
        Mixer::Recurrent(Recurrent { convolution, scan, offset })
    }
}

/// Where a checkpoint has each part among the channels of a recurrence's convolution.
#[derive(Clone, Copy)]
struct Channels {
    values: usize,
    keys: usize,
    queries: usize,
}

impl Channels {
    /// The channels and head size of each part, in the order of [`ScanShape`].
    fn parts(self, shape: Recurrence) -> [(std::ops::Range<usize>, usize); 3] {
        let keys = |first| (first..first + shape.keys(), shape.key_dim);
        [(self.values..self.values + shape.values(), shape.value_dim), keys(self.keys), keys(self.queries)]
    }

    fn stack(self, slab: &Slab, shape: Recurrence) -> Stack {
        self.parts(shape).into_iter().fold(Stack::default(), |stack, (rows, dim)| stack.heads(&slab.part(rows), dim))
    }

    /// Each channel has `each` of `values`.
    fn arrange(self, values: &[f32], shape: Recurrence, each: usize) -> Vec<f32> {
        self.parts(shape).map(|(part, dim)| pad_heads(&values[part.start * each..part.end * each], dim, each)).concat()
    }
}
