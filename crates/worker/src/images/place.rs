//! Giving each image its tokens in the prompt.

use std::error::Error;
use std::ops::Range;
use std::sync::Arc;

use kvloom_api::{ApiError, Feature, ImageInput, Media};
use kvloom_engine::{Image, ImageHash, ImageKey, Picture};
use kvloom_media::TilingOptions;
use kvloom_media::inline::{DataUrl, from_base64};
use serde::Deserialize;

use super::file::ImageFile;
use super::{Blame, Vision};
use crate::State;
use crate::encoded::Encoded;

pub(crate) struct PlannedImage {
    pub(crate) image: Image,
    /// Absent if the request gave only a hash.
    pub(super) file: Option<Arc<ImageFile>>,
}

impl PlannedImage {
    pub(crate) fn feature(&self) -> Feature {
        let ImageKey { hash, tokens } = self.image.key();
        Feature::image(hex::encode(hash), tokens.clone(), self.file.as_deref().map(ImageFile::pack))
    }
}

/// An image that has been read.
struct Found {
    hash: ImageHash,
    file: Option<Arc<ImageFile>>,
    /// Absent until the prompt's one token for it has been expanded.
    tokens: Option<Range<usize>>,
}

/// Takes the images of `media`. A span that an image lies in is no span: its KV depends on more than its tokens.
pub(crate) fn place(
    state: &State,
    media: &mut Media,
    salt: Option<&str>,
    param: &str,
    prompt: &mut Encoded,
) -> Result<Vec<PlannedImage>, ApiError> {
    if media.images.is_empty() {
        return Ok(Vec::new());
    }
    let (vision, blame) = (state.vision(param)?, Blame { param, images: media.images.len() });
    let options = TilingOptions::deserialize(&media.options).map_err(|error| {
        ApiError::bad_value("mm_processor_kwargs", format!("`mm_processor_kwargs` is not valid: {error}."))
    })?;
    let read = |(index, input)| read(vision, input, options, salt).map_err(|fault| blame.on(index, fault));
    let mut found = media.images.drain(..).enumerate().map(read).collect::<Result<Vec<_>, _>>()?;
    if found[0].tokens.is_none() {
        expand(state, vision, &mut found, param, prompt)?;
    }
    let planned = found.into_iter().map(|Found { hash, file, tokens }| {
        let tokens = tokens.expect("all the images came rendered, or none did");
        prompt.spans.retain(|span| span.end <= tokens.start || tokens.end <= span.start);
        let picture = file.clone().map(|file| file as Arc<dyn Picture>);
        PlannedImage {
            image: Image::new(ImageKey { hash, tokens }, &prompt.ids, vision.encoder.clone(), picture),
            file,
        }
    });
    Ok(planned.collect())
}

/// A hash that comes with its data is not believed: it is computed again.
fn read(
    vision: &Vision,
    input: ImageInput,
    options: TilingOptions,
    salt: Option<&str>,
) -> Result<Found, Box<dyn Error>> {
    let ((bytes, options), tokens) = match input {
        ImageInput::Url(url) => ((from_base64(DataUrl::parse(&url)?.base64)?, options), None),
        ImageInput::File(bytes) => ((bytes, options), None),
        ImageInput::Rendered(Feature { tokens, data: Some(data), .. }) => {
            (ImageFile::unpack(&data).ok_or("its `kwargs_data` was not rendered by kvloom")?, Some(tokens))
        }
        ImageInput::Rendered(Feature { tokens, hash: text, data: None, .. }) => {
            let mut hash = ImageHash::default();
            hex::decode_to_slice(text, &mut hash)
                .map_err(|_| "it has no `kwargs_data`, and its hash is not kvloom's")?;
            return Ok(Found { hash, file: None, tokens: Some(tokens) });
        }
    };
    let file = ImageFile::new(vision, bytes, options, salt)?;
    Ok(Found { hash: file.hash, file: Some(Arc::new(file)), tokens })
}

/// Replaces each image token of the prompt by all the tokens of the next image.
fn expand(
    state: &State,
    vision: &Vision,
    found: &mut [Found],
    param: &str,
    prompt: &mut Encoded,
) -> Result<(), ApiError> {
    let (config, tokenizer) = (vision.encoder.config(), state.prompts.tokenizer());
    let marks: Vec<_> = (0..prompt.ids.len()).filter(|&at| prompt.ids[at] == config.image_token).collect();
    if marks.len() != found.len() {
        let (marks, token, images) = (marks.len(), tokenizer.spelling(config.image_token), found.len());
        let message = format!("The request has {images} images, but its prompt has the token {token} {marks} times.");
        return Err(ApiError::bad_value(param, message));
    }
    let mut added = 0;
    for (image, mark) in found.iter_mut().zip(marks) {
        let text = image.file.as_ref().map(|file| file.grid.text(config.tokens_per_tile())).unwrap_or_default();
        let ids = tokenizer.encode(&text, false).map_err(|error| ApiError::internal(error.to_string()))?;
        let (at, more) = (mark + added, ids.len() - 1);
        prompt.ids.splice(at..=at, ids);
        for edge in prompt.spans.iter_mut().flat_map(|span| [&mut span.start, &mut span.end]) {
            *edge += if *edge > at { more } else { 0 };
        }
        image.tokens = Some(at..at + 1 + more);
        added += more;
    }
    Ok(())
}
