//! Fetching the images that a request names by URL.

use futures_util::{StreamExt, TryStreamExt, stream};
use kvloom_api::{ApiError, ImageInput, Media};
use kvloom_media::inline::is_data_url;

use super::Blame;
use crate::State;

const DOWNLOADS_AT_ONCE: usize = 4;

/// Turns each such URL into a file. Together they may be as large as a request's body. The first failure ends the rest.
pub(crate) async fn download(state: &State, media: &mut Media, param: &str) -> Result<(), ApiError> {
    if media.images.is_empty() {
        return Ok(());
    }
    let (fetcher, blame) = (&state.vision(param)?.fetcher, Blame { param, images: media.images.len() });
    let remote = media.images.iter().enumerate().filter_map(|(index, image)| match image {
        ImageInput::Url(url) if !is_data_url(url) => Some((index, url.clone())),
        _ => None,
    });
    let fetch = |(index, url): (usize, String)| async move {
        fetcher.fetch(&url).await.map(|file| (index, file.bytes)).map_err(|fault| blame.on(index, fault))
    };
    let mut downloads = stream::iter(remote.collect::<Vec<_>>()).map(fetch).buffer_unordered(DOWNLOADS_AT_ONCE);
    let (mut total, limit) = (0, state.options.max_body_bytes);
    while let Some((index, file)) = downloads.try_next().await? {
        total += file.len();
        if total > limit {
            return Err(blame.on(index, format_args!("the request's downloads pass {limit} bytes together")));
        }
        media.images[index] = ImageInput::File(file);
    }
    Ok(())
}
