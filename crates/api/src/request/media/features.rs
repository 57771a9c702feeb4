//! A generate request's `features`: the media behind the placeholders among its tokens.

use std::ops::Range;

use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use crate::json::{Field, Object};
use crate::request::prompt::token_ids;
use crate::{ApiError, JsonObject, limits};

pub(super) const IMAGE: &str = "image";

/// In the prompt's order. They lie within the prompt, and apart.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Features(pub Vec<Feature>);

#[derive(Clone, Debug, PartialEq)]
pub struct Feature {
    pub modality: String,
    pub hash: String,
    pub tokens: Range<usize>,
    /// What the worker that rendered it needs to encode it. `None` asks for a look-up by hash.
    pub data: Option<String>,
}

impl Feature {
    pub fn image(hash: String, tokens: Range<usize>, data: Option<String>) -> Feature {
        Feature { modality: IMAGE.into(), hash, tokens, data }
    }

    /// A prompt that has nothing else, made as llm-d makes it from the prompt `ids` that this is a feature of.
    pub fn alone(&self, ids: &[u32]) -> (Vec<u32>, Features) {
        let alone = [ids[0]].into_iter().chain(self.tokens.clone().map(|_| ids[self.tokens.start])).collect();
        (alone, Features(vec![Feature { tokens: 1..1 + self.tokens.len(), ..self.clone() }]))
    }
}

impl Features {
    /// The tokens and the features of a generate request, checked against each other and no further.
    pub fn of_request(request: &JsonObject) -> Result<(Vec<u32>, Features), ApiError> {
        let text = request.to_bytes();
        let body = Object::from_body(&text)?;
        let ids = token_ids(&body)?;
        let features = body.read("features", |field| Features::read(field, ids.len()))?;
        Ok((ids, features.unwrap_or_default()))
    }

    pub(super) fn read(field: &Field, prompt_tokens: usize) -> Result<Features, ApiError> {
        let object = field.object()?;
        let table = |name| Ok::<_, ApiError>(object.read(name, Field::object)?.unwrap_or_default());
        let tables = [table("mm_hashes")?, table("mm_placeholders")?, table("kwargs_data")?];
        let unhashed = tables[1].names().filter(|modality| tables[0].get(modality).is_none());
        let mut features = Vec::new();
        for modality in tables[0].names().chain(unhashed) {
            let [hashes, places, data] =
                tables.each_ref().map(|all| all.read(modality, |one| one.list(limits::MESSAGES)));
            let (hashes, places, data) = (hashes?.unwrap_or_default(), places?.unwrap_or_default(), data?);
            if places.len() != hashes.len() || data.as_ref().is_some_and(|data| data.len() != hashes.len()) {
                return Err(field.invalid("must have lists of equal length for each modality"));
            }
            for (index, (hash, place)) in hashes.iter().zip(&places).enumerate() {
                let data = data.as_ref().map(|data| data[index].parse::<Option<String>>("a string or null"));
                let data = data.transpose()?.flatten().filter(|data| !data.is_empty());
                let (hash, tokens) = (hash.string()?, placeholder(place, prompt_tokens)?);
                features.push(Feature { modality: modality.into(), hash, tokens, data });
            }
        }
        features.sort_by_key(|feature| feature.tokens.start);
        if features.windows(2).any(|pair| pair[0].tokens.end > pair[1].tokens.start) {
            return Err(field.invalid("has placeholders that overlap"));
        }
        Ok(Features(features))
    }

    /// Only the hashes and placeholders, which is all that a router needs.
    pub fn outline(&self) -> Value {
        let place = |Feature { tokens, .. }: &Feature| json!({"offset": tokens.start, "length": tokens.len()});
        json!({"mm_hashes": self.table(|feature| json!(feature.hash)), "mm_placeholders": self.table(place)})
    }

    fn table(&self, entry: impl Fn(&Feature) -> Value) -> Value {
        let mut table = serde_json::Map::new();
        for feature in &self.0 {
            if let Value::Array(list) = table.entry(&feature.modality).or_insert_with(|| json!([])) {
                list.push(entry(feature));
            }
        }
        table.into()
    }
}

impl Serialize for Features {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut whole = self.outline();
        whole["kwargs_data"] = self.table(|feature| json!(feature.data));
        whole.serialize(serializer)
    }
}

fn placeholder(field: &Field, prompt_tokens: usize) -> Result<Range<usize>, ApiError> {
    let place = field.object()?;
    let offset = place.require("offset")?.count(0..=usize::MAX)?;
    let end = offset.checked_add(place.require("length")?.count(1..=usize::MAX)?).filter(|&end| end <= prompt_tokens);
    Ok(offset..end.ok_or_else(|| field.invalid(format_args!("reaches beyond the prompt's {prompt_tokens} tokens")))?)
}
