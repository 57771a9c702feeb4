mod auto_spans;
mod calls;
mod claims;
mod conversations;
mod errors;
mod histories;
mod kv_events;
mod mutations;
mod observing;
mod placement;
mod replies;
mod requests;
mod scrape;
mod split;
mod stored;
mod tools;

use kvloom_api::{ApiType, Generated, Header, Output, Reply, Request, Usage};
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

/// The whole reply, and the events of the stream.
fn whole_and_streamed(api: ApiType, fields: &Value, stretches: impl Fn() -> Vec<Output>) -> (Value, Vec<Value>) {
    let (mut reply, mut all) = (parse(api, fields.clone()).1, Output::default());
    stretches().into_iter().for_each(|stretch| all.append(stretch));
    let mut events: Vec<_> = stretches().into_iter().flat_map(|stretch| reply.chunks(&header(), stretch)).collect();
    events.extend(reply.close(&header(), Ok(Usage::default())));
    let events = events.iter().filter_map(|event| serde_json::from_str(&event.data).ok());
    (whole(api, fields.clone(), &generated(all)), events.collect())
}
