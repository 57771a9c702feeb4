//! Images and other media in requests: as a worker reads them, and as a proxy finds and edits them.

mod features;
mod parts;
pub(crate) mod urls;

use serde_json::{Map, Value};

use self::features::IMAGE;
pub use self::features::{Feature, Features};
pub use self::parts::MediaPart;
use self::urls::image_url;
use crate::json::{Field, Object};
use crate::request::content::left_out;
use crate::request::unsupported;
use crate::{ApiError, Prompt, limits};

/// The field by which an encoder says where embeddings are, and a proxy passes that on.
pub const EC_TRANSFER_PARAMS: &str = "ec_transfer_params";
/// llm-d's older header for the stage that a request is for.
pub const STAGE_HEADER: &str = "epp-profile";
/// Both names of llm-d's header for the stage that a request is for. The first wins.
pub const STAGE_HEADERS: [&str; 2] = ["x-llm-d-epp-profile", STAGE_HEADER];
/// The stage that encodes a request's media and generates nothing.
pub const ENCODE_STAGE: &str = "encode";

/// The images of a request's one prompt.
#[derive(Debug, Default)]
pub struct Media {
    /// In the prompt's order.
    pub images: Vec<ImageInput>,
    /// `mm_processor_kwargs`.
    pub options: Map<String, Value>,
    /// Where encoders hold embeddings, by hash.
    pub ec_transfer_params: Option<Map<String, Value>>,
}

#[derive(Debug, PartialEq)]
pub enum ImageInput {
    /// The prompt has one token for it, which is still to be expanded.
    Url(String),
    /// The same, once a worker has downloaded it.
    File(Vec<u8>),
    /// The prompt has all its tokens.
    Rendered(Feature),
}

impl Media {
    /// Takes over the URLs of a conversation.
    pub(crate) fn read(body: &Object, prompt: &mut Prompt) -> Result<Media, ApiError> {
        let (param, images) = match prompt {
            Prompt::Text(_) => return Ok(Media::default()),
            Prompt::Chat(chat) => ("messages", chat.image_urls.drain(..).map(ImageInput::Url).collect()),
            Prompt::Tokens(ids) => ("features", beside_tokens(body, ids.len())?),
        };
        if images.is_empty() {
            return Ok(Media::default());
        }
        if images.len() > limits::IMAGES {
            let message = format!("The request has {} images, above the limit of {}.", images.len(), limits::IMAGES);
            return Err(ApiError::bad_value(param, message));
        }
        let options = body.read("mm_processor_kwargs", Field::free_form_object)?.unwrap_or_default();
        Ok(Media { images, options, ec_transfer_params: body.read(EC_TRANSFER_PARAMS, Field::free_form_object)? })
    }

    /// For a model that takes no images: puts a note in place of each that a tool gave. The result stays in the history,
    /// so refusing it would end the conversation.
    pub fn leave_out_tool_images(&mut self, prompt: &mut Prompt) {
        let Prompt::Chat(chat) = prompt else { return };
        for (place, image) in std::mem::take(&mut chat.images).into_iter().zip(std::mem::take(&mut self.images)) {
            let message = &mut chat.messages[place.message];
            if message["role"] != "tool" {
                chat.images.push(place);
                self.images.push(image);
            } else if let Some(Value::String(text)) = message.get_mut("content") {
                *text += if text.is_empty() { "" } else { "\n" };
                *text += &left_out("An image");
            }
        }
    }
}

fn beside_tokens(body: &Object, prompt_tokens: usize) -> Result<Vec<ImageInput>, ApiError> {
    let Features(features) = body.read("features", |field| Features::read(field, prompt_tokens))?.unwrap_or_default();
    if features.iter().any(|feature| feature.modality != IMAGE) {
        return Err(ApiError::bad_value("features", "`features` has media other than images, which is not supported."));
    }
    let parts = body.read("content_parts", |parts| parts.list(limits::IMAGES))?.unwrap_or_default();
    if !features.is_empty() && !parts.is_empty() {
        return Err(ApiError::bad_value("content_parts", "`content_parts` and `features` cannot be used together."));
    }
    let url = |part: &Field| {
        let part = part.object()?;
        match image_url(&part)? {
            Some(url) => Ok(ImageInput::Url(url)),
            None => Err(unsupported::kind(&part.require("type")?)),
        }
    };
    parts.iter().map(url).chain(features.into_iter().map(ImageInput::Rendered).map(Ok)).collect()
}
