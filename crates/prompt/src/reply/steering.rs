//! Steers a reply token by token: through its reasoning, within a budget, and then into a grammar. A reply that has
//! none is free, but for the spelling of the calls that it chooses to make.

use std::collections::VecDeque;
use std::sync::Arc;

use super::{Reasoning, ReplyFormat, harmony};
use crate::grammar::Mask;
use crate::{Guide, PromptError, Tokenizer};

/// The bytes of free text that are kept, which is more than any marker has.
const TAIL_BYTES: usize = 64;

/// What a reply may be once it has reasoned. With neither grammar it is free.
#[derive(Default)]
pub struct Forms {
    /// A structured output.
    pub answer: Option<Guide>,
    pub calls: Option<Guide>,
    /// For a free reply that may call tools.
    pub spelling: Option<CallSpelling>,
}

/// The grammar of any call, advanced past the `marker` that starts one.
pub struct CallSpelling {
    pub(crate) marker: &'static str,
    pub(crate) guide: Guide,
}

/// What all the choices of one prompt have in common.
struct Course {
    tokenizer: Arc<Tokenizer>,
    open: &'static str,
    close: &'static str,
    /// What stands before `close` when the budget ends the reasoning, and what must follow `close` in any case.
    before_close: &'static str,
    after_close: &'static str,
    /// Markers of a call that end reasoning too.
    call_openings: Vec<&'static str>,
    /// The tokens with which reasoning would end the reply, or leave it, outside its grammar.
    banned: Vec<u32>,
    budget: usize,
    /// The ways in which the reply can go on after its reasoning.
    answers: Vec<Branch>,
    spelling: Option<CallSpelling>,
}

/// Some exact tokens, and what comes after them.
struct Branch {
    lead: VecDeque<u32>,
    then: Then,
}

enum Then {
    Reasoning,
    Grammar(Box<Guide>),
    Free,
}

enum Stage {
    /// The reply is free, and may yet open reasoning. With its text so far.
    Start(Vec<u8>),
    /// With the tokens that it has taken, and its last bytes.
    Reasoning(usize, Vec<u8>),
    /// Every branch that the tokens so far fit.
    Branches(Vec<Branch>),
    /// With its last bytes.
    Free(Vec<u8>),
    /// A free reply has written a call's marker, which it may only be quoting.
    Marker(Box<Guide>),
    /// It has gone on into the call.
    Call(Box<Guide>),
}

/// Where one reply stands.
pub struct Steering {
    course: Arc<Course>,
    stage: Stage,
}

impl ReplyFormat {
    /// `None` if there is nothing to steer.
    pub(crate) fn steering(
        &self,
        tokenizer: &Arc<Tokenizer>,
        eos_ids: &[u32],
        forms: &Forms,
        reasoning: Reasoning,
        budget: Option<usize>,
    ) -> Option<Steering> {
        let encode = |text: &str| tokenizer.encode(text, false).unwrap_or_default();
        let is_harmony = self.dialect.is_harmony() && reasoning != Reasoning::Never;
        let (open, close, before_close, after_close, header) = match self.thinking {
            _ if is_harmony => (harmony::REASONING_HEADER, harmony::END, "", harmony::START, harmony::ANSWER_HEADER),
            Some(thinking) => (thinking.open, thinking.close, thinking.padding, "", ""),
            None => ("", "", "", "", ""),
        };
        let grammars = [(header, &forms.answer), ("", &forms.calls)].into_iter().filter_map(|(lead, guide)| {
            Some(Branch { lead: encode(lead).into(), then: Then::Grammar(guide.as_ref()?.fork().into()) })
        });
        let mut answers: Vec<_> = grammars.collect();
        let call_openings: Vec<_> = self.dialect.openings().filter(|_| self.dialect.ends_reasoning).collect();
        let mut banned = Vec::new();
        if answers.is_empty() {
            if forms.spelling.is_none() && (budget.is_none() || reasoning == Reasoning::Never) {
                return None;
            }
            // A Harmony reply that was left free could open the reasoning channel again.
            let leads = if is_harmony { vec![header, " to"] } else { vec![""] };
            answers.extend(leads.into_iter().map(|lead| Branch { lead: encode(lead).into(), then: Then::Free }));
        } else {
            let openings = call_openings.iter().filter_map(|open| tokenizer.token_id(open));
            banned.extend(eos_ids.iter().copied().filter(|&id| tokenizer.token_id(close) != Some(id)).chain(openings));
        }
        let (tokenizer, budget) = (tokenizer.clone(), budget.unwrap_or(usize::MAX));
        let spelling =
            forms.spelling.as_ref().map(|spelling| CallSpelling { guide: spelling.guide.fork(), ..*spelling });
        let course = Course {
            tokenizer,
            open,
            close,
            before_close,
            after_close,
            call_openings,
            banned,
            budget,
            answers,
            spelling,
        };
        let stage = match reasoning {
            Reasoning::Begun => course.reasoning(0, Vec::new()),
            Reasoning::Perhaps if course.is_free() => Stage::Start(Vec::new()),
            Reasoning::Never if course.is_free() => Stage::Free(Vec::new()),
            Reasoning::Perhaps | Reasoning::Never => {
                let opening = Branch { lead: course.encode(open).into(), then: Then::Reasoning };
                let opening = Some(opening).filter(|_| reasoning == Reasoning::Perhaps);
                Stage::Branches(course.answers.iter().map(|answer| answer.after(&[])).chain(opening).collect())
            }
        };
        Some(Steering { course: Arc::new(course), stage })
    }
}

