//! Reads a body one field at a time: unknown fields are never parsed, a null is an absent field, and every error
//! names its place.

pub(crate) mod edit;
pub mod outline;

use std::fmt;
use std::ops::RangeInclusive;

use indexmap::IndexMap;
use serde::Serialize;
use serde::de::{Deserialize, Deserializer, IgnoredAny, SeqAccess, Visitor};
use serde_json::value::RawValue;
use serde_json::{Map, Number, Value};

use crate::error::excerpt;
use crate::{ApiError, limits};

#[derive(Default)]
pub(crate) struct Object<'a> {
    place: String,
    members: IndexMap<String, &'a RawValue>,
}

impl<'a> Object<'a> {
    pub(crate) fn from_body(body: &'a [u8]) -> Result<Object<'a>, ApiError> {
        let raw = serde_json::from_slice(body).map_err(|error| {
            let lines = body.split_inclusive(|&byte| byte == b'\n').take(error.line().saturating_sub(1));
            let offset = lines.map(<[u8]>::len).sum::<usize>() + error.column();
            ApiError::schema(format!("body.{offset}"), format!("The body is not valid JSON: {error}."))
        })?;
        Field { place: "body".into(), raw }.object()
    }

    pub(crate) fn get(&self, name: &str) -> Option<Field<'a>> {
        let raw = *self.members.get(name).filter(|raw| raw.get() != "null")?;
        Some(Field { place: format!("{}.{}", self.place, excerpt(name)), raw })
    }

    pub(crate) fn require(&self, name: &str) -> Result<Field<'a>, ApiError> {
        self.get(name).ok_or_else(|| {
            let place = format!("{}.{name}", self.place);
            ApiError::schema(&place, format!("The field `{place}` is required."))
        })
    }

    /// Reads an optional field with `read`.
    pub(crate) fn read<T>(
        &self,
        name: &str,
        read: impl FnOnce(&Field<'a>) -> Result<T, ApiError>,
    ) -> Result<Option<T>, ApiError> {
        self.get(name).as_ref().map(read).transpose()
    }

    pub(crate) fn flag(&self, name: &str, default: bool) -> Result<bool, ApiError> {
        Ok(self.read(name, |field| field.parse("true or false"))?.unwrap_or(default))
    }

    pub(crate) fn count(&self, name: &str, range: RangeInclusive<usize>) -> Result<Option<usize>, ApiError> {
        self.read(name, |field| field.count(range))
    }

    /// Its `type`, or nothing if that is no string.
    pub(crate) fn kind(&self) -> String {
        self.get("type").and_then(|kind| kind.string().ok()).unwrap_or_default()
    }

    pub(crate) fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.members.keys().map(String::as_str)
    }
}

pub(crate) struct Field<'a> {
    place: String,
    raw: &'a RawValue,
}

impl<'a> Field<'a> {
    /// `place` is a path such as `body.input.0`.
    pub(crate) fn at(place: String, raw: &'a RawValue) -> Field<'a> {
        Field { place, raw }
    }

    pub(crate) fn raw(&self) -> &'a RawValue {
        self.raw
    }

