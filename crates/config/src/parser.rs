//! Which paths a picker reads the bodies of.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Parser {
    OpenAi,
    Anthropic,
    Vllm,
    Sglang,
    /// Takes the paths that no other does, and reads nothing.
    Passthrough,
}

/// The end of a path, and the field that a body sent there must have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    pub suffix: &'static str,
    pub field: &'static str,
}

impl Parser {
    pub(crate) fn of_type(r#type: &str) -> Option<Self> {
        Some(match r#type {
            "openai-parser" => Self::OpenAi,
            "anthropic-parser" => Self::Anthropic,
            "vllmhttp-parser" => Self::Vllm,
            "sglanghttp-parser" => Self::Sglang,
            "passthrough-parser" => Self::Passthrough,
            _ => return None,
        })
    }

    /// The longest match among `parsers`. `path` has no query.
    pub fn route(parsers: &[Self], path: &str) -> Option<Route> {
        let routes = parsers.iter().flat_map(|parser| parser.routes()).map(|&(suffix, field)| Route { suffix, field });
        routes.filter(|route| path.trim_end_matches('/').ends_with(route.suffix)).max_by_key(|route| route.suffix.len())
    }

    fn routes(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::OpenAi => &[
                ("/chat/completions", "messages"),
                ("/chat/completions/render", "messages"),
                ("/completions", "prompt"),
                ("/completions/render", "prompt"),
                ("/embeddings", "input"),
                ("/responses", "input"),
                ("/conversations", "items"),
                ("/images/generations", "prompt"),
            ],
            Self::Anthropic => &[("/messages", "messages"), ("/messages/count_tokens", "messages")],
            Self::Vllm => &[("/inference/v1/generate", "token_ids")],
            Self::Sglang => &[("/generate", "input_ids")],
            Self::Passthrough => &[],
        }
    }
}
