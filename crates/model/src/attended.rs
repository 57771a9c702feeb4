//! Where a question looks, layer by layer.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use kvloom_kernels::Received;

/// For each layer, the attention that each token of a context receives from the tokens that follow it.
#[derive(Debug)]
pub struct Attended {
    context: usize,
    layers: Mutex<BTreeMap<usize, Arc<Received>>>,
}

impl Attended {
    /// For the first `context` tokens of a sequence.
    pub fn new(context: usize) -> Self {
        Self { context, layers: Mutex::default() }
    }

    pub fn context(&self) -> usize {
        self.context
    }

    /// What a back end adds that layer's weights to.
    pub fn layer(&self, index: usize) -> Arc<Received> {
        let mut layers = self.layers.lock().unwrap_or_else(PoisonError::into_inner);
        layers.entry(index).or_insert_with(|| Arc::new(Received::new(self.context))).clone()
    }

    /// For each layer in order, each token's share of that layer's attention.
    pub fn into_shares(self) -> Vec<Vec<f32>> {
        let layers = self.layers.into_inner().unwrap_or_else(PoisonError::into_inner);
        layers.into_values().map(|received| received.shares()).collect()
    }
}
