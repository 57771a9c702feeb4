//! What the access log is told of a request's route.

use kvloom_api::{Notes, PromptEstimate};

use crate::Route;

impl Route {
    /// Notes the decode worker, and the prompt as the worker that computes it is expected to find it.
    pub fn note_in(&self, notes: &mut Notes) {
        let prefix = self.prefill.as_ref().unwrap_or(&self.decode).placement.prefix;
        notes.estimate = Some(PromptEstimate { tokens: prefix.total, cached_tokens: prefix.matched });
        notes.worker = Some(self.decode.member.name().to_owned());
    }
}
