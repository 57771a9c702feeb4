//! What a picker says to the proxy, and the metadata that it hears.

use bytes::Bytes;
use kvloom_fleet::{Member, Route};
use kvloom_net::headers::{ENCODERS, PREFILLERS, RANK, SOURCE};
use kvloom_route::Subset;
use prost_types::value::Kind;
use prost_types::{Struct, Value};

use crate::proto::{
    BodyMutation, Chunk, CommonResponse, Header, HeaderMutation, HeaderOption, ImmediateResponse, Metadata,
    OVERWRITE_OR_ADD, ProcessingResponse, Reply, Wrapped,
};
use crate::refusal::Refusal;

const DESTINATION: &str = "x-gateway-destination-endpoint";
const BALANCER: &str = "envoy.lb";
/// Some gateways take no message of 64 KiB.
const CHUNK_BYTES: usize = 62_000;

pub(crate) type Headers = Vec<(String, String)>;

impl From<Reply> for ProcessingResponse {
    fn from(reply: Reply) -> Self {
        Self { reply: Some(reply), dynamic_metadata: None }
    }
}

/// Where a request goes, in the words of Envoy and of a sidecar. Every place is an `IP:PORT`.
#[derive(Default)]
pub(crate) struct Addresses {
    /// The choice, then its fallbacks.
    destinations: Vec<String>,
    /// The data-parallel rank that the destination should hand the request to.
    rank: Option<String>,
    prefill: Option<String>,
    encode: Vec<String>,
    source: Option<String>,
    scores: Vec<(String, f64)>,
}

impl Addresses {
    pub(crate) fn only(destination: String) -> Self {
        Self { destinations: vec![destination], ..Self::default() }
    }

    /// With a `primary_port`, the request goes to that port of its pod, and names its own port as the rank.
    pub(crate) fn of(route: &Route, primary_port: Option<u16>) -> Self {
        let choices = [&route.decode.member].into_iter().chain(&route.fallbacks);
        Self {
            destinations: choices.map(|member| destination_of(member, primary_port)).collect(),
            rank: primary_port.map(|_| route.decode.member.address.clone()),
            prefill: route.prefill.as_ref().map(|leg| leg.member.address.clone()),
            encode: route.encode.iter().map(|leg| leg.member.address.clone()).collect(),
            source: route.source.as_ref().map(|member| member.address.clone()),
            scores: route.scores.iter().map(|(member, score)| (member.address.clone(), *score)).collect(),
        }
    }
}

/// The address that Envoy is told for a worker.
pub(crate) fn destination_of(member: &Member, primary_port: Option<u16>) -> String {
    let on_primary =
        member.address.rsplit_once(':').zip(primary_port).map(|((host, _), port)| format!("{host}:{port}"));
    on_primary.unwrap_or_else(|| member.address.clone())
}

/// A sidecar obeys the routing headers, so each is either set here or removed.
pub(crate) fn destination(to: &Addresses, mut set: Headers, mut remove: Vec<String>) -> ProcessingResponse {
    let list = to.destinations.join(",");
    let encoders = Some(to.encode.join(",")).filter(|list| !list.is_empty());
    for (header, value) in [(PREFILLERS, &to.prefill), (ENCODERS, &encoders), (RANK, &to.rank), (SOURCE, &to.source)] {
        let names = header.names().iter().map(ToString::to_string);
        match value {
            Some(value) => set.extend(names.map(|name| (name, value.clone()))),
            None => remove.extend(names),
        }
    }
    set.push((DESTINATION.to_owned(), list.clone()));
    let mut fields = vec![(DESTINATION.to_owned(), Kind::StringValue(list))];
    if !to.scores.is_empty() {
        let scores = to.scores.iter().map(|(address, score)| (address.clone(), Kind::NumberValue(*score)));
        fields.push((format!("{DESTINATION}-scores"), Kind::StructValue(structure(scores))));
    }
    let response =
        CommonResponse { header_mutation: Some(mutation(set, remove)), body_mutation: None, clear_route_cache: true };
    ProcessingResponse {
        reply: Some(Reply::RequestHeaders(Wrapped { response: Some(response) })),
        dynamic_metadata: Some(structure([(BALANCER.to_owned(), Kind::StructValue(structure(fields)))])),
    }
}

pub(crate) fn response_headers(set: Headers, remove: Vec<String>) -> ProcessingResponse {
    let response = CommonResponse { header_mutation: Some(mutation(set, remove)), ..CommonResponse::default() };
    Reply::ResponseHeaders(Wrapped { response: Some(response) }).into()
}

/// Even an empty body makes one message.
pub(crate) fn chunks(
    body: Bytes,
    is_last: bool,
    side: fn(Wrapped) -> Reply,
) -> impl Iterator<Item = ProcessingResponse> {
    (0..body.len().max(1)).step_by(CHUNK_BYTES).map(move |start| {
        let end = body.len().min(start + CHUNK_BYTES);
        let chunk = Chunk { body: body.slice(start..end), end_of_stream: is_last && end == body.len() };
        let body_mutation = Some(BodyMutation { streamed_response: Some(chunk) });
        side(Wrapped { response: Some(CommonResponse { body_mutation, ..CommonResponse::default() }) }).into()
    })
}

pub(crate) fn immediate(refusal: &Refusal) -> ProcessingResponse {
    let reason = refusal.reason.map(|reason| vec![("x-llm-d-request-dropped-reason".to_owned(), reason.to_owned())]);
    let headers = reason.map(|reason| mutation(reason, Vec::new()));
    Reply::Immediate(ImmediateResponse { status: Some(refusal.status.as_u16().into()), headers, body: refusal.body() })
        .into()
}

fn mutation(set: Headers, remove_headers: Vec<String>) -> HeaderMutation {
    let option = |(key, value): (String, String)| HeaderOption {
        header: Some(Header { key, value: Bytes::new(), raw_value: value.into() }),
        append_action: OVERWRITE_OR_ADD,
    };
    HeaderMutation { set_headers: set.into_iter().map(option).collect(), remove_headers }
}

fn structure(fields: impl IntoIterator<Item = (String, Kind)>) -> Struct {
    Struct { fields: fields.into_iter().map(|(key, kind)| (key, Value { kind: Some(kind) })).collect() }
}

impl Metadata {
    /// The endpoints that the proxy allows, if it says.
    pub(crate) fn subset(&self) -> Option<Subset> {
        let hint = self.get("envoy.lb.subset_hint", "x-gateway-destination-endpoint-subset")?;
        let values =
            if let Some(Kind::ListValue(list)) = &hint.kind { &list.values[..] } else { std::slice::from_ref(hint) };
        Some(Subset::new(values.iter().filter_map(text)))
    }

    /// The endpoint that answered.
    pub(crate) fn served(&self) -> Option<&str> {
        text(self.get(BALANCER, "x-gateway-destination-endpoint-served")?)
    }

    fn get(&self, namespace: &str, key: &str) -> Option<&Value> {
        self.filter_metadata.get(namespace)?.fields.get(key)
    }
}

fn text(value: &Value) -> Option<&str> {
    if let Some(Kind::StringValue(text)) = &value.kind { Some(text) } else { None }
}
