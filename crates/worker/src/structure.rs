//! A request's grammars and its budget for reasoning, as the engine's constraint.

use std::fmt;
use std::sync::{Arc, OnceLock};

use axum::http::StatusCode;
use kvloom_api::{ApiError, Request, Structure};
use kvloom_engine::{Constraint, Progress};
use kvloom_prompt::{Forms, PromptError, PromptFormat, Reasoning, Steering};

/// Whether planning it may compile a grammar.
pub(crate) fn needs_compiling(request: &Request) -> bool {
    request.options.structure.is_some() || request.tools.is_some()
}

fn is_asked(request: &Request) -> bool {
    request.options.structure.is_some() || request.tools.as_ref().is_some_and(|tools| tools.required)
}

/// A request's compiled grammars.
pub(crate) struct Grammars {
    forms: Forms,
    /// The field that asked for them.
    param: &'static str,
    pub(crate) fault: Fault,
}

/// Set when a grammar has ended a generation. All choices of a request share it.
pub(crate) type Fault = Arc<OnceLock<ApiError>>;

impl Grammars {
    /// A forced call takes the place of the reply's own form. With a form and tools, the reply is the one or a call.
    pub(crate) fn compile(prompts: &PromptFormat, request: &mut Request) -> Result<Grammars, ApiError> {
        let mut forms = Forms::default();
        if let Some(tools) = request.tools.as_ref().filter(|_| is_asked(request)) {
            let (grammar, guide) = prompts.compile_calls(tools).map_err(|error| refusal("tools", &error))?;
            forms.calls = Some(guide);
            if tools.required {
                request.options.structure = Some(Structure { grammar, param: "tools" });
            }
        }
        if let Some(tools) = request.tools.as_ref().filter(|_| !is_asked(request)) {
            forms.spelling = prompts.compile_spelling(tools).map_err(|error| refusal("tools", &error))?;
        }
        let is_forced = request.tools.as_ref().is_some_and(|tools| tools.required);
        if let Some(Structure { grammar, param }) = request.options.structure.as_ref().filter(|_| !is_forced) {
            forms.answer = Some(prompts.compile(grammar).map_err(|error| refusal(param, &error))?);
        }
        // The end token is how a grammar ends.
        request.options.stop.ignore_eos &= !is_asked(request);
        let param = request.options.structure.as_ref().map_or("tools", |structure| structure.param);
        Ok(Grammars { forms, param, fault: Fault::default() })
    }

    /// For a reply that may take `budget` tokens to reason.
    pub(crate) fn constraint(
        &self,
        prompts: &PromptFormat,
        reasoning: Reasoning,
        budget: Option<usize>,
    ) -> Option<Arc<dyn Constraint>> {
        let steering = prompts.steering(&self.forms, reasoning, budget)?;
        Some(Arc::new(Guided { steering, param: self.param, fault: self.fault.clone() }))
    }
}

/// Never a 5xx, which would tell a router that the worker is at fault.
fn refusal(param: &str, error: &PromptError) -> ApiError {
    match error {
        PromptError::GrammarsFull => ApiError::new(StatusCode::TOO_MANY_REQUESTS, error.to_string()),
        _ => ApiError::bad_value(param, error.to_string()),
    }
}

/// A prompt's constraint, or one choice's place in it.
struct Guided {
    steering: Steering,
    param: &'static str,
    fault: Fault,
}

impl fmt::Debug for Guided {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a grammar")
    }
}

impl Constraint for Guided {
    fn start(&self) -> Box<dyn Progress> {
        Box::new(Guided { steering: self.steering.fork(), param: self.param, fault: self.fault.clone() })
    }
}

impl Progress for Guided {
    fn restrict(&mut self, logits: &mut [f32]) -> Result<(), String> {
        self.steering
            .restrict(logits)
            .map_err(|error| self.fault.get_or_init(|| refusal(self.param, &error)).to_string())
    }

    fn amend(&mut self, drawn: u32, logits: &[f32]) -> u32 {
        self.steering.amend(drawn, logits)
    }

    fn accept(&mut self, token: u32) {
        self.steering.accept(token);
    }

    fn is_complete(&self) -> bool {
        self.steering.is_complete()
    }
}
