//! All the items that a request stands for: those of the response that it follows, and then its own.

use std::borrow::Cow;
use std::sync::Arc;

use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::items::Item;
use super::store::{StoredItem, TenantResponses, raw};
use crate::json::{Field, Object};
use crate::request::conversation::turns;
use crate::request::options::cache_salt;
use crate::{ApiError, limits};

const PREVIOUS: &str = "previous_response_id";

pub(super) struct Thread<'a> {
    responses: Option<TenantResponses>,
    earlier: Vec<Arc<StoredItem>>,
    /// With stored items in place of references.
    input: Vec<Cow<'a, RawValue>>,
    /// The size of the items that came from the store.
    pub(super) recalled_bytes: usize,
}

/// What is stored with a response once it has finished.
pub(super) struct Pending {
    responses: TenantResponses,
    earlier: Vec<Arc<StoredItem>>,
    input: Vec<Box<RawValue>>,
}

impl<'a> Thread<'a> {
    /// With no `responses`, a request cannot refer to any.
    pub(super) fn read(body: &Object<'a>, responses: Option<&TenantResponses>) -> Result<Thread<'a>, ApiError> {
        let salt = cache_salt(body)?;
        let responses = responses.map(|responses| responses.salted(salt));
        let mut thread = Thread { responses, earlier: Vec::new(), input: Vec::new(), recalled_bytes: 0 };
        if let Some(field) = body.get(PREVIOUS).filter(|field| field.text() != r#""""#) {
            let id = field.string()?;
            let previous =
                thread.responses(&field)?.find(&id).ok_or_else(|| ApiError::unknown_response(PREVIOUS, &id))?;
            thread.earlier.clone_from(&previous.items);
            thread.recall(previous.items.iter().map(|item| item.json.get().len()).sum(), &field)?;
        }
        let input = if thread.earlier.is_empty() { Some(body.require("input")?) } else { body.get("input") };
        input.map(|input| thread.read_input(&input)).transpose()?;
        Ok(thread)
    }

    fn read_input(&mut self, input: &Field<'a>) -> Result<(), ApiError> {
        if input.is_string() {
            self.input.push(Cow::Owned(raw(&json!({"role": "user", "content": input.string()?}))));
            return Ok(());
        }
        let items = if self.earlier.is_empty() { turns(input)? } else { input.list(limits::MESSAGES)? };
        if self.earlier.len() + items.len() > limits::MESSAGES {
            return Err(input.invalid(format_args!("makes a conversation of more than {} items", limits::MESSAGES)));
        }
        for field in items {
            let item = field.object()?;
            let is_bare_id =
                item.get("id").is_some() && item.get("type").or(item.get("role")).or(item.get("content")).is_none();
            if !is_bare_id && item.kind() != "item_reference" {
                self.input.push(Cow::Borrowed(field.raw()));
                continue;
            }
            let (id, responses) = (item.require("id")?.string()?, self.responses(&field)?);
            let response = Item::request_id(&id).and_then(|request_id| responses.find_by_request(request_id));
            let stored = response.as_ref().and_then(|response| response.output_item(&id));
            let stored = stored.ok_or_else(|| ApiError::unknown_response("input", &id))?;
            self.recall(stored.get().len(), &field)?;
            self.input.push(Cow::Owned(stored.to_owned()));
        }
        Ok(())
    }

    fn responses(&self, asker: &Field) -> Result<&TenantResponses, ApiError> {
        self.responses
            .as_ref()
            .ok_or_else(|| asker.invalid("refers to a stored response, which this route cannot read"))
    }

    fn recall(&mut self, bytes: usize, asker: &Field) -> Result<(), ApiError> {
        self.recalled_bytes += bytes;
        match self.recalled_bytes > limits::RECALLED_BYTES {
            true => Err(asker.invalid(format_args!("brings in more than {} stored bytes", limits::RECALLED_BYTES))),
            false => Ok(()),
        }
    }

    pub(super) fn items(&self) -> Vec<Field<'_>> {
        let earlier = self.earlier.iter().map(|item| Field::at(format!("body.{PREVIOUS}"), &item.json));
        earlier
            .chain(self.input.iter().enumerate().map(|(index, item)| Field::at(format!("body.input.{index}"), item)))
            .collect()
    }

    /// `None` if nothing can be stored.
    pub(super) fn pending(self) -> Option<Pending> {
        let responses = self.responses.filter(TenantResponses::is_enabled)?;
        Some(Pending { responses, earlier: self.earlier, input: self.input.into_iter().map(Cow::into_owned).collect() })
    }
}

impl Pending {
    pub(super) fn store(&self, response: &Value) {
        self.responses.insert(&self.earlier, &self.input, response);
    }
}
