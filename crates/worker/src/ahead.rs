//! Working ahead: after a reply that will come back in other tokens, the engine is told the next prompt's start.

use std::sync::Arc;

use kvloom_api::{Conversation, Header, KvReuse, Output, Request};
use kvloom_engine::{Engine, Exported, Exports, SubmitError};
use serde_json::Value;
use tokio::sync::mpsc::UnboundedReceiver;

use crate::kv::Record;
use crate::lanes::Work;
use crate::plan::Plan;
use crate::{State, exchange, kv, submit};

/// The most text in a conversation that is kept until its reply ends. It is over a million tokens.
const MOST_BYTES: usize = 4 << 20;

/// Whether the reply to `request` may come back as the next message of `conversation`.
///
/// Of several choices, nobody knows which will. A reply of one token is a probe, or the prefill leg of a split request.
/// The tokens of an image cannot be worked out from text.
pub(crate) fn may_go_on(request: &Request, conversation: &Conversation) -> bool {
    request.options.n == 1
        && request.options.max_tokens.is_none_or(|max| max.count > 1)
        && conversation.images.is_empty()
        && (conversation.add_generation_prompt || conversation.continue_final_message)
        && text_bytes(conversation) <= MOST_BYTES
}

fn text_bytes(conversation: &Conversation) -> usize {
    fn of(value: &Value) -> usize {
        match value {
            Value::String(text) => text.len(),
            Value::Array(items) => items.iter().map(of).sum(),
            Value::Object(members) => members.values().map(of).sum(),
            _ => size_of::<Value>(),
        }
    }
    conversation.messages.iter().chain([&conversation.variables]).flat_map(|fields| fields.values()).map(of).sum()
}

/// Has the prompt of `request` computed in idle time, and then stored on disk.
pub(crate) fn start(state: &Arc<State>, request: kvloom_engine::Request) {
    start_as(Engine::work_ahead, state, request);
}

/// As [`start`], for a document as a span.
pub(crate) fn warm(state: &Arc<State>, tokens: Vec<u32>, salt: Option<String>) {
    start_as(Engine::warm_span, state, kvloom_engine::Request { prompt: tokens, salt, ..Default::default() });
}

type IdleWork = fn(&Engine, kvloom_engine::Request) -> Result<Option<UnboundedReceiver<Exported>>, SubmitError>;

fn start_as(start: IdleWork, state: &Arc<State>, request: kvloom_engine::Request) {
    let exports = Exports { reusable: state.options.disk.is_some(), prompt: false };
    if let Ok(Some(exports)) = start(&state.engine, kvloom_engine::Request { exports, ..request }) {
        kv::Keeper::start(state, vec![(exports, 0)], None);
    }
}

/// A conversation, and its reply so far.
pub(crate) struct Turn {
    state: Arc<State>,
    header: Header,
    history: Conversation,
    prompt: Arc<[u32]>,
    salt: Option<String>,
    add_special_tokens: bool,
    kv_reuse: KvReuse,
    reply: Output,
    /// The engine's count when the turn began. After a later reset, nothing is computed ahead.
    cache_resets: u64,
}

impl Turn {
    pub(crate) fn take_from(plan: &mut Plan, state: &Arc<State>, header: &Header) -> Option<Turn> {
        let prompt = &mut plan.prompts[0];
        Some(Turn {
            history: prompt.history.take()?,
            state: state.clone(),
            header: header.clone(),
            prompt: prompt.info.token_ids.clone(),
            salt: plan.request.options.cache_salt.clone(),
            add_special_tokens: plan.request.add_special_tokens,
            kv_reuse: plan.request.kv_reuse,
            reply: Output::default(),
            cache_resets: state.engine.stats().cache_resets,
        })
    }

    pub(crate) fn heard(&mut self, Output { reasoning, text, calls, token_ids, .. }: &Output) {
        let (reasoning, text, calls, token_ids) = (reasoning.clone(), text.clone(), calls.clone(), token_ids.clone());
        self.reply.append(Output { reasoning, text, calls, token_ids, ..Output::default() });
    }

    /// The reply has ended. Returns at once, and whatever fails from here on costs the next turn a recompute.
    /// The turn's `record`, if it has one, is told what is being computed.
    pub(crate) fn work_ahead(self, record: Option<Arc<Record>>) {
        tokio::spawn(async move {
            let (state, work) = (self.state.clone(), Work { body_bytes: text_bytes(&self.history), is_slow: true });
            let cache_resets = self.cache_resets;
            let permit = work.wait_for_turn().await;
            let requests = exchange::run(true, move || self.rewritten_prompts()).await.unwrap_or_default();
            drop(permit);
            if state.engine.stats().cache_resets != cache_resets {
                return;
            }
            record.iter().for_each(|record| record.expect(&requests, state.engine.info()));
            requests.into_iter().for_each(|request| start(&state, request));
        });
    }

    /// The likely next prompts that leave the blocks which this turn has computed.
    fn rewritten_prompts(mut self) -> Vec<kvloom_engine::Request> {
        self.state.options.auto_spans.iter().for_each(|auto| auto.mark(&mut self.history));
        let (prompts, block_size) = (&self.state.prompts, self.state.engine.info().block_size);
        let mut computed = [&self.prompt[..], &self.reply.token_ids].concat();
        // The last token has no KV.
        computed.truncate(computed.len().saturating_sub(1) / block_size * block_size);
        let texts = prompts.next_prompts(&self.history, &self.reply, |call| self.header.call_id(0, call));
        let tokens =
            texts.iter().filter_map(|text| prompts.tokenizer().encode_marked(text, self.add_special_tokens).ok());
        let request = |(prompt, spans): (Vec<u32>, Vec<_>)| kvloom_engine::Request {
            spans: submit::spans(&self.state, &prompt, &spans, self.kv_reuse),
            prompt,
            salt: self.salt.clone(),
            ..Default::default()
        };
        tokens.filter(|(prompt, _)| !prompt.starts_with(&computed)).map(request).collect()
    }
}
