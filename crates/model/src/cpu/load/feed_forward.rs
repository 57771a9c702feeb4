//! Loading a layer's feed-forward part.

use kvloom_kernels::TopK;

use super::Loader;
use super::stack::Stack;
use crate::checkpoint::Slab;
use crate::config::layers;
use crate::cpu::weights::{Experts, FeedForward, Mlp, Parallel};
use crate::error::LoadError;
use crate::precision::Role;

impl Loader<'_> {
    pub(super) fn feed_forward(&mut self, layer: &str, part: layers::FeedForward) -> Result<FeedForward, LoadError> {
        let path = format!("{layer}.mlp");
        Ok(match part {
            layers::FeedForward::Dense(mlp) => FeedForward::Dense(self.mlp(&path, mlp)?),
            layers::FeedForward::Experts(experts) => {
                FeedForward::Experts { experts: self.experts(&path, experts, false)?, shared: None }
            }
            layers::FeedForward::SharedExpert { experts, shared, gated } => FeedForward::Experts {
                shared: Some(self.mlp(&format!("{path}.shared_expert"), shared)?),
                experts: self.experts(&path, experts, gated)?,
            },
            layers::FeedForward::Parallel(mlp, experts) => {
                let (hidden, count) = (self.config.hidden_size, experts.count);
                let (mlp, mut experts) = (self.mlp(&path, mlp)?, self.experts(&path, experts, false)?);
                experts.rule.scales = Some(self.floats(&format!("{layer}.router.per_expert_scale"), &[count])?);
                let gain = self.floats(&format!("{layer}.router.scale"), &[hidden])?;
                FeedForward::Parallel(Box::new(Parallel {
                    mlp,
                    mlp_out_norm: self.norm(&format!("{layer}.post_feedforward_layernorm_1"), hidden)?,
                    router_norm: self.norm_with(gain.into_iter().map(|gain| gain / (hidden as f32).sqrt()).collect()),
                    experts_norm: self.norm(&format!("{layer}.pre_feedforward_layernorm_2"), hidden)?,
                    experts,
                    experts_out_norm: self.norm(&format!("{layer}.post_feedforward_layernorm_2"), hidden)?,
                }))
            }
        })
    }

    fn mlp(&mut self, path: &str, mlp: layers::Mlp) -> Result<Mlp, LoadError> {
        let (hidden, width) = (self.config.hidden_size, mlp.width);
        let gate_up = self.linear_pair(
            ["gate", "up", "gate_up"].map(|name| format!("{path}.{name}_proj")),
            [width; 2],
            mlp.bias,
        )?;
        let down = self.linear(&format!("{path}.down_proj"), [hidden, width], mlp.bias)?;
        self.pack_mlp(gate_up, down, mlp)
    }

    fn pack_mlp(&mut self, [gate, up]: [Slab; 2], down: Slab, mlp: layers::Mlp) -> Result<Mlp, LoadError> {
        Ok(Mlp {
            gate_up: self.pack(Stack::gate_up(&gate, &up))?,
            activation: mlp.activation.into(),
            down: self.pack(self.held_as(Role::Down, down))?.with_scale(self.config.decoder.residual_scale),
        })
    }

    /// `shared_gate` adds a row to the router for the gate of a shared expert.
    fn experts(&mut self, path: &str, experts: layers::Experts, shared_gate: bool) -> Result<Experts, LoadError> {
        let (layers::Experts { count, chosen, renormalise, mlp, .. }, hidden) = (experts, self.config.hidden_size);
        let mut router =
            Stack::from(self.linear_as(Role::Router, &format!("{path}.gate"), [count, hidden], mlp.bias)?);
        if shared_gate {
            router =
                router.then(self.linear_as(Role::Router, &format!("{path}.shared_expert_gate"), [1, hidden], false)?);
        }
        let router = self.pack(router)?;
        let mlps = if self.checkpoint.has(&format!("{path}.experts.0.down_proj.weight")) {
            (0..count).map(|expert| self.mlp(&format!("{path}.experts.{expert}"), mlp)).collect::<Result<_, _>>()?
        } else {
            self.stacked_experts(&format!("{path}.experts"), experts)?
        };
        Ok(Experts { router, rule: TopK { experts: count, chosen, renormalise, scales: None }, mlps })
    }

    /// Experts that are stored as one tensor for each projection.
    fn stacked_experts(&mut self, path: &str, experts: layers::Experts) -> Result<Vec<Mlp>, LoadError> {
        let (hidden, width) = (self.config.hidden_size, experts.mlp.width);
        let get = |name, shape| self.projections(&format!("{path}.{name}_proj"), shape, experts);
        let (gate, up) = if self.checkpoint.has(&format!("{path}.gate_proj")) {
            (get("gate", [width, hidden])?, Some(get("up", [width, hidden])?))
        } else {
            (get("gate_up", [2 * width, hidden])?, None)
        };
        let down = get("down", [hidden, width])?;
        let mlp = |expert| {
            let halves = match &up {
                Some(up) => [gate(expert)?, up(expert)?],
                None if experts.interleaved => gate(expert)?.alternate_rows(),
                None => gate(expert)?.split([width; 2]),
            };
            self.pack_mlp(halves, down(expert)?, experts.mlp)
        };
        (0..experts.count).map(mlp).collect()
    }

    /// Gives each expert's part of one such tensor, as `[outputs, inputs]`.
    fn projections(
        &self,
        name: &str,
        [outputs, inputs]: [usize; 2],
        experts: layers::Experts,
    ) -> Result<impl Fn(usize) -> Result<Slab, LoadError> + use<>, LoadError> {
        let transposed = experts.interleaved && !self.checkpoint.is_mxfp4(name);
        let (rows, columns) = if transposed { (inputs, outputs) } else { (outputs, inputs) };
        let all = self.held_as(Role::Input, self.checkpoint.slab(name, &[experts.count, rows, columns])?);
        let biases =
            experts.mlp.bias.then(|| self.floats(&format!("{name}_bias"), &[experts.count, outputs])).transpose()?;
        Ok(move |expert: usize| {
            let stored = all.part(expert * rows..(expert + 1) * rows);
            let slab = if transposed { stored.transposed().map_err(LoadError::Load)? } else { stored };
            Ok(match &biases {
                Some(biases) => slab.with_bias(&biases[expert * outputs..][..outputs]),
                None => slab,
            })
        })
    }
}
