//! The stages of a request, and the label that says which of them a worker takes.

use std::collections::BTreeMap;

pub type Labels = BTreeMap<String, String>;

const ROLE_LABEL: &str = "llm-d.ai/role";

/// A stage of a request, or the job of a worker that runs that stage.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Role {
    /// Writes replies, and computes the prompts of requests that are not split.
    Decode,
    Prefill,
    /// Turns images into embeddings. Its legs are single images, so its index is of the images that it holds.
    Encode,
}

impl Role {
    pub const ALL: [Self; 3] = [Self::Decode, Self::Prefill, Self::Encode];

    pub fn name(self) -> &'static str {
        self.into()
    }

    /// The labels of a worker that has only this role.
    pub fn labels(self) -> Labels {
        Labels::from([(ROLE_LABEL.to_owned(), self.name().to_owned())])
    }

    /// Whether a pod with these labels takes this stage. A pod with no role label only decodes.
    pub fn is_taken_by(self, labels: &Labels) -> bool {
        match labels.get(ROLE_LABEL).map_or("decode", String::as_str) {
            "both" => self != Self::Encode,
            list @ ("prefill-decode" | "encode-prefill" | "encode-prefill-decode") => list.contains(self.name()),
            role => role == self.name(),
        }
    }

    /// The one role that a policy gives a pod with these labels: the last stage of a request that it takes.
    pub fn of(labels: &Labels) -> Option<Self> {
        Self::ALL.into_iter().find(|role| role.is_taken_by(labels))
    }
}
