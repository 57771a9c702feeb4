//! Whoever holds a key.

use bytes::Bytes;
use http::{HeaderValue, Uri};
use kvloom_api::{JsonObject, NotAnObject};
use sha2::{Digest, Sha256};

use super::KeyHolder;
use super::usage::TenantUsage;
use crate::access::TokenCounts;

const SALT_FIELD: &str = "cache_salt";
/// Starts each `cache_salt` that is made from a tenant's salt.
const MADE_SALT_PREFIX: &str = "kvloom-tenant-";

/// The holder of one or more keys. Where there can be several, a request's tenant is in its extensions, as an `Arc`.
pub struct Tenant {
    pub(super) name: String,
    pub(super) salt: Option<String>,
    /// `None` if it is the only tenant that there can be.
    pub(super) holder: Option<KeyHolder>,
    pub(super) fingerprint: HeaderValue,
    /// Present if the server has a file of named keys.
    pub(super) usage: Option<TenantUsage>,
}

impl Tenant {
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What workers know it by. It does not give a key away.
    pub fn fingerprint(&self) -> &HeaderValue {
        &self.fingerprint
    }

    pub(crate) fn count(&self, status: u16, tokens: TokenCounts) {
        self.usage.iter().for_each(|usage| usage.count(&self.name, status, tokens));
    }

    /// The `cache_salt` that takes the place of a request's `own`, if that must not stand. A client's salt divides its
    /// tenant's cache further. A salt that imitates a tenant's is replaced too, so it reaches no other tenant's cache.
    fn cache_salt(&self, own: &str) -> Option<String> {
        let salt = self.salt.as_deref().or(own.starts_with(MADE_SALT_PREFIX).then_some(""))?;
        let digest = Sha256::new().chain_update(Sha256::digest(salt)).chain_update(own).finalize();
        Some(format!("{MADE_SALT_PREFIX}{}", hex::encode(digest)))
    }

    /// Whether any tenant beside it can have a salt.
    fn is_among_salts(&self) -> bool {
        self.usage.is_some()
    }

    /// A request's body with this tenant's salt in it. `None` if it needs no change.
    pub fn salted_body(&self, body: &Bytes) -> Result<Option<Bytes>, NotAnObject> {
        if !self.is_among_salts() {
            return Ok(None);
        }
        let mut object = JsonObject::parse(body.clone())?;
        let written = object.raw(SALT_FIELD).filter(|&raw| raw != "null");
        // SGLang also takes a list of salts. A made salt in one either shows its prefix or hides it with escapes.
        let as_written = |raw: &Bytes| match String::from_utf8_lossy(raw) {
            text if text.contains(MADE_SALT_PREFIX) || text.contains('\\') => format!("{MADE_SALT_PREFIX}{text}"),
            text => text.into_owned(),
        };
        let own = object.get::<String>(SALT_FIELD).or_else(|| written.map(as_written)).unwrap_or_default();
        Ok(self.cache_salt(&own).map(|salt| {
            // The field may be there more than once.
            object.remove(SALT_FIELD);
            object.set(SALT_FIELD, salt);
            object.to_bytes()
        }))
    }

    /// As [`Self::salted_body`], for a request that gives its salt in its query.
    pub fn salted_uri(&self, uri: &Uri) -> Option<Uri> {
        let pairs =
            self.is_among_salts().then(|| form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes()))?;
        let (own, others): (Vec<_>, Vec<_>) = pairs.partition(|(name, _)| name == SALT_FIELD);
        let salt = self.cache_salt(own.first().map_or("", |(_, salt)| salt))?;
        let mut query = form_urlencoded::Serializer::new(String::new());
        format!("{}?{}", uri.path(), query.extend_pairs(others).append_pair(SALT_FIELD, &salt).finish()).parse().ok()
    }
}
