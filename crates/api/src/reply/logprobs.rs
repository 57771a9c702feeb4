//! The wire shapes of logprobs: chat's, completions', generate's and vLLM's `prompt_logprobs`.

use std::borrow::Cow;
use std::iter::once;

use indexmap::IndexMap;
use serde::Serialize;

use crate::{Candidate, PromptInfo, Scored};

/// How a reply spells a token.
#[derive(Clone, Copy)]
pub(crate) enum TokenStyle {
    Text,
    Id,
}

impl TokenStyle {
    fn spell(self, id: u32, bytes: &[u8]) -> Cow<'_, str> {
        match self {
            TokenStyle::Text => String::from_utf8_lossy(bytes),
            TokenStyle::Id => format!("token_id:{id}").into(),
        }
    }
}

impl Candidate {
    /// JSON has no infinity; this floor is OpenAI's.
    fn wire_logprob(&self) -> f64 {
        f64::from(self.logprob).max(-9999.0)
    }
}

impl Scored {
    /// The token itself, then the `count` likeliest, which may include it again.
    fn with_alternatives(&self, count: usize) -> impl Iterator<Item = &Candidate> {
        once(&self.token).chain(self.top.iter().take(count))
    }
}

#[derive(Serialize)]
pub(crate) struct ChatLogprobs<'a> {
    pub(crate) content: Vec<ChatToken<'a>>,
}

#[derive(Serialize)]
pub(crate) struct ChatToken<'a> {
    token: Cow<'a, str>,
    logprob: f64,
    bytes: &'a [u8],
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Vec<ChatToken<'a>>>,
}

impl<'a> ChatLogprobs<'a> {
    pub(crate) fn new(positions: &'a [Scored], style: TokenStyle) -> Self {
        let entry = |token: &'a Candidate, top_logprobs| ChatToken {
            token: style.spell(token.id, &token.bytes),
            logprob: token.wire_logprob(),
            bytes: &token.bytes,
            top_logprobs,
        };
        let top = |scored: &'a Scored| scored.top.iter().map(|token| entry(token, None)).collect();
        ChatLogprobs { content: positions.iter().map(|scored| entry(&scored.token, Some(top(scored)))).collect() }
    }
}

#[derive(Serialize)]
pub(crate) struct CompletionLogprobs<'a> {
    text_offset: Vec<usize>,
    token_logprobs: Vec<Option<f64>>,
    tokens: Vec<Cow<'a, str>>,
    top_logprobs: Vec<Option<IndexMap<Cow<'a, str>, f64>>>,
}

impl<'a> CompletionLogprobs<'a> {
    /// `offset` is the number of characters in the choice's earlier tokens, and is advanced past these.
    pub(crate) fn new(
        echoed: Option<&'a PromptInfo>,
        generated: &'a [Scored],
        count: usize,
        style: TokenStyle,
        offset: &mut usize,
    ) -> Self {
        let mut table = Self { text_offset: vec![], token_logprobs: vec![], tokens: vec![], top_logprobs: vec![] };
        let mut push = |token: Cow<'a, str>, logprob, top| {
            table.text_offset.push(*offset);
            *offset += token.chars().count();
            table.tokens.push(token);
            table.token_logprobs.push(logprob);
            table.top_logprobs.push(top);
        };
        if let Some(prompt) = echoed
            && let Some(&first) = prompt.token_ids.first()
        {
            push(style.spell(first, &prompt.first_token), None, None);
        }
        for scored in echoed.iter().flat_map(|prompt| &prompt.logprobs).chain(generated) {
            let mut top = IndexMap::new();
            for token in scored.with_alternatives(count) {
                // Fragments of different characters are spelled alike; the first keeps the name.
                top.entry(style.spell(token.id, &token.bytes)).or_insert(token.wire_logprob());
            }
            push(style.spell(scored.token.id, &scored.token.bytes), Some(scored.token.wire_logprob()), Some(top));
        }
        table
    }
}

#[derive(Serialize)]
pub(crate) struct IdLogprobs {
    content: Vec<IdToken>,
}

#[derive(Serialize)]
struct IdToken {
    token_id: u32,
    logprob: f64,
    rank: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Vec<IdToken>>,
}

impl IdLogprobs {
    /// As in vLLM, the sampled token always comes first among the `count` alternatives.
    pub(crate) fn new(positions: &[Scored], count: usize) -> Self {
        let entry = |token: &Candidate, top_logprobs| IdToken {
            token_id: token.id,
            logprob: token.wire_logprob(),
            rank: token.rank,
            top_logprobs,
        };
        let top = |scored: &Scored| {
            let others = scored.top.iter().filter(|token| token.id != scored.token.id);
            once(&scored.token).chain(others).take(count.max(1)).map(|token| entry(token, None)).collect()
        };
        IdLogprobs { content: positions.iter().map(|scored| entry(&scored.token, Some(top(scored)))).collect() }
    }
}

/// For each prompt token, a map from token id to its score; null for the first.
#[derive(Serialize)]
pub(crate) struct PromptLogprobs<'a>(Vec<Option<IndexMap<u32, PromptToken<'a>>>>);

#[derive(Serialize)]
struct PromptToken<'a> {
    logprob: f64,
    rank: u32,
    decoded_token: Cow<'a, str>,
}

impl<'a> PromptLogprobs<'a> {
    pub(crate) fn new(prompt: &'a PromptInfo, count: usize) -> Self {
        let entry = |token: &'a Candidate| {
            let decoded_token = TokenStyle::Text.spell(token.id, &token.bytes);
            (token.id, PromptToken { logprob: token.wire_logprob(), rank: token.rank, decoded_token })
        };
        let rows = prompt.logprobs.iter().map(|scored| Some(scored.with_alternatives(count).map(entry).collect()));
        PromptLogprobs(once(None).chain(rows).collect())
    }
}
