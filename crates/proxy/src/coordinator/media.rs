//! `replace-media-urls`: downloads each item once, so that no worker has to.

use std::collections::{BTreeSet, HashMap};

use futures_util::{StreamExt, TryStreamExt, stream};
use kvloom_api::{ApiError, Reservation};
use kvloom_disagg::Call;
use kvloom_media::inline::{DataUrl, is_data_url, to_base64};
use kvloom_media::{Download, FetchError, FetchRules, Fetcher, Reach};
use kvloom_net::intake::Intake;

use super::config::{MediaParams, mebibytes, unless_zero};
use super::error::ErrorReply;
use super::metrics::Calls;

pub(super) struct MediaInliner {
    fetcher: Fetcher,
    intake: Intake,
    calls: Calls,
    max_parallel: usize,
    max_entries: usize,
    /// The most bytes that one request may download. An item counts once for each part that names it.
    max_bytes: usize,
}

#[derive(Debug, thiserror::Error)]
#[error(transparent)]
enum DownloadError {
    Fetch(#[from] FetchError),
    OverBudget(#[from] ApiError),
}

impl MediaInliner {
    pub(super) fn new(
        params: &MediaParams,
        max_bytes: usize,
        intake: Intake,
        calls: Calls,
    ) -> Result<Self, FetchError> {
        let fetcher = Fetcher::new(FetchRules {
            timeout: params.download_timeout.positive(),
            max_bytes: mebibytes(params.max_download_size) as u64,
            domains: params.allowed_domains.clone(),
            reach: Reach { private: params.allow_private_networks, loopback: params.allow_loopback },
        })?;
        let (max_parallel, max_entries) =
            (params.max_concurrent_downloads.get(), unless_zero(params.max_multimodal_entries));
        Ok(Self { fetcher, intake, calls, max_parallel, max_entries, max_bytes })
    }

    /// Writes each linked item into the request. The first failure ends the other downloads. The items count against
    /// the total of request bodies until the returned reservations are dropped.
    pub(super) async fn inline(&self, call: &mut Call) -> Result<Vec<Reservation>, ErrorReply> {
        let mut parts = call.api.media_parts(&call.body);
        if parts.len() > self.max_entries {
            let (count, limit) = (parts.len(), self.max_entries);
            return Err(ErrorReply::BadRequest(format!("{count} items of media are above the limit of {limit}")));
        }
        let (mut users, mut urls) = (HashMap::<_, Vec<_>>::new(), BTreeSet::new());
        for (index, part) in parts.iter().enumerate() {
            match part.url() {
                Some(url) if is_data_url(&url) => {
                    check_inline(&url, part.is_image()).map_err(|why| refusal(index, why))?
                }
                Some(url) => {
                    let users = users.entry(url.clone()).or_default();
                    users.push(index);
                    urls.insert((users[0], url));
                }
                None => {}
            }
        }
        let downloads: Vec<_> = urls.iter().map(|(index, url)| self.download(*index, url)).collect();
        let (mut downloads, mut total) = (stream::iter(downloads).buffer_unordered(self.max_parallel), 0_usize);
        let mut reservations = Vec::new();
        while let Some((url, Download { media_type, bytes }, mut reservation)) = downloads.try_next().await? {
            total = total.saturating_add(bytes.len().saturating_mul(users[url].len()));
            if total > self.max_bytes {
                return Err(refusal(users[url][0], "the downloads together are above max_request_body_size"));
            }
            let base64 = to_base64(&bytes);
            reservation.grow(base64.len() * users[url].len() - bytes.len())?;
            reservations.push(reservation);
            users[url].iter().for_each(|&index| parts[index].inline(&media_type, &base64));
        }
        if !users.is_empty() {
            call.api.put_media_parts(&mut call.body, &parts);
        }
        Ok(reservations)
    }

    async fn download<'a>(&self, index: usize, url: &'a str) -> Result<(&'a str, Download, Reservation), ErrorReply> {
        let (mut reservation, _timer) = (self.intake.reservation(), self.calls.start());
        match self.fetcher.fetch_counted(url, |bytes| Ok(reservation.grow(bytes)?)).await {
            Ok(download) => Ok((url, download, reservation)),
            Err(DownloadError::OverBudget(error)) => Err(error.into()),
            Err(DownloadError::Fetch(error)) if error.is_refusal() => Err(refusal(index, error)),
            Err(error) => Err(ErrorReply::PeerLost(format!("item {} cannot be fetched: {error}", index + 1))),
        }
    }
}

fn check_inline(url: &str, is_image: bool) -> Result<(), String> {
    match DataUrl::parse(url).map_err(|error| error.to_string())? {
        data if is_image && !data.is_image() => Err("its type is not image/jpeg, png, gif or webp".into()),
        _ => Ok(()),
    }
}

fn refusal(index: usize, cause: impl std::fmt::Display) -> ErrorReply {
    ErrorReply::BadRequest(format!("item {} cannot be used: {cause}", index + 1))
}