    pub(crate) fn text(&self) -> &'a str {
        self.raw.get()
    }

    pub(crate) fn is_string(&self) -> bool {
        self.text().starts_with('"')
    }

    /// `expected` completes "must be ...".
    pub(crate) fn parse<T: Deserialize<'a>>(&self, expected: &str) -> Result<T, ApiError> {
        serde_json::from_str(self.text()).map_err(|_| self.wrong_type(expected))
    }

    pub(crate) fn string(&self) -> Result<String, ApiError> {
        self.parse(if self.is_string() { "valid Unicode, with no lone surrogate" } else { "a string" })
    }

    pub(crate) fn short_text(&self, limit: usize) -> Result<String, ApiError> {
        let text = self.string()?;
        if text.is_empty() || text.len() > limit {
            return Err(self.invalid(format_args!("must not be empty or longer than {limit} bytes")));
        }
        Ok(text)
    }

    pub(crate) fn one_of(&self, words: &[&'static str]) -> Result<&'static str, ApiError> {
        let text = self.string()?;
        words.iter().copied().find(|word| *word == text).ok_or_else(|| self.wrong_type(&format!("one of {words:?}")))
    }

    /// Also takes `16.0`, as vLLM does.
    pub(crate) fn integer(&self) -> Result<i128, ApiError> {
        let number: Number = self.parse("an integer")?;
        let whole_float = || number.as_f64().filter(|float| float.fract() == 0.0).map(|float| float as i128);
        number.as_i128().or_else(whole_float).ok_or_else(|| self.wrong_type("an integer"))
    }

    pub(crate) fn count(&self, range: RangeInclusive<usize>) -> Result<usize, ApiError> {
        usize::try_from(self.integer()?).ok().filter(|count| range.contains(count)).ok_or_else(|| {
            match range.into_inner() {
                (least, usize::MAX) => self.out_of_range(&format!("at least {least}")),
                (least, most) => self.out_of_range(&format!("from {least} to {most}")),
            }
        })
    }

    pub(crate) fn share(&self) -> Result<f64, ApiError> {
        let share = self.parse("a number")?;
        if (0.0..=1.0).contains(&share) { Ok(share) } else { Err(self.out_of_range("from 0 to 1")) }
    }

    pub(crate) fn token_ids(&self) -> Result<Vec<u32>, ApiError> {
        let ids: Vec<i64> = self.parse("a list of token ids")?;
        ids.into_iter().map(|id| u32::try_from(id).map_err(|_| ApiError::unknown_token(self.param(), id))).collect()
    }

    pub(crate) fn object(&self) -> Result<Object<'a>, ApiError> {
        Ok(Object { place: self.place.clone(), members: self.parse("a JSON object")? })
    }

    /// An object whose members errors name as parameters in their own right, like the body's.
    pub(crate) fn parameters(&self) -> Result<Object<'a>, ApiError> {
        Ok(Object { place: self.path().into(), ..self.object()? })
    }

    pub(crate) fn list(&self, limit: usize) -> Result<Vec<Field<'a>>, ApiError> {
        let items = serde_json::Deserializer::from_str(self.text())
            .deserialize_seq(ListUpTo(limit))
            .map_err(|_| self.wrong_type("a list"))?
            .ok_or_else(|| self.too_many(limit))?;
        let field = |(index, raw)| Field { place: format!("{}.{index}", self.place), raw };
        Ok(items.into_iter().enumerate().map(field).collect())
    }

    /// JSON that is passed on whole, as to the chat template.
    pub(crate) fn free_form(&self) -> Result<Value, ApiError> {
        if self.text().len() > limits::FREE_FORM_BYTES {
            return Err(self.invalid(format_args!("must be at most {} bytes", limits::FREE_FORM_BYTES)));
        }
        self.parse("JSON with valid Unicode, nested less than 128 deep")
    }

    pub(crate) fn free_form_object(&self) -> Result<Map<String, Value>, ApiError> {
        let Value::Object(members) = self.free_form()? else { return Err(self.wrong_type("a JSON object")) };
        Ok(members)
    }

    pub(crate) fn wrong_type(&self, expected: &str) -> ApiError {
        ApiError::schema(&self.place, format!("`{}` must be {expected}, got {}.", self.place, excerpt(self.text())))
    }

    pub(crate) fn out_of_range(&self, expected: &str) -> ApiError {
        self.invalid(format_args!("must be {expected}, got {}", excerpt(self.text())))
    }

    pub(crate) fn too_many(&self, limit: usize) -> ApiError {
        self.invalid(format_args!("may have at most {limit} entries"))
    }

    /// `fault` completes a sentence whose subject is this field.
    pub(crate) fn invalid(&self, fault: impl fmt::Display) -> ApiError {
        ApiError::bad_value(self.param(), format!("`{}` {fault}.", self.path()))
    }

    fn path(&self) -> &str {
        self.place.split_once('.').map_or(&self.place, |(_root, path)| path)
    }

    /// The top-level parameter that holds this field.
    fn param(&self) -> &str {
        self.path().split_once('.').map_or(self.path(), |(param, _)| param)
    }
}

/// Collects a list, or gives `None` for one that is too long, without storing the excess.
struct ListUpTo(usize);

impl<'a> Visitor<'a> for ListUpTo {
    type Value = Option<Vec<&'a RawValue>>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a list")
    }

    fn visit_seq<A: SeqAccess<'a>>(self, mut list: A) -> Result<Self::Value, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = list.next_element()? {
            if items.len() == self.0 {
                while list.next_element::<IgnoredAny>()?.is_some() {}
                return Ok(None);
            }
            items.push(item);
        }
        Ok(Some(items))
    }
}

pub(crate) fn to_json(reply: &impl Serialize) -> String {
    serde_json::to_string(reply).expect("replies have only string and integer keys")
}
