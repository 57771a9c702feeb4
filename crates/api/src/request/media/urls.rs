//! Where each API keeps the URL of a content part.

use crate::ApiError;
use crate::json::{Field, Object};
use crate::request::unsupported;

/// The URL of a content part, if it is an image in any API's spelling.
pub(crate) fn image_url(part: &Object) -> Result<Option<String>, ApiError> {
    match part.require("type")?.string()?.as_str() {
        "image_url" | "input_image" => {
            unsupported::refuse_switches(part, &[("file_id", "a stored file")])?;
            part.get("url").map_or_else(|| part.require("image_url"), Ok).and_then(|field| url_in(&field)).map(Some)
        }
        "image" => {
            let source = part.require("source")?.object()?;
            let text = |name| source.require(name)?.string();
            Ok(Some(match source.require("type")?.one_of(&["base64", "url"])? {
                "url" => text("url")?,
                _ => format!("data:{};base64,{}", text("media_type")?, text("data")?),
            }))
        }
        _ => Ok(None),
    }
}

/// A URL stands alone, or as the `url` of an object.
pub(super) fn url_in(field: &Field) -> Result<String, ApiError> {
    if field.is_string() { field.string() } else { field.object()?.require("url")?.string() }
}
