//! Edits a JSON object and leaves every other byte as it came.

use std::borrow::Cow;
use std::fmt;

use bytes::Bytes;
use serde::de::{self, Deserialize, DeserializeOwned, Deserializer, MapAccess, Visitor};
use serde::ser::{self, Serialize, Serializer};
use serde_json::value::RawValue;

use crate::limits;

/// A JSON object, held as slices of its text. Key order, spacing and the spelling of numbers and strings survive, and
/// a clone copies none of the text.
///
/// Of members with one name, the last is read, as workers read it. An edit of that name leaves no other behind.
#[derive(Clone, Debug)]
pub struct JsonObject {
    /// The whole text, until the first edit.
    unedited: Option<Bytes>,
    /// Up to and including `{`.
    opening: Bytes,
    members: Vec<Member>,
    /// All that follows the last value.
    closing: Bytes,
}

#[derive(Clone, Debug)]
struct Member {
    /// The space before this member's comma.
    gap: Bytes,
    /// From after the comma up to the value.
    lead: Bytes,
    /// With its quotes and escapes.
    key: Bytes,
    value: Bytes,
}

#[derive(Debug, thiserror::Error)]
#[error("not a JSON object: {0}")]
pub struct NotAnObject(String);

impl JsonObject {
    pub fn parse(text: Bytes) -> Result<Self, NotAnObject> {
        let Pairs(pairs) = serde_json::from_slice(&text).map_err(|error| {
            // A type error would quote the text, which may be a prompt.
            let is_object = text.trim_ascii_start().starts_with(b"{");
            NotAnObject(if error.is_data() && !is_object { "it is another value".into() } else { error.to_string() })
        })?;
        let offset = |raw: &RawValue| raw.get().as_ptr().addr() - text.as_ptr().addr();
        let mut end = text.len() - text.trim_ascii_start().len() + 1;
        let opening = text.slice(..end);
        let member = |(key, value): (&RawValue, &RawValue)| {
            let comma = text[end..offset(key)].iter().position(|&byte| byte == b',');
            let (gap, lead) = comma.map_or((end..end, end), |comma| (end..end + comma, end + comma + 1));
            end = offset(value) + value.get().len();
            Member {
                gap: text.slice(gap),
                lead: text.slice(lead..offset(value)),
                key: text.slice_ref(key.get().as_bytes()),
                value: text.slice(offset(value)..end),
            }
        };
        let members = pairs.into_iter().map(member).collect();
        Ok(Self { opening, members, closing: text.slice(end..), unedited: Some(text) })
    }

    /// The fields of a struct or a map.
    pub fn of(fields: impl Serialize) -> Self {
        Self::parse(json(fields)).expect("a struct or a map is written as an object")
    }

    pub fn contains(&self, name: &str) -> bool {
        self.raw(name).is_some()
    }

