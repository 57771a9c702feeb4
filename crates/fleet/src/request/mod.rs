//! Reads a client's request into what the scheduler knows of it.

pub(crate) mod prompt;
mod spans;
mod tokens;

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Request};
use kvloom_api::outline::Outline;
use kvloom_api::{
    ApiError, ApiType, DATA_PARALLEL_RANK, JsonObject, conversation_name, edited_body, limits, requested_rank,
};
use kvloom_disagg::{Call, EncoderLeg};
use kvloom_net::headers::{FAIRNESS_ID, FIRST_TOKEN_TARGET, MODEL_REWRITE, TOKEN_TARGET, control};
use kvloom_net::intake::Sender;
use kvloom_net::keys::{KeyHolder, Tenant};
use kvloom_route::profiles::Handler;
use kvloom_route::{ConversationId, Prompt, PromptBuilder, PromptKind, Role, RoutingRequest, Seconds, Selector};
use serde::Serialize;

use self::prompt::Fields;
use crate::Fleet;
use crate::discovery::{Pool, Restorer};

/// A request as a face has received it.
pub struct Incoming<'a> {
    /// `None` on a route that generates nothing, such as `/tokenize`.
    pub api: Option<ApiType>,
    pub headers: &'a HeaderMap,
    pub body: Bytes,
    /// Whether the body must be a JSON object. If not, it is left unread.
    pub is_json: bool,
    /// Whether the request only has a worker compute documents ahead of their use.
    pub warms_spans: bool,
    /// A field that the body is refused without.
    pub required_field: Option<&'static str>,
    /// Set if the router has several keys, each of which is a tenant.
    pub key_holder: Option<KeyHolder>,
    /// The tenant whose salt the body is to be given.
    pub tenant: Option<&'a Tenant>,
}

impl<'a> Incoming<'a> {
    pub fn new(api: Option<ApiType>, headers: &'a HeaderMap, body: Bytes) -> Self {
        Self {
            api,
            headers,
            body,
            is_json: true,
            warms_spans: false,
            required_field: None,
            key_holder: None,
            tenant: None,
        }
    }

    /// Puts the tenant's salt into the body. Returns the new body, if there is one.
    fn add_salt(&mut self) -> Result<Option<Bytes>, ApiError> {
        match self.tenant.map_or(Ok(None), |tenant| tenant.salted_body(&self.body)) {
            Ok(Some(salted)) => {
                self.body = edited_body(&self.body, salted);
                Ok(Some(self.body.clone()))
            }
            Err(error) if self.is_json => Err(ApiError::schema("body", error.to_string())),
            Ok(None) | Err(_) => Ok(None),
        }
    }
}

/// A request that is ready for the scheduler and for workers.
pub struct Prepared {
    pub request: RoutingRequest,
    /// The body to send on, if it is not the client's.
    pub edited_body: Option<Bytes>,
    /// The model as the client named it.
    pub model: Option<String>,
    /// Set if the model was rewritten.
    pub restorer: Option<Restorer>,
    /// The priority of the InferenceObjective that the request names.
    pub objective: Option<i32>,
    /// How long it took to ask for the prompt's tokens, if they were asked for.
    pub tokenize_time: Option<Seconds>,
}

impl Fleet {
    /// A fleet that routes by a stage's header stands behind a coordinator, whose legs have that header.
    pub fn sender(&self, headers: &HeaderMap) -> Sender {
        match &self.config.scheduler.selector {
            Selector::Profiles(Handler::Header { names, .. })
                if names.iter().any(|name| headers.contains_key(name)) =>
            {
                Sender::Coordinator
            }
            _ => Sender::Client,
        }
    }

