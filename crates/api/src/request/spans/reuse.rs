//! The request field `kv_reuse`.

use serde::{Serialize, Serializer};

use crate::ApiError;
use crate::error::excerpt;
use crate::json::Field;

/// How the KV of a request's spans is repaired. A policy ignores the settings of the others.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct KvReuse {
    pub policy: ReusePolicy,
    pub ratio: f64,
    pub gap_length: usize,
    pub min_tokens: usize,
    pub gap_threshold: usize,
    pub max_num_spans: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReusePolicy {
    Exact,
    Auto,
    Prophet,
    SpanAware,
    None,
}

impl ReusePolicy {
    pub const ALL: [Self; 5] = [Self::Exact, Self::Auto, Self::Prophet, Self::SpanAware, Self::None];

    pub fn name(self) -> &'static str {
        match self {
            Self::Exact => "exact",
            Self::Auto => "auto",
            Self::Prophet => "prophet",
            Self::SpanAware => "span_aware",
            Self::None => "none",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|policy| policy.name() == name)
    }
}

impl Serialize for ReusePolicy {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

impl Default for KvReuse {
    fn default() -> Self {
        Self {
            policy: ReusePolicy::Auto,
            ratio: 0.2,
            gap_length: 32,
            min_tokens: 0,
            gap_threshold: 0,
            max_num_spans: 0,
        }
    }
}

impl KvReuse {
    /// An unknown key is refused, since a misspelt setting would quietly change the answer.
    pub(crate) fn read(field: &Field) -> Result<KvReuse, ApiError> {
        let (settings, mut reuse) = (field.object()?, KvReuse::default());
        for (name, value) in settings.names().filter_map(|name| Some((name, settings.get(name)?))) {
            let count = || value.count(0..=usize::MAX);
            match name {
                "policy" => {
                    let names = ReusePolicy::ALL.map(ReusePolicy::name);
                    let unknown = || value.out_of_range(&format!("one of {}", names.join(", ")));
                    reuse.policy = ReusePolicy::named(&value.string()?).ok_or_else(unknown)?;
                }
                "ratio" => reuse.ratio = value.share()?,
                "gap_length" => reuse.gap_length = count()?,
                "min_tokens" => reuse.min_tokens = count()?,
                "gap_threshold" => reuse.gap_threshold = count()?,
                "max_num_spans" => reuse.max_num_spans = count()?,
                _ => return Err(field.invalid(format_args!("has no setting {:?}", excerpt(name)))),
            }
        }
        Ok(reuse)
    }
}
