//! One request on its way through the pipeline. This decides what each leg is made of; how legs are capped, what they
//! are told of each other and what is read from their replies belongs to `kvloom_disagg`.

use std::sync::Arc;

use axum::response::Response;
use http::{HeaderValue, StatusCode, Uri};
use kvloom_api::{ApiType, JsonObject, REQUEST_ID, Reservation};
use kvloom_disagg::{
    Call, Connector, EcConnector, Encoded, EncoderLeg, Failure, Link, OnConflict, Prefilled, Staged, drop_repeats,
};

use super::config::{LegParams, Pipeline};
use super::error::{ErrorCode, ErrorReply};
use super::media::MediaInliner;
use super::metrics::Tracked;
use super::peer::Gateway;
use super::render::{Rendered, Renderer, hint};
use super::steps::{CONDITIONAL_DECODE, DECODE, ENCODE, PREFILL, RENDER, REPLACE_MEDIA_URLS};

/// A step of the pipeline, with what it needs to run.
pub(super) enum ReadyStep {
    Inline(MediaInliner),
    Render(Renderer),
    TryDecode,
    Encode(LegSettings),
    Prefill(LegSettings),
    Decode(LegSettings),
}

impl ReadyStep {
    fn name(&self) -> &'static str {
        match self {
            Self::Inline(_) => REPLACE_MEDIA_URLS,
            Self::Render(_) => RENDER,
            Self::TryDecode => CONDITIONAL_DECODE,
            Self::Encode(_) => ENCODE,
            Self::Prefill(_) => PREFILL,
            Self::Decode(_) => DECODE,
        }
    }
}

/// A step's parameters, with the pipeline's for those that it does not set.
pub(super) struct LegSettings {
    kv_connector: Connector,
    ec_connector: EcConnector,
    /// Whether a conversation's leg keeps its API. If not, it is sent as the generate request that it renders to.
    keeps_api: bool,
    max_parallel: usize,
}

impl LegSettings {
    pub(super) fn new(pipeline: &Pipeline, params: &LegParams) -> Self {
        Self {
            kv_connector: params.kv_connector.unwrap_or(pipeline.kv_connector).0,
            ec_connector: params.ec_connector.unwrap_or(pipeline.ec_connector).0,
            keeps_api: params.use_openai_format.unwrap_or(pipeline.use_openai_format),
            max_parallel: params.max_parallel.get(),
        }
    }
}

pub(super) struct PipelineRun<'a> {
    gateway: Gateway,
    pipeline: &'a Pipeline,
    tracked: &'a Tracked<'a>,
    call: Call,
    /// Keeps the request's downloaded media counted in the total of bodies.
    downloads: Vec<Reservation>,
    rendered: Option<Rendered>,
    /// Where the encoders hold the embeddings, until a leg that computes the prompt is told.
    encoded: Encoded,
    has_encoder_legs: bool,
    prefilled: Option<Prefilled>,
}

impl<'a> PipelineRun<'a> {
    pub(super) fn new(gateway: &Gateway, pipeline: &'a Pipeline, tracked: &'a Tracked<'a>, call: Call) -> Self {
        Self {
            gateway: gateway.carrying(&pipeline.forward_response_headers),
            pipeline,
            tracked,
            call,
            downloads: Vec::new(),
            rendered: None,
            encoded: Encoded::default(),
            has_encoder_legs: false,
            prefilled: None,
        }
    }

    pub(super) async fn through(mut self, steps: &[ReadyStep]) -> Result<Response, ErrorReply> {
        for step in steps {
            let timer = self.tracked.start_step(step.name());
            let Some(outcome) = self.take(step).await.transpose() else { continue };
            ErrorCode::of(outcome.as_ref()).inspect(|&code| self.tracked.step_failed(step.name(), code));
            return outcome.map(|reply| timer.until_end_of(reply));
        }
        Err(ErrorReply::Internal("the pipeline has no decode step".into()))
    }

    /// Returns the client's answer, if the step has it.
    async fn take(&mut self, step: &ReadyStep) -> Result<Option<Response>, ErrorReply> {
        match step {
            ReadyStep::Inline(inliner) => self.downloads.extend(inliner.inline(&mut self.call).await?),
            ReadyStep::Render(renderer) => {
                self.rendered = renderer.render(&mut self.call).await?;
                self.rendered.iter().for_each(|rendered| self.tracked.rendered(rendered.ids.len()));
            }
            ReadyStep::TryDecode => return self.try_decode().await,
            ReadyStep::Encode(settings) => {
                let legs = self.encoder_legs(settings);
                self.has_encoder_legs |= !legs.is_empty();
                let sends = legs.iter().map(|leg| self.gateway.encoders.send(leg.call.request())).collect();
                let encoded = settings.ec_connector.encode(sends, settings.max_parallel, OnConflict::Fail).await;
                self.encoded = encoded.map_err(|failure| ErrorReply::of_leg(ENCODE, failure))?;
            }
            ReadyStep::Prefill(settings) if self.connector(settings).can_split(&self.call) => {
                let leg = self.prefill_leg(settings).with_encoded(&std::mem::take(&mut self.encoded));
                let prefiller = Arc::new(self.gateway.prefillers.clone());
                self.prefilled = Some(self.connector(settings).prefill(leg, prefiller).await.map_err(Failure::from)?);
            }
            ReadyStep::Prefill(_) => {}
            ReadyStep::Decode(settings) => {
                self.tracked.decoded(self.has_encoder_legs, self.prefilled.is_some());
                let (leg, decoders) = (self.decode_leg().with_encoded(&self.encoded), &self.gateway.decoders);
                return Ok(Some(match self.prefilled.take() {
                    Some(prefilled) => self.connector(settings).decode(prefilled, leg, decoders).await?,
                    None => relay(decoders, leg).await?,
                }));
            }
        }
        Ok(None)
    }

