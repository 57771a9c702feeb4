use axum_core::response::{IntoResponse, Response};

use crate::apis::{chat, completions, generate, messages, responses};
use crate::json::Object;
use crate::{ApiError, Reply, Request, TenantResponses};

/// The API that a request speaks. Match it exhaustively, so that a new API fails to compile until it is handled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ApiType {
    Chat,
    Completions,
    Responses,
    Messages,
    Generate,
}

impl ApiType {
    pub const ALL: [ApiType; 5] =
        [ApiType::Chat, ApiType::Completions, ApiType::Responses, ApiType::Messages, ApiType::Generate];

    /// SGLang's own generate route. A proxy reads it as [`ApiType::Generate`], with its prompt in `text` or `input_ids`.
    pub const SGLANG_GENERATE_PATH: &str = "/generate";

    pub const fn path(self) -> &'static str {
        match self {
            ApiType::Chat => "/v1/chat/completions",
            ApiType::Completions => "/v1/completions",
            ApiType::Responses => "/v1/responses",
            ApiType::Messages => "/v1/messages",
            ApiType::Generate => "/inference/v1/generate",
        }
    }

    /// Where a request is turned into a generate request, by [`crate::Render`].
    pub const fn render_path(self) -> Option<&'static str> {
        match self {
            ApiType::Chat => Some("/v1/chat/completions/render"),
            ApiType::Completions => Some("/v1/completions/render"),
            ApiType::Responses => Some("/v1/responses/render"),
            ApiType::Messages => Some("/v1/messages/render"),
            ApiType::Generate => None,
        }
    }

    /// `path` has no query string.
    pub fn from_path(path: &str) -> Option<ApiType> {
        let sglang = (path == Self::SGLANG_GENERATE_PATH).then_some(ApiType::Generate);
        Self::ALL.into_iter().find(|api| api.path() == path).or(sglang)
    }

    /// The first API whose path occurs anywhere in `path`, as under a gateway's prefix, and otherwise chat.
    pub fn detect(path: &str) -> ApiType {
        Self::ALL.into_iter().find(|api| path.contains(api.path())).unwrap_or(ApiType::Chat)
    }

    /// Reads a request body and checks everything that does not depend on the model.
    pub fn parse(self, body: &[u8]) -> Result<(Request, Box<dyn Reply>), ApiError> {
        self.read(&Object::from_body(body)?, None)
    }

    /// As [`Self::parse`], for a request that may build on `responses` and add to them.
    pub fn parse_with(self, body: &[u8], responses: &TenantResponses) -> Result<(Request, Box<dyn Reply>), ApiError> {
        self.read(&Object::from_body(body)?, Some(responses))
    }

    /// `error` in the envelope that this API's clients expect.
    pub fn error_response(self, error: ApiError) -> Response {
        self.in_own_envelope(error.into_response())
    }

    /// Puts a response that was made from an [`ApiError`] in this API's envelope, and leaves any other as it is.
    pub fn in_own_envelope(self, mut response: Response) -> Response {
        match self {
            ApiType::Chat | ApiType::Completions | ApiType::Responses | ApiType::Generate => {}
            ApiType::Messages => {
                if let Some(error) = response.extensions_mut().remove::<ApiError>() {
                    response.headers_mut().remove(http::header::CONTENT_LENGTH);
                    *response.body_mut() = messages::envelope(&error).to_string().into();
                }
            }
        }
        response
    }

    pub(crate) fn read(
        self,
        body: &Object,
        responses: Option<&TenantResponses>,
    ) -> Result<(Request, Box<dyn Reply>), ApiError> {
        match self {
            ApiType::Chat => chat::parse(body),
            ApiType::Completions => completions::parse(body),
            ApiType::Responses => responses::parse(body, responses),
            ApiType::Messages => messages::parse(body),
            ApiType::Generate => generate::parse(body),
        }
    }

    pub(crate) fn id_prefix(self) -> &'static str {
        match self {
            ApiType::Chat => chat::ID_PREFIX,
            ApiType::Completions => completions::ID_PREFIX,
            ApiType::Responses => responses::ID_PREFIX,
            ApiType::Messages => messages::ID_PREFIX,
            ApiType::Generate => generate::ID_PREFIX,
        }
    }
}
