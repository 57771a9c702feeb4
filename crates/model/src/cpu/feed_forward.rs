//! The feed-forward parts. Each takes its input from `normed` and adds its output to the residual.

use std::io;

use kvloom_kernels::{Operands, Output, Routing, Rows};

use super::CpuModel;
use super::forward::CpuBackend;
use super::passes::PASS_ROWS;
use super::weights::{Experts, FeedForward, Layer, Mlp, Parallel};

/// The activations of experts, with a row for each use of one by a token.
pub(super) struct Grouped {
    input: Operands,
    inner: Operands,
    output: Rows,
}

impl Grouped {
    pub(super) fn new(model: &CpuModel) -> io::Result<Self> {
        let all = || model.weights.layers.iter().filter_map(Layer::experts);
        let rows = all().map(|experts| experts.rule.grouped_rows(PASS_ROWS)).max().unwrap_or(0);
        let width = all().map(|experts| experts.mlps[0].gate_up.rows() / 2).max().unwrap_or(0);
        let hidden = model.config().hidden_size;
        Ok(Self {
            input: Operands::new(rows, hidden)?,
            inner: Operands::new(rows, width)?,
            output: Rows::new(rows, hidden)?,
        })
    }
}

impl CpuBackend {
    pub(super) fn feed_forward(&mut self, layer: &Layer, rows: usize) {
        let out_norm = layer.feed_forward_out_norm.as_ref();
        match &layer.feed_forward {
            FeedForward::Dense(mlp) => {
                self.gate(mlp);
                self.add_product(&mlp.down, out_norm, rows);
            }
            FeedForward::Experts { experts, shared } => {
                assert!(out_norm.is_none(), "only parallel experts can have their output normalised");
                let routing = self.route(experts, rows);
                if let Some(shared) = shared {
                    self.add_shared_expert(shared, experts, rows);
                }
                self.run_experts(experts, &routing);
                self.cpu.add_experts(&self.grouped.output, &routing, &mut self.residual);
            }
            FeedForward::Parallel(parallel) => {
                self.run_parallel(parallel, rows);
                let out_norm = out_norm.expect("parallel experts have their output normalised");
                self.cpu.add_normed(&self.branch, rows, out_norm, &mut self.residual);
            }
        }
    }

    /// The first half of an MLP, into `inner`.
    fn gate(&mut self, mlp: &Mlp) {
        self.cpu.matmul(&self.normed, &mlp.gate_up, Output::Gated(&mut self.inner, mlp.activation));
    }

    /// Leaves the router's scores in `projected`.
    fn route(&mut self, experts: &Experts, rows: usize) -> Routing {
        self.cpu.matmul(&self.normed, &experts.router, Output::Store(&mut self.projected));
        Routing::new(&self.projected, rows, &experts.rule)
    }

    /// Leaves the output of each expert for each of its rows in `grouped`.
    fn run_experts(&mut self, experts: &Experts, routing: &Routing) {
        let mlps = routing.experts().iter().map(|&expert| &experts.mlps[expert]);
        let (gate_up, down): (Vec<_>, Vec<_>) = mlps.map(|mlp| (&mlp.gate_up, &mlp.down)).unzip();
        let Grouped { input, inner, output } = &mut self.grouped;
        self.cpu.group_by_expert(&self.normed, routing, input);
        self.cpu.matmul_groups(input, &gate_up, Output::Gated(inner, experts.mlps[0].activation));
        self.cpu.matmul_groups(inner, &down, Output::Store(output));
    }

    fn add_shared_expert(&mut self, shared: &Mlp, experts: &Experts, rows: usize) {
        self.gate(shared);
        if experts.router.rows() == experts.mlps.len() {
            return self.add_product(&shared.down, None, rows);
        }
        self.cpu.matmul(&self.inner, &shared.down, Output::Store(&mut self.branch));
        self.cpu.add_gated(&self.branch, rows, &self.projected, &mut self.residual);
    }

    /// Leaves the sum of the two normalised outputs in `branch`.
    fn run_parallel(&mut self, part: &Parallel, rows: usize) {
        self.gate(&part.mlp);
        self.cpu.rms_norm(&self.residual, 0..rows, &part.router_norm, &mut self.normed);
        let routing = self.route(&part.experts, rows);
        self.cpu.rms_norm(&self.residual, 0..rows, &part.experts_norm, &mut self.normed);
        self.run_experts(&part.experts, &routing);
        self.branch.for_each(&mut self.cpu.pool, rows, 16, |_, row| row.fill(0.0));
        self.cpu.add_experts(&self.grouped.output, &routing, &mut self.branch);
        self.cpu.norm_in_place(&mut self.branch, rows, &part.experts_out_norm);
        self.cpu.matmul(&self.inner, &part.mlp.down, Output::Store(&mut self.projected));
        self.cpu.add_normed(&self.projected, rows, &part.mlp_out_norm, &mut self.branch);
    }
}