    /// `None` if no decode worker holds enough of the prompt.
    async fn try_decode(&mut self) -> Result<Option<Response>, ErrorReply> {
        let mut leg = self.hinted();
        leg.headers.insert("prefer", HeaderValue::from_static("if-available"));
        let reply = relay(&self.gateway.probes, leg).await.inspect_err(|_| self.tracked.probed("transport_error"))?;
        if reply.status() == StatusCode::PRECONDITION_FAILED {
            self.tracked.probed("deferred");
            return Ok(None);
        }
        self.tracked.probed(if ErrorCode::of(Ok(&reply)).is_some() { "error" } else { "served" });
        self.tracked.decoded(self.has_encoder_legs, false);
        Ok(Some(reply))
    }

    fn connector(&self, settings: &LegSettings) -> Staged<'a> {
        let pipeline = self.pipeline;
        Staged {
            connector: settings.kv_connector,
            sglang_bootstrap_host: Some(pipeline.sglang_bootstrap_host.as_str()).filter(|host| !host.is_empty()),
            sglang_bootstrap_port: pipeline.sglang_bootstrap_port,
        }
    }

    /// The client's request, with its tokens beside it if they are known.
    fn hinted(&self) -> Call {
        match &self.rendered {
            Some(Rendered { ids, features, .. }) => self.call.clone().with_field("tokens", hint(ids, features)),
            None => self.call.clone(),
        }
    }

    /// One leg for each distinct item of media. A generate request has none: its client has dealt with its media.
    fn encoder_legs(&self, settings: &LegSettings) -> Vec<EncoderLeg> {
        let (call, parts) = (&self.call, self.call.api.media_parts(&self.call.body));
        let mut legs: Vec<_> = match &self.rendered {
            None => parts.iter().map(|part| call.part_leg(part)).collect(),
            Some(Rendered { ids, features, .. }) if settings.keeps_api => {
                let legs = parts.iter().zip(&features.0).map(|(part, feature)| {
                    let (ids, alone) = feature.alone(ids);
                    let call = call.part_leg(part).call.with_field("tokens", hint(&ids, &alone));
                    EncoderLeg { call, identity: Some(feature.hash.clone()) }
                });
                legs.collect()
            }
            Some(Rendered { ids, features, .. }) => features.0.iter().map(|one| call.feature_leg(ids, one)).collect(),
        };
        drop_repeats(&mut legs);
        legs.iter_mut().for_each(|leg| leg.call.headers = call.headers.clone());
        legs
    }

    fn prefill_leg(&self, settings: &LegSettings) -> Call {
        let id = self.call.headers[REQUEST_ID].to_str().unwrap_or_default();
        match (self.call.api, self.rendered.as_ref().filter(|_| !settings.keeps_api)) {
            (ApiType::Completions | ApiType::Generate, _) => self.call.clone().with_field("request_id", id),
            (ApiType::Chat | ApiType::Responses | ApiType::Messages, None) => self.hinted(),
            (ApiType::Chat | ApiType::Responses | ApiType::Messages, Some(rendered)) => {
                let (api, mut body) = (ApiType::Generate, rendered.request.clone());
                // None of the client's sampling bears on the prompt's KV, and some would cost the prefill worker time.
                body.set("sampling_params", JsonObject::default());
                body.set("request_id", id);
                body.remove("features");
                if !rendered.features.0.is_empty() {
                    body.set("features", &rendered.features);
                }
                ["model", "cache_salt"].iter().for_each(|name| body.copy(name, &self.call.body));
                Call { api, uri: Uri::from_static(api.path()), body, ..self.call.clone() }
            }
        }
    }

    /// Gives each media part of a chat its rendered hash. vLLM takes a part's `uuid` as its hash, and so finds the
    /// KV that the prefill leg left.
    fn decode_leg(&self) -> Call {
        let mut leg = self.hinted();
        if let (ApiType::Chat, Some(rendered)) = (leg.api, &self.rendered) {
            let mut parts = leg.api.media_parts(&leg.body);
            parts.iter_mut().zip(&rendered.features.0).for_each(|(part, feature)| part.json.set("uuid", &feature.hash));
            leg.api.put_media_parts(&mut leg.body, &parts);
        }
        leg
    }
}

async fn relay(decoders: &dyn Link, leg: Call) -> Result<Response, ErrorReply> {
    Ok(decoders.send(leg.request()).await.map_err(Failure::Decode)?)
}
