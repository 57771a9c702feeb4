//! A request's grammar, or the call that it forces, as the engine's constraint.

use std::fmt;
use std::sync::{Arc, OnceLock};

use axum::http::StatusCode;
use kvloom_api::{ApiError, Request, Structure};
use kvloom_engine::{Constraint, Progress};
use kvloom_prompt::{Guide, PromptError, PromptFormat};

pub(crate) fn is_asked(request: &Request) -> bool {
    request.options.structure.is_some() || request.tools.as_ref().is_some_and(|tools| tools.required)
}

/// A forced call takes the place of the reply's own form. A form leaves no way to write a call.
pub(crate) fn compile(prompts: &PromptFormat, request: &mut Request) -> Result<Option<Arc<Guided>>, ApiError> {
    match &request.tools {
        Some(tools) if tools.required => {
            let grammar = prompts.calls_only(tools).map_err(|error| refusal("tools", &error))?;
            request.options.structure = Some(Structure { grammar, param: "tools" });
        }
        _ if request.options.structure.is_some() => request.tools = None,
        _ => {}
    }
    let Some(Structure { grammar, param }) = &request.options.structure else { return Ok(None) };
    let guide = prompts.compile(grammar).map_err(|error| refusal(param, &error))?;
    // The end token is how a grammar ends.
    request.options.stop.ignore_eos = false;
    Ok(Some(Arc::new(Guided { guide, param, fault: Arc::default() })))
}

/// Never a 5xx, which would tell a router that the worker is at fault.
fn refusal(param: &str, error: &PromptError) -> ApiError {
    match error {
        PromptError::GrammarsFull => ApiError::new(StatusCode::TOO_MANY_REQUESTS, error.to_string()),
        _ => ApiError::bad_value(param, error.to_string()),
    }
}

/// A request's grammar, or one choice's place in it.
pub(crate) struct Guided {
    guide: Guide,
    /// The field that asked for it.
    param: &'static str,
    fault: Fault,
}

/// Set when a grammar has ended a generation. All choices of a request share it.
pub(crate) type Fault = Arc<OnceLock<ApiError>>;

impl Guided {
    pub(crate) fn fault(&self) -> Fault {
        self.fault.clone()
    }
}

impl fmt::Debug for Guided {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a grammar")
    }
}

impl Constraint for Guided {
    fn start(&self) -> Box<dyn Progress> {
        Box::new(Guided { guide: self.guide.fork(), param: self.param, fault: self.fault() })
    }
}

impl Progress for Guided {
    fn restrict(&mut self, logits: &mut [f32]) -> Result<(), String> {
        self.guide.restrict(logits).map_err(|error| self.fault.get_or_init(|| refusal(self.param, &error)).to_string())
    }

    fn accept(&mut self, token: u32) {
        self.guide.accept(token);
    }

    fn is_complete(&self) -> bool {
        self.guide.is_complete()
    }
}
