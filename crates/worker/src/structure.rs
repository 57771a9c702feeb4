//! A request's grammar, or the call that it forces, as the engine's constraint.

use std::fmt;
use std::sync::Arc;

use kvloom_api::{ApiError, Request, Structure};
use kvloom_engine::{Constraint, Progress};
use kvloom_prompt::{Guide, PromptFormat};

pub(crate) fn is_asked(request: &Request) -> bool {
    request.options.structure.is_some() || request.tools.as_ref().is_some_and(|tools| tools.required)
}

/// A forced call takes the place of the reply's own form. A form leaves no way to write a call.
pub(crate) fn compile(prompts: &PromptFormat, request: &mut Request) -> Result<Option<Arc<dyn Constraint>>, ApiError> {
    match &request.tools {
        Some(tools) if tools.required => {
            request.options.structure = Some(Structure { grammar: prompts.calls_only(tools), param: "tools" });
        }
        _ if request.options.structure.is_some() => request.tools = None,
        _ => {}
    }
    let Some(Structure { grammar, param }) = &request.options.structure else { return Ok(None) };
    let guide = prompts.compile(grammar).map_err(|error| ApiError::bad_value(param, error.to_string()))?;
    // The end token is how a grammar ends.
    request.options.stop.ignore_eos = false;
    Ok(Some(Arc::new(Guided(guide))))
}

struct Guided(Guide);

impl fmt::Debug for Guided {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a grammar")
    }
}

impl Constraint for Guided {
    fn start(&self) -> Box<dyn Progress> {
        Box::new(Guided(self.0.fork()))
    }
}

impl Progress for Guided {
    fn restrict(&mut self, logits: &mut [f32]) -> Result<(), String> {
        self.0.restrict(logits)
    }

    fn accept(&mut self, token: u32) {
        self.0.accept(token);
    }

    fn is_complete(&self) -> bool {
        self.0.is_complete()
    }
}