impl Branch {
    /// A copy that starts with `lead`.
    fn after(&self, lead: &[u32]) -> Branch {
        let then = match &self.then {
            Then::Reasoning => Then::Reasoning,
            Then::Grammar(guide) => Then::Grammar(guide.fork().into()),
            Then::Free => Then::Free,
        };
        Branch { lead: lead.iter().chain(&self.lead).copied().collect(), then }
    }

    fn allows(&self, token: u32) -> bool {
        match (self.lead.front(), &self.then) {
            (None, Then::Grammar(guide)) => guide.allows(token),
            (next, _) => next == Some(&token),
        }
    }

    /// Its grammar, once the lead has been written.
    fn guide(&mut self) -> Option<&mut Guide> {
        if let (true, Then::Grammar(guide)) = (self.lead.is_empty(), &mut self.then) { Some(guide) } else { None }
    }
}

impl Course {
    fn is_free(&self) -> bool {
        matches!(self.answers[0].then, Then::Free)
    }

    fn encode(&self, text: &str) -> Vec<u32> {
        self.tokenizer.encode(text, false).unwrap_or_default()
    }

    /// The stage after `spent` tokens of reasoning, which end with `tail`.
    fn reasoning(&self, spent: usize, mut tail: Vec<u8>) -> Stage {
        let has = |marker: &str| find(&tail, marker).is_some();
        if self.is_free() && (has(self.close) || self.call_openings.iter().any(|open| has(open))) {
            return self.free(tail);
        } else if has(self.close) {
            return self.answers_after(self.after_close);
        }
        let is_inside_character = tail.utf8_chunks().last().is_some_and(|chunk| !chunk.invalid().is_empty());
        // A character has at most three more bytes.
        if spent >= self.budget.saturating_add(if is_inside_character { 3 } else { 0 }) {
            return self.answers_after(&[self.before_close, self.close, self.after_close].concat());
        }
        tail.drain(..tail.len().saturating_sub(TAIL_BYTES));
        Stage::Reasoning(spent, tail)
    }

    /// The stage after free text that ends with `tail`.
    fn free(&self, mut tail: Vec<u8>) -> Stage {
        tail.drain(..tail.len().saturating_sub(TAIL_BYTES));
        let opened = self.spelling.as_ref().filter(|spelling| tail.ends_with(spelling.marker.as_bytes()));
        opened.map_or(Stage::Free(tail), |spelling| Stage::Marker(spelling.guide.fork().into()))
    }

    /// Models put one or two line ends between their reasoning and their answer, which a grammar must let through.
    fn answers_after(&self, text: &str) -> Stage {
        let (ending, line_end) = (self.encode(text), self.encode("\n"));
        let mut gaps = vec![Vec::new()];
        if !self.is_free() && self.after_close.is_empty() {
            gaps.extend([line_end.repeat(2), line_end, self.encode("\n\n")]);
        }
        let leads: Vec<_> = gaps.iter().map(|gap| [&ending[..], gap].concat()).collect();
        Stage::Branches(leads.iter().flat_map(|lead| self.answers.iter().map(|answer| answer.after(lead))).collect())
    }
}

/// Whether a token after a marker is white space or JSON, rather than prose.
fn starts_call(token: &[u8]) -> bool {
    matches!(token.trim_ascii_start().first(), None | Some(b'{' | b'['))
}

fn find(text: &[u8], marker: &str) -> Option<usize> {
    text.windows(marker.len()).position(|window| window == marker.as_bytes())
}

impl Steering {
    /// For another reply to the same prompt.
    pub fn fork(&self) -> Steering {
        let stage = match &self.stage {
            Stage::Start(text) => Stage::Start(text.clone()),
            Stage::Reasoning(spent, tail) => Stage::Reasoning(*spent, tail.clone()),
            Stage::Branches(branches) => Stage::Branches(branches.iter().map(|branch| branch.after(&[])).collect()),
            Stage::Free(tail) => Stage::Free(tail.clone()),
            Stage::Marker(guide) => Stage::Marker(guide.fork().into()),
            Stage::Call(guide) => Stage::Call(guide.fork().into()),
        };
        Steering { course: self.course.clone(), stage }
    }