    pub async fn read_request(&self, mut incoming: Incoming<'_>) -> Result<Prepared, ApiError> {
        let salted = incoming.add_salt()?;
        let (pool, headers) = (self.config.pool.as_ref().and_then(|_| self.pool()), incoming.headers);
        let (mut request, mut adapter) = self.read_body(&incoming, &incoming.body)?;
        let (model, objective) = (request.model.clone(), pool.as_ref().and_then(|pool| pool.priority(headers)));
        let (mut edited, mut restorer) = (salted, None);
        if let Some(name) = model.as_deref().or(incoming.required_field.map(|_| ""))
            && let Some(target) = self.rewrite(pool.as_deref(), headers, name)
        {
            (request, adapter) =
                self.read_body(&incoming, edited.insert(with_field(&incoming.body, "model", target)?))?;
            restorer = Some(Restorer::new(name, target));
        }
        // Other engines ignore `lora_path`, so it counts only if a worker lists that adapter.
        let is_listed = |name: &String| self.lock().members.values().any(|member| member.lists(name) == Some(true));
        request.model = adapter.filter(is_listed).or(request.model);
        if let Some(priority) = self.priority_for_worker(&incoming, request.priority, objective) {
            edited = Some(with_field(edited.as_ref().unwrap_or(&incoming.body), "priority", priority)?);
        }
        let body = edited.as_ref().unwrap_or(&incoming.body);
        request.priority =
            objective.map_or_else(|| self.own_priority(&incoming, pool.as_deref(), request.priority), i64::from);
        request.sheddable = objective.is_some_and(|priority| priority < 0);
        request.bytes = body.len() as u64;
        request.is_utility = incoming.api.is_none() && !incoming.warms_spans;
        // A sidecar reads the request itself, so it may split one that the picker's parsers do not take.
        request.never_pull = incoming.api.is_none();
        request.never_split = incoming.api.is_none() && (incoming.warms_spans || !self.config.scheduler.behind_sidecar);
        // Only the worker that stores a follow-up's history can tokenize or prefill it.
        let is_follow_up = request.previous_response.is_some();
        request.never_split |= is_follow_up && !self.config.scheduler.behind_sidecar;
        self.read_headers(&incoming, body, &mut request)?;
        let mut tokenize_time = None;
        if let Some(api) = incoming.api {
            request.media = self.media(api, body, &request);
            if request.prompt.is_plain() && !is_follow_up && (self.config.events.is_some() || self.renderer.is_some()) {
                let started = self.now();
                // Boxed, so that requests that are not tokenized do not carry its state.
                Box::pin(self.tokenize(api, headers, body, &mut request)).await;
                tokenize_time = Some(self.now() - started);
            }
        }
        Ok(Prepared { request, edited_body: edited, model, restorer, objective, tokenize_time })
    }

    /// Also returns the name of an adapter that the body asks for apart from its `model`.
    fn read_body(&self, incoming: &Incoming, body: &Bytes) -> Result<(RoutingRequest, Option<String>), ApiError> {
        if !incoming.is_json {
            return Ok(Default::default());
        }
        let (required, outline) = (incoming.required_field, Outline::of(body));
        let fields = Fields::read(&outline)?;
        let adapter = fields.as_ref().and_then(Fields::adapter_name);
        let (request, lacking) = match fields {
            Some(fields) if incoming.warms_spans => (fields.warming_request(), None),
            Some(fields) => (
                fields.request(incoming.api, self.config.auto_spans.as_ref()),
                required.filter(|field| !fields.has(field)),
            ),
            None => {
                let object = parse(body)?;
                (
                    RoutingRequest { model: object.get("model"), ..Default::default() },
                    required.filter(|field| !object.contains(field)),
                )
            }
        };
        lacking
            .map_or(Ok((request, adapter)), |field| Err(ApiError::schema("body", format!("the body has no `{field}`"))))
    }

    /// The model that replaces the client's. An InferenceModelRewrite stands over llm-d's header.
    fn rewrite<'a>(&self, pool: Option<&'a Pool>, headers: &'a HeaderMap, model: &str) -> Option<&'a str> {
        let by_rule = pool.filter(|pool| !pool.rewrites.is_empty()).and_then(|pool| pool.rewrites.draw(model));
        by_rule
            .or_else(|| self.config.rules.as_ref().and_then(|_| control(headers, MODEL_REWRITE)))
            .filter(|&target| target != model)
    }

    /// What the body's own priority counts for. A client may always yield to others, but it cannot put itself before
    /// other tenants, or before a gateway's objectives. llm-d's flow control and profiles go by objectives alone.
    fn own_priority(&self, incoming: &Incoming, pool: Option<&Pool>, priority: i64) -> i64 {
        let scheduler = &self.config.scheduler;
        if scheduler.flow_control.is_some() || scheduler.runs_profiles() {
            0
        } else if incoming.key_holder.is_some() || scheduler.behind_sidecar && pool.is_some_and(Pool::has_objectives) {
            priority.min(0)
        } else {
            priority
        }
    }

