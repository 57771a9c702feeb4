//! Reads from a request body what routing needs, and no more. Validation belongs to the worker.

use std::borrow::Cow;
use std::fmt;

use kvloom_api::ApiType;
use kvloom_route::{Prompt, PromptBuilder, PromptKind};
use serde::Deserialize;
use serde::de::{DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

#[derive(Deserialize)]
struct Fields<'a> {
    model: Option<String>,
    cache_salt: Option<String>,
    #[serde(borrow)]
    tools: Option<&'a RawValue>,
    #[serde(borrow, default)]
    messages: Vec<Message<'a>>,
    #[serde(borrow)]
    prompt: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Message<'a> {
    #[serde(borrow)]
    role: Cow<'a, str>,
    #[serde(borrow)]
    content: Option<&'a RawValue>,
    #[serde(borrow)]
    tool_calls: Option<&'a RawValue>,
}

/// The keys do not depend on white space, on the order of a request's or a message's fields, or on how the
/// text of a message or prompt is escaped.
pub(crate) fn read(api: ApiType, body: &[u8]) -> serde_json::Result<Prompt> {
    let fields: Fields = serde_json::from_slice(body)?;
    let (model, salt) = (fields.model.unwrap_or_default(), fields.cache_salt.unwrap_or_default());
    match api {
        ApiType::Chat | ApiType::Messages | ApiType::Responses => {
            let mut builder = PromptBuilder::new(PromptKind::Conversation, &model, &salt);
            add_json(&mut builder, fields.tools);
            builder.end_message();
            for message in fields.messages {
                builder.text(&message.role);
                add_content(&mut builder, message.content)?;
                add_json(&mut builder, message.tool_calls);
                builder.end_message();
            }
            Ok(builder.finish())
        }
        ApiType::Completions | ApiType::Generate => {
            let mut builder = PromptBuilder::new(PromptKind::Completion, &model, &salt);
            add_content(&mut builder, fields.prompt)?;
            Ok(builder.finish())
        }
    }
}

/// Templates print such values with their keys in the client's order, so the order stays part of the key.
fn add_json(builder: &mut PromptBuilder, json: Option<&RawValue>) {
    for word in json.map_or("", RawValue::get).split_ascii_whitespace() {
        builder.text(word);
    }
}

fn add_content(builder: &mut PromptBuilder, content: Option<&RawValue>) -> serde_json::Result<()> {
    content.map_or(Ok(()), |content| Content(builder).deserialize(content))
}

/// Feeds a builder with text, token ids, content parts or lists of these, without building a tree. A batch of
/// prompts is joined, so it matches by its first and weighs as much as all.
struct Content<'b>(&'b mut PromptBuilder);

#[derive(Deserialize)]
#[serde(field_identifier, rename_all = "snake_case")]
enum PartField {
    Text,
    ImageUrl,
    AudioUrl,
    VideoUrl,
    InputAudio,
    #[serde(other)]
    Other,
}

impl<'de> DeserializeSeed<'de> for Content<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Content<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("text, a token id, a content part or a list of them")
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<(), E> {
        self.0.text(text);
        Ok(())
    }

    fn visit_u64<E: Error>(self, id: u64) -> Result<(), E> {
        self.0.token(id.try_into().map_err(E::custom)?);
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while items.next_element_seed(Content(self.0))?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut part: A) -> Result<(), A::Error> {
        while let Some(field) = part.next_key()? {
            match field {
                PartField::Text => part.next_value_seed(Content(self.0))?,
                PartField::ImageUrl | PartField::AudioUrl | PartField::VideoUrl | PartField::InputAudio => {
                    self.0.attachment(part.next_value::<&RawValue>()?.get().as_bytes());
                }
                PartField::Other => _ = part.next_value::<IgnoredAny>()?,
            }
        }
        Ok(())
    }
}
