mod claims;
mod conversations;
mod errors;
mod kv_events;
mod mutations;
mod observing;
mod placement;
mod replies;
mod requests;
mod split;
mod tools;

use kvloom_api::{ApiType, Generated, Header, Output, Reply, Request};
use serde_json::{Value, json};

/// The smallest valid body of `api`, with `fields` laid over it.
fn body(api: ApiType, fields: Value) -> Vec<u8> {
    let mut body = match api {
        ApiType::Chat => json!({"messages": [{"role": "user", "content": "hi"}]}),
        ApiType::Completions => json!({"prompt": "hi"}),
        ApiType::Responses => json!({"input": "hi"}),
        ApiType::Messages => json!({"messages": [{"role": "user", "content": "hi"}], "max_tokens": 9}),
        ApiType::Generate => json!({"token_ids": [1]}),
    };
    body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    body.to_string().into()
}

fn parse(api: ApiType, fields: Value) -> (Request, Box<dyn Reply>) {
    api.parse(&body(api, fields)).unwrap()
}

/// Generation parameters, in the place where `api` keeps them.
fn params(api: ApiType, fields: Value) -> Value {
    if api == ApiType::Generate { json!({"sampling_params": fields}) } else { fields }
}

fn header() -> Header {
    Header { request_id: "7".into(), created: 9, model: "m".into() }
}

fn generated(output: Output) -> Generated {
    Generated { usage: output.usage, choices: vec![output], kv_transfer_params: None }
}

fn whole(api: ApiType, fields: Value, generated: &Generated) -> Value {
    serde_json::from_str(&parse(api, fields).1.whole(&header(), generated)).unwrap()
}
