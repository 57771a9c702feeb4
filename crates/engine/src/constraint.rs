//! Limits on which token may come next, such as a grammar's.

use std::fmt::Debug;

pub trait Constraint: Debug + Send + Sync {
    /// One for each sequence.
    fn start(&self) -> Box<dyn Progress>;
}

/// Where one sequence stands in its constraint.
pub trait Progress: Send {
    /// Sets to −∞ the logits of the tokens that cannot come next, and never all. An error ends the generation.
    fn restrict(&mut self, logits: &mut [f32]) -> Result<(), String>;
    /// The token to take in place of `drawn`, which was drawn from these restricted `logits`.
    fn amend(&mut self, drawn: u32, _logits: &[f32]) -> u32 {
        drawn
    }
    fn accept(&mut self, token: u32);
    /// Whether only a stop token can follow.
    fn is_complete(&self) -> bool;
}
