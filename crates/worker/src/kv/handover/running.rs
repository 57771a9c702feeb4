//! A request on its way to leaving a [`Record`].

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use axum::http::HeaderMap;
use kvloom_api::Output;
use kvloom_api::kv_routes::PREFIX_HEADER;

use super::Record;
use crate::State;
use crate::plan::Plan;
use crate::submit::engine_request;

pub(super) const MAX_LABEL_BYTES: usize = 1024;

/// Counts as running on its rank until it is dropped, by which time its record is in the ledger.
pub(crate) struct Running {
    state: Arc<State>,
    /// Present for a request with a label, until its first choice ends.
    record: Option<Record>,
}

impl Running {
    /// The router's label for a request. One that is too long, or is not text, is ignored.
    pub(crate) fn label_in(headers: &HeaderMap) -> Option<String> {
        headers.get(PREFIX_HEADER)?.to_str().ok().filter(|label| label.len() <= MAX_LABEL_BYTES).map(Into::into)
    }

    /// Of several prompts and choices, the first is recorded. Hashes the prompt if there is a `label`.
    pub(crate) fn start(state: Arc<State>, plan: &Plan, label: Option<String>) -> Self {
        let record = label.map(|label| {
            state.ledger.has_labels.store(true, SeqCst);
            let (request, info) = (engine_request(&state, plan, &plan.prompts[0], 0), state.engine.info());
            Record::new(Some(label), request.chain(info), request.span_chains(0, info).collect())
        });
        state.ledger.running.fetch_add(1, SeqCst);
        Self { state, record }
    }

    /// Returns the record, if `output` has completed it.
    pub(crate) fn heard(&mut self, output: &Output) -> Option<Arc<Record>> {
        let record = self.record.as_mut().filter(|_| output.index == 0)?;
        output.token_ids.iter().for_each(|&id| record.line.push(id));
        output.finish.as_ref().and_then(|_| self.end())
    }

    fn end(&mut self) -> Option<Arc<Record>> {
        let record = Arc::new(self.record.take()?);
        self.state.ledger.remember(record.clone(), Instant::now());
        Some(record)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // A client that has hung up in the middle of a reply may come back with what it got.
        if self.record.as_ref().is_some_and(|record| record.line.tokens().len() > record.prompt_tokens) {
            self.end();
        }
        self.state.ledger.running.fetch_sub(1, SeqCst);
    }
}
