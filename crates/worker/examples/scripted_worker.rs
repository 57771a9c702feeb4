//! A worker for `tests/agents` that reads requests and writes replies as an engine does, with a script for a model.
//!
//! It takes a model name and a JSON list of calls, each a name and arguments. It makes one a turn, then repeats the last
//! tool's result. It prints each conversation to standard error.

use std::sync::Arc;

use axum::body::Bytes;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use kvloom_api::{ApiError, ApiType, CallDelta, Finish, Generated, Header, Output, Prompt, PromptInfo, Request, Usage};
use kvloom_api::{StreamEvent, model_list, sse};
use serde_json::{Value, json};

const USAGE: Usage = Usage { prompt_tokens: 10, cached_tokens: 0, recomputed_tokens: 0, completion_tokens: 10 };

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, model, script] =
        <[String; 3]>::try_from(Vec::from_iter(std::env::args())).map_err(|_| "usage: MODEL CALLS")?;
    let calls: Arc<[(String, Value)]> = serde_json::from_str::<Vec<_>>(&script)?.into();
    let models = Json(model_list(&[model], 1 << 20, 0));
    let mut app = Router::new().route("/health", get(())).route("/v1/models", get(models));
    for api in [ApiType::Chat, ApiType::Responses, ApiType::Messages] {
        let calls = calls.clone();
        let handle =
            async move |body: Bytes| answer(api, &body, &calls).unwrap_or_else(|error| api.error_response(error));
        app = app.route(api.path(), post(handle));
    }
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    eprintln!("listening on http://{}", listener.local_addr()?);
    Ok(axum::serve(listener, app).await?)
}

fn answer(api: ApiType, body: &[u8], calls: &[(String, Value)]) -> Result<Response, ApiError> {
    let (request, mut reply) = api.parse(body)?;
    let model = request.model.clone().unwrap_or_default();
    let header = Header { request_id: format!("{:x}", fastrand::u64(..)), created: 0, model };
    let stretches = generate(&request, calls).into_iter().map(|stretch| Output { usage: USAGE, ..stretch });
    if !request.stream {
        let mut whole = Output::default();
        stretches.for_each(|stretch| whole.append(stretch));
        let generated = Generated { choices: vec![whole], usage: USAGE, kv_transfer_params: None };
        return Ok(([(CONTENT_TYPE, "application/json")], reply.whole(&header, &generated)).into_response());
    }
    let mut events = [reply.ping(&header), reply.ping(&header)].concat();
    for stretch in stretches {
        events.extend(stretch.reasoning.is_empty().then(|| reply.ping(&header)).into_iter().flatten());
        events.extend(reply.chunks(&header, stretch));
    }
    events.extend(reply.close(&header, Ok(USAGE)));
    let write = |StreamEvent { name, data }| match name {
        Some(name) => format!("event: {name}\ndata: {data}\n\n"),
        None => format!(": ping\n\ndata: {data}\n\n"),
    };
    Ok(([(CONTENT_TYPE, sse::CONTENT_TYPE)], events.into_iter().map(write).collect::<String>()).into_response())
}

fn generate(request: &Request, calls: &[(String, Value)]) -> Vec<Output> {
    let [Prompt::Chat(chat)] = &request.prompts[..] else { unreachable!("these APIs carry conversations") };
    eprintln!("asked {}", json!({"messages": chat.messages, "tools": chat.tools()}));
    let results: Vec<_> = chat.messages.iter().filter(|message| message["role"] == "tool").collect();
    let offered = request.tools.iter().flat_map(|tools| &tools.functions);
    let mut stretches =
        vec![Output { prompt: Some(PromptInfo::default()), reasoning: "Let me see.".into(), ..Output::default() }];
    match calls.get(results.len()).filter(|(name, _)| offered.clone().any(|function| function.name == *name)) {
        Some((name, arguments)) => {
            let (mut name, letters) = (Some(name.clone()), Vec::from_iter(arguments.to_string().chars()));
            let piece = |piece: &[char]| CallDelta { index: 0, name: name.take(), arguments: piece.iter().collect() };
            stretches
                .extend(letters.chunks(5).map(piece).map(|call| Output { calls: vec![call], ..Output::default() }));
            stretches.push(Output { finish: Some(Finish::ToolCalls), ..Output::default() });
        }
        None => {
            let result = results.last().and_then(|result| result["content"].as_str()).unwrap_or("nothing");
            stretches.push(Output {
                text: format!("The tool said: {result}"),
                finish: Some(Finish::End),
                ..Output::default()
            });
        }
    }
    stretches
}