    /// Rules out the tokens that cannot come next. Fails if a grammar takes too much work or memory.
    pub fn restrict(&mut self, logits: &mut [f32]) -> Result<(), PromptError> {
        match &mut self.stage {
            Stage::Start(_) | Stage::Free(_) => {}
            Stage::Marker(guide) => _ = guide.next_tokens()?,
            Stage::Call(guide) => guide.restrict(logits)?,
            Stage::Reasoning(..) => {
                for &token in &self.course.banned {
                    logits.get_mut(token as usize).into_iter().for_each(|logit| *logit = f32::NEG_INFINITY);
                }
            }
            Stage::Branches(branches) if branches.is_empty() => {
                return Err(PromptError::Grammar("the sampling settings leave no token that it allows".into()));
            }
            Stage::Branches(branches) => {
                let mut mask = Mask::default();
                for branch in branches {
                    branch.lead.front().into_iter().for_each(|&token| mask.add(token));
                    branch.guide().map(Guide::next_tokens).transpose()?.into_iter().for_each(|next| mask.add_all(next));
                }
                mask.apply(logits);
            }
        }
        Ok(())
    }

    /// The token to take in place of `drawn`, which was drawn from the restricted `logits`.
    pub fn amend(&mut self, drawn: u32, logits: &[f32]) -> u32 {
        match &mut self.stage {
            // Text in the token that ends a marker, as in `>{`, would escape the grammar.
            Stage::Reasoning(_, tail) if !self.course.is_free() => {
                let (close, text) = (self.course.close, [&tail[..], self.course.tokenizer.token_bytes(drawn)].concat());
                let end = find(&text, close).map(|at| at + close.len()).filter(|&end| end < text.len());
                let rest = end.map(|end| self.course.encode(&String::from_utf8_lossy(&text[tail.len()..end])));
                rest.and_then(|tokens| tokens.first().copied()).unwrap_or(drawn)
            }
            Stage::Branches(branches) => {
                let mut fitting = branches.iter_mut().filter(|branch| branch.allows(drawn));
                let only = fitting.next().filter(|_| fitting.next().is_none());
                only.and_then(Branch::guide).map_or(drawn, |guide| guide.amend(drawn, logits))
            }
            Stage::Marker(guide) if starts_call(self.course.tokenizer.token_bytes(drawn)) => {
                let allowed = (0..).zip(logits).filter(|&(token, _)| guide.allows(token));
                let likeliest = allowed.max_by(|a, b| a.1.total_cmp(b.1)).map_or(drawn, |(token, _)| token);
                guide.amend(if guide.allows(drawn) { drawn } else { likeliest }, logits)
            }
            Stage::Call(guide) => guide.amend(drawn, logits),
            _ => drawn,
        }
    }

    /// Takes the token that was chosen after the last [`Self::restrict`].
    pub fn accept(&mut self, token: u32) {
        let course = &self.course;
        let extended = |text: Vec<u8>| [&text[..], course.tokenizer.token_bytes(token)].concat();
        self.stage = match std::mem::replace(&mut self.stage, Stage::Free(Vec::new())) {
            Stage::Start(text) => {
                let text = extended(text).trim_ascii_start().to_vec();
                match text.strip_prefix(course.open.as_bytes()) {
                    Some(rest) => course.reasoning(0, rest.into()),
                    None if course.open.as_bytes().starts_with(&text) => Stage::Start(text),
                    None => course.free(text),
                }
            }
            Stage::Reasoning(spent, tail) => course.reasoning(spent + 1, extended(tail)),
            Stage::Branches(mut branches) => {
                branches.retain(|branch| branch.allows(token));
                for branch in &mut branches {
                    match branch.guide() {
                        Some(guide) => guide.accept(token),
                        None => _ = branch.lead.pop_front(),
                    }
                }
                let mut reached = branches.iter().filter(|branch| branch.lead.is_empty()).map(|branch| &branch.then);
                match reached.rfind(|then| !matches!(then, Then::Grammar(_))) {
                    Some(Then::Reasoning) => course.reasoning(0, Vec::new()),
                    Some(_) => Stage::Free(Vec::new()),
                    None => Stage::Branches(branches),
                }
            }
            Stage::Marker(mut guide) | Stage::Call(mut guide) if guide.allows(token) => {
                guide.accept(token);
                if guide.is_complete() { Stage::Free(Vec::new()) } else { Stage::Call(guide) }
            }
            Stage::Marker(_) | Stage::Call(_) => course.free(extended(Vec::new())),
            Stage::Free(tail) => course.free(extended(tail)),
        };
    }

    /// Whether only an end token can follow.
    pub fn is_complete(&self) -> bool {
        let has_ended = |branch: &Branch| matches!(&branch.then, Then::Grammar(guide) if guide.is_complete());
        matches!(&self.stage, Stage::Branches(branches) if branches.iter().all(has_ended))
    }
}
