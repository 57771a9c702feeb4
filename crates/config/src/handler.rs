//! Reads a profile handler from its parameters.

use kvloom_api::STAGE_HEADERS;
use kvloom_route::PolicyConfig;
use serde::Deserialize;

use crate::Fault;
use crate::parameters::{Kind, Link, Parameters};

#[derive(Clone)]
pub(crate) struct HandlerSpec {
    pub form: Form,
    pub primary_port: Option<u16>,
}

#[derive(Clone)]
pub(crate) enum Form {
    Policy(PolicyConfig),
    Single,
    Header { names: Vec<String>, default: Named },
    Stages { decode: Named, prefill: Box<StageSpec>, encode: Box<StageSpec>, order: StageOrder },
}

/// A profile's name, and where it is written or would be.
#[derive(Clone)]
pub(crate) struct Named {
    pub path: String,
    pub name: String,
    pub is_default: bool,
}

#[derive(Clone)]
pub(crate) struct StageSpec {
    pub profile: Named,
    pub decider: Option<Link>,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum StageOrder {
    #[default]
    DecodeFirst,
    PrefillFirst,
}

/// `None` if that is no type of handler.
pub(crate) fn read(r#type: &str, given: &mut Parameters) -> Result<Option<HandlerSpec>, Fault> {
    let (form, primary_port) = match r#type {
        "single-profile-handler" => return given.none(Some(HandlerSpec { form: Form::Single, primary_port: None })),
        "kvloom-profile-handler" => (Form::Policy(policy(given)?), None),
        "data-parallel-profile-handler" => (Form::Single, Some(given.given("primaryPort")?.unwrap_or(8000))),
        "header-profile-handler" => {
            let is_usual = |name: &String| STAGE_HEADERS.iter().any(|usual| usual.eq_ignore_ascii_case(name));
            let own = given.given("headerName")?.filter(|name| !is_usual(name));
            let names = own.map_or_else(|| STAGE_HEADERS.map(str::to_owned).into(), |name| vec![name]);
            (Form::Header { names, default: profile(given, "defaultProfile", "decode")? }, None)
        }
        "disagg-profile-handler" => (stages(given)?, None),
        "pd-profile-handler" => {
            given.consumes(&[Kind::PrefixProducer])?.ignore("prefixPluginType prefixPluginName");
            let mut form = stages(given)?;
            if let Form::Stages { prefill, .. } = &mut form {
                let (path, name) = (given.place("deciderPluginName"), "prefix-based-pd-decider".to_owned());
                prefill.decider.get_or_insert(Link { path, name, kind: Kind::Decider });
            }
            (form, given.given("primaryPort")?)
        }
        _ => return Ok(None),
    };
    given.done(Some(HandlerSpec { form, primary_port }))
}

fn policy(given: &mut Parameters) -> Result<PolicyConfig, Fault> {
    let mut config = PolicyConfig::default();
    if let Some(name) = given.given::<String>("policy")? {
        config.policy = name.parse().map_err(|error| given.fault("policy", error))?;
    }
    config.min_split_tokens = given.take("minSplitTokens")?.unwrap_or(config.min_split_tokens);
    config.max_in_flight = given.given("maxInFlight")?;
    config.queue_limit.requests = given.take("maxQueueRequests")?.unwrap_or(config.queue_limit.requests);
    Ok(config)
}

fn profile(given: &mut Parameters, key: &str, default: &str) -> Result<Named, Fault> {
    let name = given.given::<String>(key)?;
    Ok(Named { path: given.place(key), is_default: name.is_none(), name: name.unwrap_or_else(|| default.to_owned()) })
}

/// What is left of the old, flat form after the nested one has been read is unknown, so the two cannot be mixed.
fn stages(given: &mut Parameters) -> Result<Form, Fault> {
    let is_nested = given.has("profiles") || given.has("deciders");
    let [decode, prefill, encode, prefill_decider, encode_decider] = if is_nested {
        ["profiles.decode", "profiles.prefill", "profiles.encode", "deciders.prefill", "deciders.encode"]
    } else {
        let decider =
            if given.has("prefillDeciderPluginName") { "prefillDeciderPluginName" } else { "deciderPluginName" };
        ["decodeProfile", "prefillProfile", "encodeProfile", decider, "encodeDeciderPluginName"]
    };
    let mut stage = |key, default, decider| {
        let profile = profile(given, key, default)?;
        Ok::<_, Fault>(Box::new(StageSpec { profile, decider: given.link(decider, Kind::Decider)? }))
    };
    let (prefill, encode) = (stage(prefill, "prefill", prefill_decider)?, stage(encode, "encode", encode_decider)?);
    let order = given.take("stageOrder")?.unwrap_or_default();
    if order == StageOrder::PrefillFirst && prefill.decider.is_some() {
        return Err(
            given.fault(prefill_decider, "with stageOrder prefill-first, prefill always runs and takes no decider")
        );
    }
    Ok(Form::Stages { decode: profile(given, decode, "decode")?, prefill, encode, order })
}
