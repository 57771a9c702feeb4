//! InferenceModelRewrite: a request goes to another model than it names, and its reply has the client's name again.

use std::collections::HashMap;

use bytes::Bytes;
use kvloom_api::sse::Splitter;
use memchr::memmem;
use serde::Deserialize;
use serde_json::Value;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Rule {
    matches: Vec<Match>,
    targets: Vec<Target>,
}

#[derive(Clone, Debug, Deserialize)]
struct Match {
    model: Exact,
}

#[derive(Clone, Debug, Deserialize)]
struct Exact {
    value: String,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Target {
    model_rewrite: String,
    #[serde(default)]
    weight: u32,
}

/// The rewrites, by the model that a rule matches, or `None` for a rule that matches any.
#[derive(Debug, Default, PartialEq)]
pub struct Rewrites(HashMap<Option<String>, Vec<Target>>);

impl Rewrites {
    /// An earlier rule wins.
    pub(super) fn new(rules: impl Iterator<Item = Rule>) -> Self {
        let mut table = HashMap::new();
        for Rule { matches, targets } in rules.filter(|rule| !rule.targets.is_empty()) {
            let any = matches.is_empty().then_some(None);
            for model in matches.into_iter().map(|one| Some(one.model.value)).chain(any) {
                table.entry(model).or_insert_with(|| targets.clone());
            }
        }
        Self(table)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Draws a model's target by weight, or evenly if no target has any.
    pub fn draw(&self, model: &str) -> Option<&str> {
        let targets = self.0.get(&Some(model.to_owned())).or_else(|| self.0.get(&None))?;
        let total: u64 = targets.iter().map(|target| u64::from(target.weight)).sum();
        let mut left = fastrand::u64(..total.max(1));
        let drawn =
            targets.iter().find(|target| left.checked_sub(target.weight.into()).map(|rest| left = rest).is_none());
        drawn.or_else(|| fastrand::choice(targets)).map(|target| target.model_rewrite.as_str())
    }
}

/// Puts the client's name for the model back in a reply, streamed or not. It works on whole events.
#[derive(Debug)]
pub struct Restorer {
    splitter: Splitter,
    /// The model's two names, as JSON strings.
    target: String,
    original: String,
}

impl Restorer {
    pub fn new(original: &str, target: &str) -> Self {
        let [original, target] = [original, target].map(|name| Value::from(name).to_string());
        Self { splitter: Splitter::default(), target, original }
    }

    pub fn push(&mut self, chunk: &Bytes, is_last: bool) -> Bytes {
        let mut text = self.splitter.push_lenient(chunk.clone());
        if is_last {
            text = [text, self.splitter.finish()].concat().into();
        }
        let (mut restored, mut copied) = (Vec::with_capacity(text.len()), 0);
        for start in memmem::find_iter(&text, &self.target) {
            // Within a string these quotes would be escaped, so generated text cannot pass for the key.
            let key = text[..start].trim_ascii_end().strip_suffix(b":").map(<[u8]>::trim_ascii_end);
            if key.is_some_and(|key| key.ends_with(br#""model""#)) {
                restored.extend_from_slice(&text[copied..start]);
                restored.extend_from_slice(self.original.as_bytes());
                copied = start + self.target.len();
            }
        }
        restored.extend_from_slice(&text[copied..]);
        restored.into()
    }
}