    /// The `priority` to write into the body, where lower goes first, if the client's must not stand.
    fn priority_for_worker(&self, incoming: &Incoming, own: i64, objective: Option<i32>) -> Option<i64> {
        if incoming.is_json && self.config.rules.as_ref().is_some_and(|rules| rules.propagates_priority) {
            Some(-i64::from(objective.unwrap_or(0)))
        } else {
            (incoming.key_holder.is_some() && own > 0).then_some(0)
        }
    }

    /// What the scheduler has no use for is left to the worker.
    fn read_headers(&self, incoming: &Incoming, body: &[u8], request: &mut RoutingRequest) -> Result<(), ApiError> {
        let (config, headers) = (&self.config, incoming.headers);
        if config.data_parallel_size > 1 {
            request.rank = requested_rank(headers, &DATA_PARALLEL_RANK, config.data_parallel_size)?;
        }
        // A request that has no prompt is no turn of a conversation.
        if config.scheduler.policy.affinity.is_some() && request.prompt.tokens() > 0 {
            let model = request.model.as_deref().unwrap_or_default();
            request.conversation = conversation_name(headers, body)?.map(|name| ConversationId::new(model, &name));
        }
        let mut agent_headers = config.rules.iter().flat_map(|rules| &rules.agent_headers);
        let agent = || agent_headers.find_map(|name| headers.get(name)?.to_str().ok().filter(|id| !id.is_empty()));
        request.tenant = match incoming.key_holder {
            Some(KeyHolder(number)) => number.to_string(),
            None => control(headers, FAIRNESS_ID).or_else(agent).unwrap_or_default().to_owned(),
        };
        if config.rules.is_some() {
            let seconds =
                |names| control(headers, names)?.parse().ok().filter(|&ms: &f64| ms > 0.0).map(|ms| ms / 1000.0);
            (request.first_token_target, request.token_target) = (seconds(FIRST_TOKEN_TARGET), seconds(TOKEN_TARGET));
            let preferences = headers.get_all("prefer").iter().filter_map(|list| list.to_str().ok());
            let mut preferences = preferences.flat_map(|list| list.split(',')).filter_map(|one| one.split(';').next());
            request.only_if_cached = preferences.any(|one| one.trim().eq_ignore_ascii_case("if-available"));
        }
        if config.scheduler.runs_profiles() {
            let text =
                |(name, value): (&HeaderName, &HeaderValue)| Some((name.to_string(), value.to_str().ok()?.to_owned()));
            request.headers = headers.iter().filter_map(text).collect();
        }
        Ok(())
    }

    /// The items that encode workers would be sent, in the order in which a router or a sidecar sends them.
    fn media(&self, api: ApiType, body: &Bytes, request: &RoutingRequest) -> Vec<Prompt> {
        let may_have_any = self.has(Role::Encode) && (api == ApiType::Generate || !request.prompt.is_plain());
        let whole = may_have_any.then(|| Call::new(api, Request::new(body.clone())).ok()).flatten();
        let item = |EncoderLeg { call, identity }| {
            let salt: String = call.body.get("cache_salt").unwrap_or_default();
            let mut prompt =
                PromptBuilder::new(PromptKind::Completion, request.model.as_deref().unwrap_or_default(), &salt);
            match identity {
                Some(identity) => prompt.attachment(identity.as_bytes()),
                None => prompt.attachment(&call.body.to_bytes()),
            }
            prompt.finish()
        };
        whole.iter().flat_map(|whole| whole.encoder_legs("")).take(limits::IMAGES).map(item).collect()
    }
}

/// The edited copy stays counted against the budget for bodies.
fn with_field(body: &Bytes, name: &str, value: impl Serialize) -> Result<Bytes, ApiError> {
    let mut object = parse(body)?;
    object.set(name, value);
    Ok(edited_body(body, object.to_bytes()))
}

fn parse(body: &Bytes) -> Result<JsonObject, ApiError> {
    JsonObject::parse(body.clone()).map_err(|error| ApiError::schema("body", error.to_string()))
}
