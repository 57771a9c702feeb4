//! The seam between neutral output and an API's reply, and the parts that OpenAI's two APIs share.

use serde::Serialize;

use crate::json::Object;
use crate::logprobs::TokenStyle;
use crate::{ApiError, Output, Usage};

/// Writes one request's reply. The stream methods return the `data` of server-sent events.
pub trait Reply: Send {
    /// The body of a reply that is not streamed. `choices` are whole, and in index order.
    fn whole(&self, header: &Header, choices: &[Output], usage: Usage) -> String;

    /// The events for the next stretch of one choice.
    fn chunks(&mut self, header: &Header, output: &Output) -> Vec<String>;

    /// The events that end a stream, after its last choice or its failure.
    fn close(&self, header: &Header, outcome: Result<Usage, ApiError>) -> Vec<String>;
}

/// What every part of one reply repeats.
#[derive(Clone, Debug)]
pub struct Header {
    /// Without the API's prefix.
    pub request_id: String,
    /// Unix time in seconds.
    pub created: u64,
    pub model: String,
}

/// The optional parts of a reply that the client asked for.
pub(crate) struct Extras {
    pub(crate) token_ids: bool,
    pub(crate) token_style: TokenStyle,
    pub(crate) prompt_logprobs: Option<usize>,
    final_usage: bool,
    continuous_usage: bool,
}

impl Extras {
    pub(crate) fn read(body: &Object, prompt_logprobs: Option<usize>) -> Result<Extras, ApiError> {
        let (mut final_usage, mut continuous_usage) = (false, false);
        if let Some(field) = body.get("stream_options") {
            let options = field.object()?;
            if options.names().len() > 0 && !body.flag("stream", false)? {
                return Err(field.invalid("needs `stream` to be true"));
            }
            final_usage = options.flag("include_usage", false)?;
            continuous_usage = options.flag("continuous_usage_stats", false)? && final_usage;
        }
        let as_ids = body.flag("return_tokens_as_token_ids", false)?;
        Ok(Extras {
            token_ids: body.flag("return_token_ids", false)?,
            token_style: if as_ids { TokenStyle::Id } else { TokenStyle::Text },
            prompt_logprobs,
            final_usage,
            continuous_usage,
        })
    }

    pub(crate) fn token_ids<'a>(&self, output: &'a Output) -> Option<&'a [u32]> {
        self.token_ids.then_some(&output.token_ids)
    }

    pub(crate) fn prompt_token_ids<'a>(&self, output: &'a Output) -> Option<&'a [u32]> {
        output.prompt.as_ref().filter(|_| self.token_ids).map(|prompt| &*prompt.token_ids)
    }

    pub(crate) fn chunk_usage(&self, usage: Usage) -> Option<Usage> {
        self.continuous_usage.then_some(usage)
    }

    pub(crate) fn close(&self, kind: Kind, header: &Header, outcome: Result<Usage, ApiError>) -> Vec<String> {
        let last = match outcome {
            Ok(usage) => self.final_usage.then(|| kind.write::<()>(header, &[], Some(usage), ())),
            Err(error) => Some(error.json()),
        };
        last.into_iter().chain(["[DONE]".into()]).collect()
    }
}

/// The constants of one kind of reply or chunk.
#[derive(Clone, Copy)]
pub(crate) struct Kind {
    pub(crate) id_prefix: &'static str,
    pub(crate) object: &'static str,
}

impl Kind {
    /// `rest` holds further top-level fields.
    pub(crate) fn write<C: Serialize>(
        self,
        header: &Header,
        choices: &[C],
        usage: Option<Usage>,
        rest: impl Serialize,
    ) -> String {
        #[derive(Serialize)]
        struct Envelope<'a, C, R> {
            id: String,
            object: &'static str,
            created: u64,
            model: &'a str,
            choices: &'a [C],
            #[serde(skip_serializing_if = "Option::is_none")]
            usage: Option<Usage>,
            #[serde(flatten)]
            rest: R,
        }
        let id = format!("{}-{}", self.id_prefix, header.request_id);
        let (object, created, model) = (self.object, header.created, header.model.as_str());
        serde_json::to_string(&Envelope { id, object, created, model, choices, usage, rest })
            .expect("replies have only string and integer keys")
    }
}
