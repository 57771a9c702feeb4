//! One greedy reply, and how far it strays from another.

use std::time::{Duration, Instant};

use serde::Deserialize;
use serde_json::Value;

use crate::{Chunk, Client};

#[derive(Default)]
pub(super) struct Reply {
    pub(super) text: String,
    pub(super) first_token: Duration,
    /// The share of the prompt.
    pub(super) repaired: f64,
    steps: Vec<Step>,
}

#[derive(Deserialize)]
struct Step {
    bytes: Vec<u8>,
    top_logprobs: Vec<Candidate>,
}

#[derive(Deserialize)]
struct Candidate {
    bytes: Vec<u8>,
    logprob: f64,
}

impl Reply {
    pub(super) async fn fetch(client: &Client, path: &str, body: &Value) -> anyhow::Result<Reply> {
        let (began, mut reply) = (Instant::now(), Reply::default());
        let mut chunks = client.stream(path, body).await?;
        while let Some(Chunk { json: chunk, has_output }) = chunks.next().await? {
            if has_output && reply.first_token.is_zero() {
                reply.first_token = began.elapsed();
            }
            let (choice, usage) = (&chunk["choices"][0], &chunk["usage"]);
            reply.text += choice["delta"]["content"].as_str().unwrap_or_default();
            reply.steps.extend(Option::<Vec<Step>>::deserialize(&choice["logprobs"]["content"])?.into_iter().flatten());
            let repaired = usage["prompt_tokens_details"]["recomputed_tokens"].as_f64();
            reply.repaired = repaired.zip(usage["prompt_tokens"].as_f64()).map_or(0.0, |(part, all)| part / all);
        }
        Ok(reply)
    }

    /// Mean KL(`exact` ‖ this) in nats, over the steps at which both replies have said the same so far.
    pub(super) fn divergence_from(&self, exact: &Reply) -> f64 {
        let pairs = || exact.steps.iter().zip(&self.steps);
        let agreed = pairs().take_while(|(exact, own)| exact.bytes == own.bytes).count();
        let steps: Vec<_> = pairs().take(agreed + 1).map(|(exact, own)| own.divergence_from(exact)).collect();
        steps.iter().sum::<f64>() / steps.len().max(1) as f64
    }
}

impl Step {
    /// Tokens that are not among the likeliest of both count as one, which makes this a lower bound.
    fn divergence_from(&self, exact: &Step) -> f64 {
        let own = |wanted: &Candidate| self.top_logprobs.iter().find(|candidate| candidate.bytes == wanted.bytes);
        let shared =
            exact.top_logprobs.iter().filter_map(|exact| Some((exact.logprob.exp(), own(exact)?.logprob.exp())));
        let rest = shared.clone().fold((1.0, 1.0), |(p, q), (dp, dq)| (p - dp, q - dq));
        shared.chain([rest]).filter(|&(p, q)| p > 0.0 && q > 0.0).map(|(p, q)| p * (p / q).ln()).sum()
    }
}
