//! Finding the media parts of a body, and putting edited ones back. Nothing is refused here: what a proxy cannot read,
//! it leaves for the worker to judge.

use std::ops::Range;

use bytes::Bytes;
use serde::Deserialize;
use serde_json::json;
use serde_json::value::RawValue;

use super::features::IMAGE;
use super::urls::{image_url, url_in};
use crate::json::Object;
use crate::{ApiType, JsonObject};

/// Levels of lists that are searched: the messages, their parts, and the parts of a tool's result.
const MAX_DEPTH: u32 = 3;
/// Each type of part, and its modality as `features` names it.
const KINDS: [(&str, &str); 6] = [
    ("image_url", IMAGE),
    ("input_image", IMAGE),
    ("image", IMAGE),
    ("audio_url", "audio"),
    ("input_audio", "audio"),
    ("video_url", "video"),
];

/// A content part that is an image, a sound or a video.
#[derive(Clone, Debug)]
pub struct MediaPart {
    pub modality: &'static str,
    pub json: JsonObject,
    kind: &'static str,
    /// Where it stood in the text of the list of messages.
    place: Range<usize>,
}

impl MediaPart {
    pub fn is_image(&self) -> bool {
        self.modality == IMAGE
    }

    /// Anthropic's inline images count as `data:` URLs. Inline audio has none.
    pub fn url(&self) -> Option<String> {
        let text = self.json.to_bytes();
        let part = Object::from_body(&text).ok()?;
        if self.is_image() { image_url(&part).ok()? } else { url_in(&part.get(self.kind)?).ok() }
    }

    /// Puts a file in place of the URL.
    pub fn inline(&mut self, media_type: &str, base64: &str) {
        let url = || format!("data:{media_type};base64,{base64}");
        let name = if self.is_image() { "image_url" } else { self.kind };
        if self.kind == "image" {
            self.json.set("source", json!({"type": "base64", "media_type": media_type, "data": base64}));
        } else if self.json.raw(name).is_some_and(|value| value.starts_with(b"{")) {
            self.json.edit(name, |holder| holder.set("url", url()));
        } else {
            self.json.set(if self.json.contains("url") { "url" } else { name }, url());
        }
    }
}

impl ApiType {
    /// The field that holds the conversation.
    pub const fn conversation_field(self) -> Option<&'static str> {
        match self {
            ApiType::Chat | ApiType::Messages => Some("messages"),
            ApiType::Responses => Some("input"),
            ApiType::Completions | ApiType::Generate => None,
        }
    }

    /// In order.
    pub fn media_parts(self, body: &JsonObject) -> Vec<MediaPart> {
        let mut found = Vec::new();
        if let Some(list) = self.conversation_field().and_then(|name| body.raw(name)) {
            search(list, list, 1, &mut found);
        }
        found
    }

    /// `parts` came from this very body, in this order. Every other byte stays as it is.
    pub fn put_media_parts(self, body: &mut JsonObject, parts: &[MediaPart]) {
        let Some(name) = self.conversation_field().filter(|_| !parts.is_empty()) else { return };
        let Some(list) = body.raw(name) else { return };
        let (mut edited, mut done) = (Vec::new(), 0);
        for part in parts {
            edited.extend_from_slice(&list[done..part.place.start]);
            edited.extend_from_slice(&part.json.to_bytes());
            done = part.place.end;
        }
        edited.extend_from_slice(&list[done..]);
        body.set_raw(name, edited.into());
    }

    /// Makes `part` the whole conversation of `body`.
    pub fn set_lone_part(self, body: &mut JsonObject, part: &MediaPart) {
        if let Some(name) = self.conversation_field() {
            body.set_raw(name, [&br#"[{"role":"user","content":["#[..], &part.json.to_bytes(), b"]}]"].concat().into());
        }
    }
}

#[derive(Deserialize)]
struct Item<'a> {
    #[serde(rename = "type")]
    kind: Option<String>,
    #[serde(borrow, alias = "output")]
    content: Option<&'a RawValue>,
}

/// `list` is a part of `whole`.
fn search(whole: &Bytes, list: &[u8], depth: u32, found: &mut Vec<MediaPart>) {
    for raw in serde_json::from_slice::<Vec<&RawValue>>(list).unwrap_or_default() {
        let Ok(item) = serde_json::from_str::<Item>(raw.get()) else { continue };
        if let Some(&(kind, modality)) = KINDS.iter().find(|(kind, _)| item.kind.as_deref() == Some(kind)) {
            let start = raw.get().as_ptr().addr() - whole.as_ptr().addr();
            let place = start..start + raw.get().len();
            let json = JsonObject::parse(whole.slice(place.clone()));
            found.extend(json.map(|json| MediaPart { modality, json, kind, place }));
        } else if let Some(content) = item.content.filter(|_| depth < MAX_DEPTH) {
            search(whole, content.get().as_bytes(), depth + 1, found);
        }
    }
}
