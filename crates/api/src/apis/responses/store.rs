//! Finished responses, kept in bounded memory so that later requests can build on them.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use http::HeaderName;
use lru::LruCache;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::ID_PREFIX;
use crate::json::to_json;
use crate::{ApiError, limits};

/// Tells an engine apart the clients of a router, whose own keys do not reach it.
pub const TENANT_HEADER: HeaderName = HeaderName::from_static("x-kvloom-tenant");

/// What the allocator and the table take for one text or one response, beside its bytes.
const OVERHEAD_BYTES: usize = 128;

/// When it is full, the responses that were least recently used make room. Clones share their responses.
#[derive(Clone)]
pub struct ResponseStore {
    limit: usize,
    used: Arc<AtomicUsize>,
    responses: Arc<Mutex<Responses>>,
}

/// By owner and id.
type Responses = LruCache<(Owner, String), Arc<Stored>>;
/// A tenant, and a cache salt.
type Owner = ([u8; 32], Option<String>);

/// Memory that counts against the limit until this is dropped.
struct Charge {
    bytes: usize,
    used: Arc<AtomicUsize>,
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.used.fetch_sub(self.bytes, Relaxed);
    }
}

/// One item of a conversation. Every later response of the conversation shares it, so it is held and counted once.
pub(super) struct StoredItem {
    pub(super) json: Box<RawValue>,
    charge: Charge,
}

pub(super) struct Stored {
    /// The whole conversation, which ends with the response's own output.
    pub(super) items: Vec<Arc<StoredItem>>,
    /// The ids of that output.
    output_ids: Vec<String>,
    response: String,
    charge: Charge,
}

impl Stored {
    pub(super) fn output_item(&self, id: &str) -> Option<&RawValue> {
        let output = &self.items[self.items.len() - self.output_ids.len()..];
        Some(&output[self.output_ids.iter().position(|own| own == id)?].json)
    }
}

impl Default for ResponseStore {
    fn default() -> Self {
        Self::new(limits::STORED_RESPONSE_BYTES)
    }
}

impl ResponseStore {
    /// With a `limit` of 0 bytes, it stores nothing.
    pub fn new(limit: usize) -> ResponseStore {
        ResponseStore { limit, used: Arc::default(), responses: Arc::new(Mutex::new(LruCache::unbounded())) }
    }

    pub fn used_bytes(&self) -> usize {
        self.used.load(Relaxed)
    }

    /// `tenant` is a digest of all that tells one tenant from another.
    pub fn of_tenant(&self, tenant: [u8; 32]) -> TenantResponses {
        TenantResponses { store: self.clone(), owner: (tenant, None) }
    }

    fn charge(&self, bytes: usize) -> Charge {
        self.used.fetch_add(bytes + OVERHEAD_BYTES, Relaxed);
        Charge { bytes: bytes + OVERHEAD_BYTES, used: self.used.clone() }
    }

    fn lock(&self) -> MutexGuard<'_, Responses> {
        self.responses.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The responses that one tenant can see.
#[derive(Clone)]
pub struct TenantResponses {
    store: ResponseStore,
    owner: Owner,
}

impl TenantResponses {
    /// Those that were made with this `cache_salt`.
    pub fn salted(&self, salt: Option<String>) -> TenantResponses {
        TenantResponses { store: self.store.clone(), owner: (self.owner.0, salt) }
    }

    /// The body of `GET /v1/responses/{id}`.
    pub fn retrieve(&self, id: &str) -> Result<String, ApiError> {
        Ok(self.find(id).ok_or_else(|| ApiError::unknown_response("response_id", id))?.response.clone())
    }

    /// The body of `DELETE /v1/responses/{id}`. Responses that build on it keep their conversations.
    pub fn delete(&self, id: &str) -> Result<String, ApiError> {
        let deleted = self.store.lock().pop(&self.key(id));
        deleted.ok_or_else(|| ApiError::unknown_response("response_id", id))?;
        Ok(json!({"id": id, "object": "response", "deleted": true}).to_string())
    }

    pub(super) fn is_enabled(&self) -> bool {
        self.store.limit > 0
    }

    pub(super) fn find(&self, id: &str) -> Option<Arc<Stored>> {
        self.store.lock().get(&self.key(id)).cloned()
    }

    pub(super) fn find_by_request(&self, request_id: &str) -> Option<Arc<Stored>> {
        self.find(&format!("{ID_PREFIX}{request_id}"))
    }

    /// Keeps `response`, which followed `earlier` and then `input`, unless that alone would pass the limit.
    pub(super) fn insert(&self, earlier: &[Arc<StoredItem>], input: &[Box<RawValue>], response: &Value) {
        let (store, text) = (&self.store, |value: &Value| value.as_str().unwrap_or_default().to_owned());
        let output = response["output"].as_array().map_or(&[][..], Vec::as_slice);
        let new = input.iter().cloned().chain(output.iter().map(raw));
        let new = new.map(|json| Arc::new(StoredItem { charge: store.charge(json.get().len()), json }));
        let items: Vec<_> = earlier.iter().cloned().chain(new).collect();
        let output_ids: Vec<_> = output.iter().map(|item| text(&item["id"])).collect();
        let (key, mut response) = ((self.owner.clone(), text(&response["id"])), to_json(response));
        response.shrink_to_fit();
        let texts = output_ids.iter().chain([&response, &key.1]).chain(&key.0.1);
        let bytes = texts.map(|text| text.len() + OVERHEAD_BYTES).sum::<usize>() + size_of_val(&items[..]);
        let stored = Stored { charge: store.charge(bytes), items, output_ids, response };
        if stored.charge.bytes + stored.items.iter().map(|item| item.charge.bytes).sum::<usize>() > store.limit {
            return;
        }
        let mut responses = store.lock();
        responses.put(key, Arc::new(stored));
        while store.used_bytes() > store.limit && responses.len() > 1 {
            responses.pop_lru();
        }
    }

    fn key(&self, id: &str) -> (Owner, String) {
        (self.owner.clone(), id.into())
    }
}

pub(super) fn raw(value: &Value) -> Box<RawValue> {
    serde_json::value::to_raw_value(value).expect("a value is JSON")
}
