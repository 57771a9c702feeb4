//! Embeddings and reranking, in vLLM's shapes.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Serialize;
use serde_json::json;

use crate::apis::completions::{prompt, prompts_by};
use crate::json::{Field, Object, to_json};
use crate::request::options::cache_salt;
use crate::{ApiError, Header, Prompt, limits};

/// What a model does, which decides the routes that it serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Task {
    Generate,
    Embed,
    Rerank,
}

impl Task {
    pub const POOLING_ROUTES: [(&str, Task); 4] = [
        ("/v1/embeddings", Task::Embed),
        ("/v1/rerank", Task::Rerank),
        ("/v2/rerank", Task::Rerank),
        ("/rerank", Task::Rerank),
    ];

    /// What serving `path` takes.
    pub fn of_path(path: &str) -> Task {
        Self::POOLING_ROUTES.into_iter().find(|&(listed, _)| listed == path).map_or(Task::Generate, |(_, task)| task)
    }

    /// The error for a request to `path` that names `model`, which does this task and not the route's.
    pub fn refusal(self, model: &str, path: &str) -> ApiError {
        let describe = |task| match task {
            Task::Generate => "generates text",
            Task::Embed => "makes embeddings",
            Task::Rerank => "reranks documents",
        };
        let (own, needed) = (describe(self), describe(Task::of_path(path)));
        ApiError::bad_value("model", format!("The model `{model}` {own}, and {path} needs one that {needed}."))
    }
}

/// A request for embeddings, or to rerank documents.
pub struct Pooling {
    pub model: Option<String>,
    /// Present when reranking.
    pub query: Option<String>,
    /// What is embedded or ranked. Not empty.
    pub inputs: Vec<Prompt>,
    /// The field that holds them.
    pub param: &'static str,
    /// The tokens to cut each input to, or `usize::MAX` for the model's limit. Without it a long input is refused.
    pub truncate: Option<usize>,
    pub dimensions: Option<usize>,
    /// How many of the best documents the reply lists, if not all.
    pub top_n: Option<usize>,
    pub cache_salt: Option<String>,
    is_base64: bool,
}

impl Pooling {
    pub fn parse(task: Task, body: &[u8]) -> Result<Pooling, ApiError> {
        let body = Object::from_body(body)?;
        let param = if task == Task::Rerank { "documents" } else { "input" };
        let (field, mut query) = (body.require(param)?, None);
        let inputs = if task == Task::Rerank {
            query = Some(body.require("query")?.string()?);
            field.list(limits::POOLING_INPUTS)?.iter().map(document).collect::<Result<_, _>>()?
        } else {
            // An empty text has an embedding, as in sentence-transformers.
            prompts_by(&field, limits::POOLING_INPUTS, |item| {
                if item.is_string() { item.string().map(Prompt::Text) } else { prompt(item) }
            })?
        };
        if Vec::is_empty(&inputs) {
            return Err(field.invalid("must not be empty"));
        }
        let truncation =
            |field: &Field| if field.integer()? == -1 { Ok(usize::MAX) } else { field.count(1..=usize::MAX) };
        Ok(Pooling {
            model: body.read("model", Field::string)?.filter(|model| !model.is_empty()),
            query,
            inputs,
            param,
            truncate: body.read("truncate_prompt_tokens", truncation)?,
            dimensions: body.count("dimensions", 1..=usize::MAX)?,
            top_n: body.count("top_n", 0..=usize::MAX)?.filter(|&count| count > 0),
            cache_salt: cache_salt(&body)?,
            is_base64: body.read("encoding_format", |format| format.one_of(&["float", "base64"]))? == Some("base64"),
        })
    }

    /// The indexes of the documents that the reply lists, the best first. Each of `outputs` is one score.
    pub fn ranking(&self, outputs: &[Vec<f32>]) -> Vec<usize> {
        let mut order = Vec::from_iter(0..outputs.len());
        order.sort_by(|&a, &b| outputs[b][0].total_cmp(&outputs[a][0]));
        order.truncate(self.top_n.unwrap_or(usize::MAX));
        order
    }

    pub fn text(&self, index: usize) -> Option<&str> {
        if let Prompt::Text(text) = &self.inputs[index] { Some(text) } else { None }
    }

    /// `outputs` has a vector for each input, and all inputs together had `tokens` tokens.
    pub fn reply(&self, Header { request_id, created, model }: &Header, outputs: &[Vec<f32>], tokens: usize) -> String {
        let usage = Usage { prompt_tokens: tokens, total_tokens: tokens };
        if self.query.is_some() {
            let result = |index| json!({"index": index, "document": {"text": self.text(index)}, "relevance_score": outputs[index][0]});
            let results = Vec::from_iter(self.ranking(outputs).into_iter().map(result));
            return to_json(
                &json!({"id": format!("rerank-{request_id}"), "model": model, "usage": usage, "results": results}),
            );
        }
        let entries = outputs.iter().enumerate().map(|(index, floats)| {
            let packed = || BASE64_STANDARD.encode(Vec::from_iter(floats.iter().flat_map(|x| x.to_le_bytes())));
            let embedding = if self.is_base64 { Vector::Base64(packed()) } else { Vector::Floats(floats) };
            Entry { index, object: "embedding", embedding }
        });
        to_json(&Embeddings {
            id: format!("embd-{request_id}"),
            object: "list",
            created: *created,
            model,
            data: entries.collect(),
            usage,
        })
    }
}

/// A text, or Cohere's object that holds one.
fn document(item: &Field) -> Result<Prompt, ApiError> {
    if item.text().starts_with('{') { item.object()?.require("text")?.string() } else { item.string() }
        .map(Prompt::Text)
}

#[derive(Serialize)]
struct Embeddings<'a> {
    id: String,
    object: &'static str,
    created: u64,
    model: &'a str,
    data: Vec<Entry<'a>>,
    usage: Usage,
}

#[derive(Serialize)]
struct Entry<'a> {
    index: usize,
    object: &'static str,
    embedding: Vector<'a>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Vector<'a> {
    Floats(&'a [f32]),
    Base64(String),
}

#[derive(Serialize)]
struct Usage {
    prompt_tokens: usize,
    total_tokens: usize,
}
