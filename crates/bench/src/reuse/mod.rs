//! What each repair policy gains and costs on a user's own cases.

mod reply;
mod report;

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Context, ensure};
use kvloom_api::{ApiType, ReusePolicy, Warm, limits};
use serde::Deserialize;
use serde_json::{Value, json};

use self::reply::Reply;
pub use self::report::Report;
use self::report::Trial;
use crate::{Client, json_lines, progress};

#[derive(Deserialize)]
pub struct Case {
    system: Option<String>,
    documents: Vec<String>,
    /// The questions and answers of the conversation so far. The documents came with the first.
    #[serde(default)]
    earlier: Vec<[String; 2]>,
    question: String,
    /// A reply is right if it holds one of these, in any case. With none, the case does not count for accuracy.
    #[serde(default)]
    answers: Vec<String>,
}

impl Case {
    pub fn read_all(path: &Path) -> anyhow::Result<Vec<Case>> {
        json_lines::read(path, &["system", "answers", "earlier"], |case: Case| {
            ensure!(
                case.answers.iter().all(|answer| !answer.trim().is_empty()),
                "`answers` has an empty answer, which every reply would match"
            );
            Ok(case)
        })
    }

    fn spans(&self) -> Vec<String> {
        self.documents.iter().map(|document| format!("{document}\n\n")).collect()
    }

    fn first_turn(&self) -> (&[String], &str) {
        (&self.documents, self.earlier.first().map_or(&self.question, |[asked, _]| asked))
    }

    fn messages(&self) -> Vec<Value> {
        let spans = self.spans().into_iter().map(|text| json!({"type": "text", "text": text, "span": true}));
        let mut messages = Vec::from_iter(self.system.iter().map(|text| json!({"role": "system", "content": text})));
        let (mut parts, turns) =
            (Vec::from_iter(spans), self.earlier.iter().map(|[asked, answer]| (asked, Some(answer))));
        for (question, answer) in turns.chain([(&self.question, None)]) {
            parts.push(json!({"type": "text", "text": format!("Question: {question}")}));
            messages.push(json!({"role": "user", "content": std::mem::take(&mut parts)}));
            messages.extend(answer.map(|answer| json!({"role": "assistant", "content": answer})));
        }
        messages
    }

    fn is_right(&self, reply: &str) -> Option<bool> {
        let found = self.answers.iter().any(|answer| reply.to_lowercase().contains(&answer.to_lowercase()));
        (!self.answers.is_empty()).then_some(found)
    }
}

pub struct Comparison {
    pub client: Client,
    pub model: String,
    /// Each is compared with `exact`, which need not be listed.
    pub policies: Vec<ReusePolicy>,
    pub ratio: f64,
    pub max_tokens: u32,
}

impl Comparison {
    /// Sends one request at a time, each case's documents warm.
    pub async fn run(&self, cases: &[Case]) -> anyhow::Result<Report> {
        let others = ReusePolicy::ALL.into_iter().filter(|policy| *policy != ReusePolicy::Exact);
        let policies: Vec<_> =
            [ReusePolicy::Exact].into_iter().chain(others.filter(|policy| self.policies.contains(policy))).collect();
        let (mut trials, progress) = (Vec::new(), progress::bar("cases".into(), cases.len()));
        let (mut salt, mut first_turns) = (fresh_salt(), HashSet::new());
        for (index, case) in cases.iter().enumerate() {
            // A case that starts as an earlier one did would find that turn repaired already.
            if !first_turns.insert(case.first_turn()) {
                (salt, first_turns) = (fresh_salt(), HashSet::from([case.first_turn()]));
            }
            let tried = self.try_case(case, &policies, &salt).await;
            trials.extend(tried.with_context(|| format!("case {}", index + 1))?);
            progress.inc(1);
        }
        Ok(Report::new(&policies, &trials))
    }

    /// Cases share `salt`, so a document that several have is warmed once.
    async fn try_case(&self, case: &Case, policies: &[ReusePolicy], salt: &str) -> anyhow::Result<Vec<Trial>> {
        if !case.documents.is_empty() {
            self.client
                .post(Warm::PATH, &json!({"model": self.model, "spans": case.spans(), "cache_salt": salt}))
                .await?;
        }
        let mut replies = Vec::new();
        for policy in policies {
            // With a salt of its own, `exact` finds no prefix that an earlier case left.
            let salt = if *policy == ReusePolicy::Exact { fresh_salt() } else { salt.to_owned() };
            let body = json!({
                "model": self.model, "messages": case.messages(), "cache_salt": salt,
                "kv_reuse": {"policy": policy, "ratio": self.ratio},
                "temperature": 0, "max_tokens": self.max_tokens, "logprobs": true, "top_logprobs": limits::TOP_LOGPROBS,
                "stream": true, "stream_options": {"include_usage": true},
            });
            replies.push(Reply::fetch(&self.client, ApiType::Chat.path(), &body).await?);
        }
        let trial = |(&policy, reply): (&ReusePolicy, &Reply)| Trial {
            policy,
            right: case.is_right(&reply.text),
            exact_is_right: case.is_right(&replies[0].text),
            same: reply.text == replies[0].text,
            divergence: reply.divergence_from(&replies[0]),
            repaired: reply.repaired,
            first_token: reply.first_token,
        };
        Ok(policies.iter().zip(&replies).map(trial).collect())
    }
}

fn fresh_salt() -> String {
    format!("{:032x}", fastrand::u128(..))
}
