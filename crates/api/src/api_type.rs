use crate::json::Object;
use crate::{ApiError, Reply, Request, chat, completions};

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

    pub const fn path(self) -> &'static str {
        match self {
            ApiType::Chat => "/v1/chat/completions",
            ApiType::Completions => "/v1/completions",
            ApiType::Responses => "/v1/responses",
            ApiType::Messages => "/v1/messages",
            ApiType::Generate => "/inference/v1/generate",
        }
    }

    /// `path` has no query string.
    pub fn from_path(path: &str) -> Option<ApiType> {
        Self::ALL.into_iter().find(|api| api.path() == path)
    }

    /// The first API whose path occurs anywhere in `path`, as under a gateway's prefix, and otherwise chat.
    pub fn detect(path: &str) -> ApiType {
        Self::ALL.into_iter().find(|api| path.contains(api.path())).unwrap_or(ApiType::Chat)
    }

    /// Reads a request body and checks everything that does not depend on the model.
    pub fn parse(self, body: &[u8]) -> Result<(Request, Box<dyn Reply>), ApiError> {
        let body = Object::from_body(body)?;
        match self {
            ApiType::Chat => chat::parse(&body),
            ApiType::Completions => completions::parse(&body),
            ApiType::Responses | ApiType::Messages | ApiType::Generate => Err(ApiError::unknown_route(self.path())),
        }
    }
}
