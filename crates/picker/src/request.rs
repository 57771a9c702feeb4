//! Turns a request's head and body into a job.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue};
use kvloom_api::outline::Outline;
use kvloom_api::{ApiType, JsonObject};
use kvloom_config::{Parser, Route};
use kvloom_fleet::discovery::{Pool, with_model};
use kvloom_fleet::prompt::Fields;
use kvloom_net::headers::{FAIRNESS_ID, FIRST_TOKEN_TARGET, MODEL_REWRITE, TOKEN_TARGET, control};
use kvloom_net::intake::Sender;
use kvloom_route::Demand;
use kvloom_route::profiles::{Handler, Job};
use xxhash_rust::xxh3::xxh3_64;

use crate::Picker;
use crate::proto::HttpHeaders;
use crate::refusal::Refusal;

const DEFAULT_FLOW: &str = "default-flow";

/// Of a request or a response.
#[derive(Default)]
pub(crate) struct Head {
    /// Without its query.
    pub path: String,
    pub status: Option<http::StatusCode>,
    pub headers: HeaderMap,
}

impl From<HttpHeaders> for Head {
    fn from(message: HttpHeaders) -> Self {
        let mut head = Self::default();
        for header in message.headers.into_iter().flat_map(|list| list.headers) {
            let value = if header.raw_value.is_empty() { header.value } else { header.raw_value };
            match header.key.as_str() {
                ":path" => head.path = String::from_utf8_lossy(&value).split('?').next().unwrap_or_default().to_owned(),
                ":status" | "status" => head.status = head.status.or(http::StatusCode::from_bytes(&value).ok()),
                name => {
                    if let (Ok(name), Ok(value)) = (HeaderName::try_from(name), HeaderValue::from_maybe_shared(value)) {
                        _ = head.headers.try_append(name, value);
                    }
                }
            }
        }
        head
    }
}

pub(crate) struct Parsed {
    pub job: Job,
    /// As it will be sent on.
    pub body: Bytes,
    /// `None` on a route that generates nothing.
    pub api: Option<ApiType>,
    /// As the client named it.
    pub model: String,
}

impl Picker {
    pub(crate) async fn parse(&self, head: &Head, mut body: Bytes) -> Result<Parsed, Refusal> {
        let (headers, pool) = (&head.headers, self.members.pool().unwrap_or_default());
        let priority = pool.priority(headers).unwrap_or(0);
        let (mut job, mut api, mut model, mut demand) =
            (self.job(headers, priority), None, String::new(), Demand::default());
        if let Some(route) = Parser::route(&self.config.parsers, &head.path) {
            api = api_of(route);
            (model, demand, job.max_output) = read(route, api, &body)?;
            if let Some(target) = target(&pool, headers, &model) {
                body = with_model(body, target).map_err(Refusal::bad_request)?;
                (_, demand, _) = read(route, api, &body)?;
            }
            if self.config.propagates_priority {
                let mut object = JsonObject::parse(body).map_err(Refusal::bad_request)?;
                object.set("priority", -i64::from(priority));
                body = object.to_bytes();
            }
        } else if !self.config.parsers.contains(&Parser::Passthrough) {
            return Err(Refusal::bad_request(format!("no parser takes the path {:?}", head.path)));
        }
        if let Some(api) = api.filter(|_| demand.prompt.is_plain()) {
            demand.tokens = self.tokens.of(&self.members, api, headers, &body, demand.model.as_deref()).await;
        }
        let (priority, tenant) = (-i64::from(priority), xxh3_64(job.flow.as_bytes()));
        job.demand = Arc::new(Demand { priority, tenant, bytes: body.len() as u64, ..demand });
        Ok(Parsed { job, body, api, model })
    }

    /// A picker that routes by a stage's header stands behind a coordinator, whose legs have that header.
    pub(crate) fn sender(&self, headers: &HeaderMap) -> Sender {
        match &self.config.plan.handler {
            Handler::Header { name, .. } if headers.contains_key(name.as_str()) => Sender::Coordinator,
            _ => Sender::Client,
        }
    }

    /// All that the headers say.
    pub(crate) fn job(&self, headers: &HeaderMap, priority: i32) -> Job {
        let seconds = |names| control(headers, names)?.parse().ok().filter(|&ms: &f64| ms > 0.0).map(|ms| ms / 1000.0);
        let preferences = headers.get_all("prefer").iter().filter_map(|list| list.to_str().ok());
        let mut preferences = preferences.flat_map(|list| list.split(',')).filter_map(|one| one.split(';').next());
        let text =
            |(name, value): (&HeaderName, &HeaderValue)| Some((name.to_string(), value.to_str().ok()?.to_owned()));
        let job = Job {
            priority,
            headers: headers.iter().filter_map(text).collect(),
            first_token_target: seconds(FIRST_TOKEN_TARGET),
            token_target: seconds(TOKEN_TARGET),
            only_if_cached: preferences.any(|one| one.trim().eq_ignore_ascii_case("if-available")),
            ..Job::default()
        };
        let agent = || self.config.agent_headers.iter().find_map(|name| job.header(name));
        let flow = control(headers, FAIRNESS_ID).or_else(agent).unwrap_or(DEFAULT_FLOW).to_owned();
        Job { flow, ..job }
    }
}

fn api_of(route: Route) -> Option<ApiType> {
    let named = ApiType::ALL.into_iter().find(|api| api.path().strip_prefix("/v1") == Some(route.suffix));
    named.or(route.field.ends_with("_ids").then_some(ApiType::Generate))
}

/// The model, the demand and the most tokens to generate.
fn read(route: Route, api: Option<ApiType>, body: &Bytes) -> Result<(String, Demand, Option<u64>), Refusal> {
    let (has_field, demand, max_output) = match Fields::read(&Outline::of(body)).map_err(Refusal::bad_request)? {
        Some(fields) => (fields.has(route.field), fields.demand(api, None), fields.max_output()),
        None => {
            let object = JsonObject::parse(body.clone()).map_err(Refusal::bad_request)?;
            (object.contains(route.field), Demand { model: object.get("model"), ..Demand::default() }, None)
        }
    };
    if !has_field {
        return Err(Refusal::bad_request(format!("the body has no `{}`", route.field)));
    }
    match demand.model.clone() {
        None if api != Some(ApiType::Generate) => Err(Refusal::bad_request("the body has no `model`")),
        model => Ok((model.unwrap_or_default(), demand, max_output)),
    }
}

/// A rule stands over the header.
fn target<'a>(pool: &'a Pool, headers: &'a HeaderMap, model: &str) -> Option<&'a str> {
    pool.rewrites.draw(model).or_else(|| control(headers, MODEL_REWRITE)).filter(|&target| target != model)
}
