//! The one generation path: prompt tokens in, text deltas out. It knows no API.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream, SelectAll};
use kvloom_api::{ApiError, Finish, Generated, Header, Output, Usage};
use kvloom_engine::{Exports, Request};
use serde_json::{Map, Value};

use crate::State;
use crate::ahead::Turn;
use crate::choice::{Choice, TextRules};
use crate::kv::{Keeper, Keeping, Offer, Running};
use crate::plan::Plan;
use crate::ranks::Seat;
use crate::submit::{engine_request, refusal};

/// When and where a request came in.
#[derive(Clone, Copy)]
pub(crate) struct Arrival {
    pub(crate) time: Instant,
    pub(crate) reached_at: Option<IpAddr>,
    /// Set if the request is traced.
    pub(crate) trace: Option<kvloom_trace::Parent>,
}

/// Every choice of one request. Dropping it stops them all.
pub(crate) struct Job {
    outputs: BoxStream<'static, Result<Output, ApiError>>,
    /// The latest of each choice.
    usages: Vec<Usage>,
    n: usize,
    /// Present in the decode leg of a split request.
    offer: Option<Offer>,
    keeper: Option<Keeper>,
    seat: Option<Seat>,
    running: Option<Running>,
    turn: Option<Turn>,
    kv_transfer_params: Option<Map<String, Value>>,
}

impl Job {
    pub(crate) fn start(state: &Arc<State>, plan: Plan, arrival: Arrival) -> Result<Job, ApiError> {
        let (options, keeping) = (&plan.request.options, Keeping::of(state, &plan));
        let requests = plan.slots().map(|slot| Request {
            exports: if slot.choice == 0 { keeping.exports(slot.prompt_index) } else { Exports::default() },
            ..engine_request(state, &plan, slot.prompt, slot.choice)
        });
        let generations = state.engine.submit(requests.collect());
        let generations = generations.map_err(|error| refusal(error, plan.request.prompt_param))?;
        let rules = Arc::new(TextRules::new(state.prompts.clone(), &plan));
        let (mut choices, mut exports) = (SelectAll::new(), Vec::new());
        for (slot, mut generation) in plan.slots().zip(generations) {
            let tokens = slot.prompt.info.token_ids.len();
            exports.extend(generation.take_exports().map(|export| (export, tokens)));
            let timeline = state.metrics.track(arrival.time, tokens, slot.prompt.max_tokens, options.n);
            let timeline = timeline.traced(arrival.trace.filter(|_| slot.index == 0));
            choices.push(Choice::new(slot.index, slot.prompt, generation, rules.clone(), timeline));
        }
        Ok(Job { keeper: Keeper::start(state, exports, arrival.reached_at), ..Job::new(&plan, choices.boxed()) })
    }

    /// As [`Self::start`], for a reply named by `header`, after which the conversation's next turn is prepared.
    pub(crate) fn start_turn(
        state: &Arc<State>,
        mut plan: Plan,
        arrival: Arrival,
        header: &Header,
    ) -> Result<Job, ApiError> {
        let turn = Turn::take_from(&mut plan, state, header);
        Ok(Job { turn, ..Job::start(state, plan, arrival)? })
    }

    /// The job counts on its rank until it ends.
    pub(crate) fn seated(self, seat: Seat) -> Job {
        Job { seat: Some(seat), ..self }
    }

    /// The job leaves a record of its KV for a handover.
    pub(crate) fn recorded(self, running: Running) -> Job {
        Job { running: Some(running), ..self }
    }

    /// Ends each choice at once, with no tokens.
    pub(crate) fn ended(plan: Plan, finish: Finish) -> Job {
        let outputs = plan.slots().map(|slot| Output {
            index: slot.index,
            prompt: Some(slot.prompt.info.clone()),
            finish: Some(finish.clone()),
            usage: Usage { prompt_tokens: slot.prompt.info.token_ids.len(), ..Usage::default() },
            ..Output::default()
        });
        Job::new(&plan, stream::iter(outputs.map(Ok).collect::<Vec<_>>()).boxed())
    }

    fn new(plan: &Plan, outputs: BoxStream<'static, Result<Output, ApiError>>) -> Job {
        let n = plan.request.options.n;
        Job {
            outputs,
            usages: vec![Usage::default(); plan.prompts.len() * n],
            n,
            offer: Offer::of(&plan.request),
            keeper: None,
            seat: None,
            running: None,
            turn: None,
            kv_transfer_params: None,
        }
    }

    /// The next token of any choice, or `None` once all have finished.
    pub(crate) async fn next(&mut self) -> Result<Option<Output>, ApiError> {
        let Some(mut output) = self.outputs.next().await.transpose()? else {
            self.seat = None;
            if let Some(keeper) = self.keeper.take() {
                self.kv_transfer_params = keeper.finish(self.usage()).await;
            }
            self.running = None;
            return Ok(None);
        };
        self.seat.iter_mut().for_each(|seat| seat.heard(&output));
        self.turn.iter_mut().for_each(|turn| turn.heard(&output));
        let record = self.running.as_mut().and_then(|running| running.heard(&output));
        // A client may hang up as soon as it has seen the finish.
        if let Some(turn) = self.turn.take_if(|_| output.finish.is_some()) {
            turn.work_ahead(record);
        }
        self.usages[output.index] = output.usage;
        output.usage = self.with_prefill_leg(output.usage);
        Ok(Some(output))
    }

    /// Runs to the end.
    pub(crate) async fn collect(mut self) -> Result<Generated, ApiError> {
        let mut choices: Vec<Output> = self.usages.iter().map(|_| Output::default()).collect();
        while let Some(output) = self.next().await? {
            choices[output.index].append(output);
        }
        Ok(Generated { choices, usage: self.usage(), kv_transfer_params: self.kv_transfer_params })
    }

    /// A prompt counts once, as its first choice saw it: the others reuse its blocks, which is no cache hit.
    pub(crate) fn usage(&self) -> Usage {
        let firsts = || self.usages.iter().step_by(self.n);
        self.with_prefill_leg(Usage {
            prompt_tokens: firsts().map(|usage| usage.prompt_tokens).sum(),
            cached_tokens: firsts().map(|usage| usage.cached_tokens).sum(),
            recomputed_tokens: firsts().map(|usage| usage.recomputed_tokens).sum(),
            completion_tokens: self.usages.iter().map(|usage| usage.completion_tokens).sum(),
        })
    }

    fn with_prefill_leg(&self, usage: Usage) -> Usage {
        self.offer.as_ref().map_or(usage, |offer| offer.amend(usage))
    }
}