    /// `None` if the member is absent or is not a `T`.
    pub fn get<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        serde_json::from_slice(self.raw(name)?).ok()
    }

    /// `None` if the member is absent or is not an object.
    pub fn object(&self, name: &str) -> Option<Self> {
        Self::parse(self.raw(name)?.clone()).ok()
    }

    /// A member's value as it was written.
    pub fn raw(&self, name: &str) -> Option<&Bytes> {
        self.members.iter().rfind(|member| member.is(name)).map(|member| &member.value)
    }

    /// Replaces a value where it stands, or adds a member at the end.
    pub fn set(&mut self, name: &str, value: impl Serialize) {
        self.set_raw(name, json(value));
    }

    /// Sets a member as `other` has it, if it does.
    pub fn copy(&mut self, name: &str, other: &Self) {
        if let Some(value) = other.raw(name) {
            self.set_raw(name, value.clone());
        }
    }

    /// Sets each member of `other`.
    pub fn extend(&mut self, other: &Self) {
        for member in &other.members {
            self.set_raw(&member.name(), member.value.clone());
        }
    }

    pub fn remove(&mut self, name: &str) {
        if self.contains(name) {
            self.unedited = None;
            self.members.retain(|member| !member.is(name));
        }
    }

    /// Edits a nested object. A member that is absent, or is not an object, starts as an empty one.
    pub fn edit(&mut self, name: &str, edit: impl FnOnce(&mut Self)) {
        let mut inner = self.object(name).unwrap_or_default();
        edit(&mut inner);
        self.set_raw(name, inner.to_bytes());
    }

    /// Edits a nested object, if there is one.
    pub fn edit_existing(&mut self, name: &str, edit: impl FnOnce(&mut Self)) {
        if let Some(mut inner) = self.object(name) {
            edit(&mut inner);
            self.set_raw(name, inner.to_bytes());
        }
    }

    /// Offers each member's name and value, duplicates included, and takes the value that `replace` gives, if any.
    pub(crate) fn replace_each<E>(
        &mut self,
        replace: impl Fn(&str, &Bytes) -> Result<Option<Bytes>, E>,
    ) -> Result<(), E> {
        for member in &mut self.members {
            if let Some(value) = replace(&member.name(), &member.value)? {
                (member.value, self.unedited) = (value, None);
            }
        }
        Ok(())
    }

    pub fn to_bytes(&self) -> Bytes {
        if let Some(text) = &self.unedited {
            return text.clone();
        }
        let mut parts: Vec<&[u8]> = vec![&self.opening];
        for (index, member) in self.members.iter().enumerate() {
            if index > 0 {
                parts.extend([&member.gap[..], b","]);
            }
            parts.extend([&member.lead[..], &member.value]);
        }
        parts.push(&self.closing);
        parts.concat().into()
    }

    pub(crate) fn set_raw(&mut self, name: &str, value: Bytes) {
        self.unedited = None;
        let mut seen = false;
        self.members.retain(|member| !member.is(name) || !std::mem::replace(&mut seen, true));
        if let Some(member) = self.members.iter_mut().find(|member| member.is(name)) {
            member.value = value;
        } else {
            let key = json(name);
            self.members.push(Member { gap: Bytes::new(), lead: [&key[..], b":"].concat().into(), key, value });
        }
    }
}

impl Default for JsonObject {
    fn default() -> Self {
        Self { unedited: None, opening: "{".into(), members: Vec::new(), closing: "}".into() }
    }
}

impl Serialize for JsonObject {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serde_json::from_slice::<&RawValue>(&self.to_bytes()).map_err(ser::Error::custom)?.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for JsonObject {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = Box::<str>::from(Box::<RawValue>::deserialize(deserializer)?);
        Self::parse(text.into_string().into()).map_err(de::Error::custom)
    }
}

impl Member {
    /// A worker reads `"max\u005ftokens"` as `max_tokens`, so escapes must not hide a name.
    fn name(&self) -> Cow<'_, str> {
        let unescaped = self.key.contains(&b'\\').then(|| serde_json::from_slice(&self.key).ok()).flatten();
        unescaped.map_or_else(|| String::from_utf8_lossy(&self.key[1..self.key.len() - 1]), Cow::Owned)
    }

    fn is(&self, name: &str) -> bool {
        self.name() == name
    }
}

fn json(value: impl Serialize) -> Bytes {
    serde_json::to_vec(&value).expect("wire types have string keys").into()
}

/// An object's keys and values in order, duplicates included.
struct Pairs<'a>(Vec<(&'a RawValue, &'a RawValue)>);

impl<'a> Deserialize<'a> for Pairs<'a> {
    fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Pairs(Vec::new()))
    }
}

impl<'a> Visitor<'a> for Pairs<'a> {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(pair) = map.next_entry()? {
            if self.0.len() == limits::EDITED_MEMBERS {
                return Err(de::Error::custom(format_args!("more than {} members", limits::EDITED_MEMBERS)));
            }
            self.0.push(pair);
        }
        Ok(self)
    }
}
