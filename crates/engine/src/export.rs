//! Handing a request's KV to whoever stores or transfers it.

use crate::store::Export;

/// Which [`Exported`] a request wants.
#[derive(Clone, Copy, Debug, Default)]
pub struct Exports {
    pub reusable: bool,
    pub prompt: bool,
}

pub enum Exported {
    /// KV that other requests could use: a span, or the blocks of the prompt, and later of the reply too.
    Reusable(Export),
    /// What another engine needs to carry on with this very request.
    Prompt(Export),
}
