mod errors;
mod replies;
mod requests;

use kvloom_api::{ApiType, Reply, Request};
use serde_json::{Value, json};

/// The smallest valid body of `api`, with `fields` laid over it.
fn body(api: ApiType, fields: Value) -> Vec<u8> {
    let mut body = match api {
        ApiType::Chat => json!({"messages": [{"role": "user", "content": "hi"}]}),
        ApiType::Completions => json!({"prompt": "hi"}),
        ApiType::Responses => json!({"input": "hi"}),
        ApiType::Messages => json!({"messages": [{"role": "user", "content": "hi"}], "max_tokens": 9}),
        ApiType::Generate => json!({"token_ids": [1], "sampling_params": {}}),
    };
    body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    body.to_string().into()
}

fn parse(api: ApiType, fields: Value) -> (Request, Box<dyn Reply>) {
    api.parse(&body(api, fields)).unwrap()
}
