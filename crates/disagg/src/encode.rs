//! The encode stage: a request for each item of media, all at once, before the prompt is computed anywhere.

use std::collections::HashSet;

use axum_core::response::Response;
use futures_util::{StreamExt, TryStreamExt, stream};
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::{HeaderMap, HeaderName, HeaderValue, Uri};
use kvloom_api::{
    ApiType, EC_TRANSFER_PARAMS, ENCODE_STAGE, Feature, Features, JsonObject, MediaPart, REQUEST_ID, STAGE_HEADER,
};
use serde_json::{Map, Value};
use strum::{Display, EnumString, VariantNames};

use crate::config::expected_one_of;
use crate::{Call, LegFailure, SendError, prefill};

/// What an encoder's request takes from the client's: whatever goes into an item's hash.
const KEPT_FIELDS: [&str; 4] = ["model", "mm_processor_kwargs", "media_io_kwargs", "cache_salt"];
static KEPT_HEADERS: [HeaderName; 5] = [
    AUTHORIZATION,
    HeaderName::from_static("x-api-key"),
    HeaderName::from_static("anthropic-version"),
    HeaderName::from_static("traceparent"),
    HeaderName::from_static("tracestate"),
];

/// How embeddings get from an encoder to the worker that computes the prompt.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Display, EnumString, VariantNames)]
#[strum(parse_err_ty = String, parse_err_fn = expected_one_of::<EcConnector>)]
pub enum EcConnector {
    /// The encoder answers with their place, and the other worker pulls them from there.
    #[default]
    #[strum(serialize = "ec-nixl")]
    Nixl,
    /// The encoder leaves them in a store that the other worker also reads.
    #[strum(to_string = "ec-shared-storage", serialize = "ec-example")]
    SharedStorage,
}

/// The request that has an encoder encode one item of media.
pub struct EncoderLeg {
    pub call: Call,
    /// The item's URL or hash. Two items of one request with the same identity are the same. Inline audio has none.
    pub identity: Option<String>,
}

/// Where the encoders hold a request's embeddings, by hash: its `ec_transfer_params`.
#[derive(Clone, Debug, Default)]
pub struct Encoded(Map<String, Value>);

/// What to make of two encoders that describe one hash differently.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OnConflict {
    /// The later answer counts. Two URLs may lead to one image.
    KeepLast,
    /// The request fails. This suits a driver that asks for each hash once.
    Fail,
}

impl Call {
    /// A leg for each distinct item, in the client's own API, named after `id`.
    pub fn encoder_legs(&self, id: &str) -> Vec<EncoderLeg> {
        let mut legs = match self.api {
            ApiType::Generate => {
                let (ids, Features(features)) = Features::of_request(&self.body).unwrap_or_default();
                let whole = features.iter().filter(|feature| feature.data.is_some());
                whole.map(|feature| self.feature_leg(&ids, feature)).collect()
            }
            ApiType::Chat | ApiType::Completions | ApiType::Responses | ApiType::Messages => {
                self.api.media_parts(&self.body).iter().map(|part| self.part_leg(part)).collect()
            }
        };
        drop_repeats(&mut legs);
        for (index, leg) in legs.iter_mut().enumerate() {
            let id = HeaderValue::try_from(format!("{id}-enc-{index}"));
            leg.call.headers.extend(id.ok().map(|id| (REQUEST_ID, id)));
        }
        legs
    }

    /// The leg for one of this request's content parts.
    pub fn part_leg(&self, part: &MediaPart) -> EncoderLeg {
        let mut call = self.bare_leg(self.api);
        self.api.set_lone_part(&mut call.body, part);
        EncoderLeg { call: call.capped(), identity: part.url() }
    }

    /// The leg, in the generate API, for one feature of the prompt `ids`.
    pub fn feature_leg(&self, ids: &[u32], feature: &Feature) -> EncoderLeg {
        let (ids, features) = feature.alone(ids);
        let call = self.bare_leg(ApiType::Generate).with_field("token_ids", ids).with_field("features", features);
        EncoderLeg { call: call.capped(), identity: Some(feature.hash.clone()) }
    }

    fn bare_leg(&self, api: ApiType) -> Self {
        let (mut body, mut headers) = (JsonObject::default(), HeaderMap::new());
        KEPT_FIELDS.iter().for_each(|name| body.copy(name, &self.body));
        headers.extend(KEPT_HEADERS.iter().filter_map(|name| Some((name.clone(), self.headers.get(name)?.clone()))));
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        headers.insert(STAGE_HEADER, HeaderValue::from_static(ENCODE_STAGE));
        Self { api, uri: Uri::from_static(api.path()), headers, body, source: None }
    }

    /// Tells the worker where the embeddings are, if an encoder said.
    pub fn with_encoded(self, Encoded(params): &Encoded) -> Self {
        if params.is_empty() { self } else { self.with_params(EC_TRANSFER_PARAMS, params) }
    }
}

/// Keeps the first of the legs that have one identity.
pub fn drop_repeats(legs: &mut Vec<EncoderLeg>) {
    let mut seen = HashSet::new();
    let firsts: Vec<bool> = legs.iter().map(|leg| leg.identity.as_deref().is_none_or(|id| seen.insert(id))).collect();
    let mut firsts = firsts.into_iter();
    legs.retain(|_| firsts.next() == Some(true));
}

impl EcConnector {
    /// Runs `sends`, each of which takes one leg to an encoder, `max_parallel` at a time. The first failure drops the rest.
    pub async fn encode(
        self,
        sends: Vec<impl Future<Output = Result<Response, SendError>>>,
        max_parallel: usize,
        on_conflict: OnConflict,
    ) -> Result<Encoded, LegFailure> {
        let asked: Vec<_> = sends.into_iter().enumerate().map(|(index, send)| self.ask(index, send)).collect();
        let mut answers: Vec<_> = stream::iter(asked).buffer_unordered(max_parallel).try_collect().await?;
        answers.sort_by_key(|&(index, _)| index);
        let mut merged = Map::new();
        for (hash, place) in answers.into_iter().flat_map(|(_, params)| params).filter(|(_, place)| !place.is_null()) {
            if on_conflict == OnConflict::Fail && merged.get(&hash).is_some_and(|known| *known != place) {
                return Err(LegFailure::Malformed("at odds with another encoder's".into()));
            }
            merged.insert(hash, place);
        }
        Ok(Encoded(merged))
    }

    async fn ask(
        self,
        index: usize,
        send: impl Future<Output = Result<Response, SendError>>,
    ) -> Result<(usize, Map<String, Value>), LegFailure> {
        let reply = prefill::accepted(send.await?).await?;
        let params = match self {
            Self::Nixl => prefill::object(&reply)?.get(EC_TRANSFER_PARAMS),
            Self::SharedStorage => None,
        };
        Ok((index, params.unwrap_or_default()))
    }
}
