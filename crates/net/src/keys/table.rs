//! The keys that a server accepts, and whose each is.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use http::{HeaderMap, HeaderValue};
use parking_lot::RwLock;
use prometheus_client::registry::Registry;
use sha2::{Digest, Sha256};

use super::usage::TenantUsage;
use super::{ApiKey, KeyHolder, Tenant, shown_keys};

const MAX_NAME_BYTES: usize = 128;

/// A key, and the tenant that it belongs to. Keys with the same name are of one tenant.
pub struct NamedKey {
    pub name: String,
    pub key: ApiKey,
    /// Keeps the tenant's cache apart from that of every tenant with another salt or none.
    pub salt: Option<String>,
}

/// Entries count from 1. No message shows a key or a salt.
#[derive(Debug, thiserror::Error)]
pub enum NamedKeyError {
    #[error("entry {0}: a name has 1 to {MAX_NAME_BYTES} bytes, and no control characters")]
    Name(usize),
    #[error("entry {0} has the same key as an earlier entry, or as an --api-key")]
    RepeatedKey(usize),
    #[error("entry {0} has the name of an earlier entry but another salt")]
    TwoSalts(usize),
    #[error("entry {0} has the name that stands for an --api-key")]
    ReservedName(usize),
}

/// Keys are found by their SHA-256, so the time that a look-up takes says nothing of them.
type Table = HashMap<[u8; 32], Arc<Tenant>>;

/// Clones share the keys. With none, and no file of named ones, a server is open to all.
#[derive(Clone, Default)]
pub struct ApiKeys {
    /// The keys that were given without names.
    unnamed: Arc<[ApiKey]>,
    table: Arc<RwLock<Table>>,
    /// Present if it takes named keys.
    usage: Option<TenantUsage>,
}

impl fmt::Debug for ApiKeys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ApiKeys")
    }
}

impl FromIterator<ApiKey> for ApiKeys {
    fn from_iter<I: IntoIterator<Item = ApiKey>>(keys: I) -> Self {
        Self::new(keys.into_iter().collect(), None)
    }
}

fn digest(key: &[u8]) -> [u8; 32] {
    Sha256::digest(key).into()
}

fn fingerprint(digest: &[u8]) -> HeaderValue {
    hex::encode(&digest[..16]).try_into().expect("hex digits are a header value")
}

impl ApiKeys {
    /// Has only `unnamed` until [`Self::set_named`] is called, and asks for a key even while it has none.
    pub fn with_named(unnamed: &[ApiKey]) -> Self {
        Self::new(unnamed.into(), Some(TenantUsage::default()))
    }

    fn new(unnamed: Arc<[ApiKey]>, usage: Option<TenantUsage>) -> Self {
        let keys = Self { unnamed, table: Arc::default(), usage };
        *keys.table.write() = keys.unnamed_table();
        keys
    }

    /// The holder of the Nth unnamed key is called `key-N`.
    fn unnamed_table(&self) -> Table {
        let has_tenants = self.takes_named() || self.unnamed.len() > 1;
        let entry = |(index, key): (usize, &ApiKey)| {
            let tenant = Tenant {
                name: format!("key-{}", index + 1),
                salt: None,
                holder: has_tenants.then_some(KeyHolder(index as u64)),
                fingerprint: fingerprint(&digest(key.0.as_bytes())),
                usage: self.usage.clone(),
            };
            (digest(key.secret()), Arc::new(tenant))
        };
        self.unnamed.iter().enumerate().rev().map(entry).collect()
    }

    /// Replaces all named keys at once, or changes nothing. Requests in flight go on.
    pub fn set_named(&self, keys: Vec<NamedKey>) -> Result<(), NamedKeyError> {
        let (mut table, mut tenants) = (self.unnamed_table(), HashMap::<String, Arc<Tenant>>::new());
        let reserved = Vec::from_iter(table.values().map(|tenant| tenant.name.clone()));
        for (NamedKey { name, key, salt }, entry) in keys.into_iter().zip(1..) {
            if !(1..=MAX_NAME_BYTES).contains(&name.len()) || name.contains(char::is_control) {
                return Err(NamedKeyError::Name(entry));
            }
            if reserved.contains(&name) {
                return Err(NamedKeyError::ReservedName(entry));
            }
            let tenant = tenants.entry(name).or_insert_with_key(|name| self.named_tenant(name, salt.clone()));
            if tenant.salt != salt {
                return Err(NamedKeyError::TwoSalts(entry));
            }
            if table.insert(digest(key.secret()), tenant.clone()).is_some() {
                return Err(NamedKeyError::RepeatedKey(entry));
            }
        }
        self.usage.iter().for_each(|usage| table.values().for_each(|tenant| usage.add(&tenant.name)));
        *self.table.write() = table;
        Ok(())
    }

    /// A named tenant is known by its name alone, so it keeps its queue and its stored responses when its key changes.
    fn named_tenant(&self, name: &str, salt: Option<String>) -> Arc<Tenant> {
        let identity = digest(format!("tenant {name}").as_bytes());
        let number = u64::from_le_bytes(*identity.first_chunk().expect("a digest has 32 bytes"));
        let (holder, fingerprint) = (Some(KeyHolder(number)), fingerprint(&identity));
        Arc::new(Tenant { name: name.to_owned(), salt, holder, fingerprint, usage: self.usage.clone() })
    }

    pub(super) fn takes_named(&self) -> bool {
        self.usage.is_some()
    }

    /// Whether clients must show a key.
    pub fn are_required(&self) -> bool {
        self.takes_named() || !self.unnamed.is_empty()
    }

    pub(super) fn tenant_in(&self, headers: &HeaderMap) -> Option<Arc<Tenant>> {
        shown_keys(headers).find_map(|key| self.table.read().get(&digest(key)).cloned())
    }

    /// Whether a request with these headers may be served.
    pub fn admit(&self, headers: &HeaderMap) -> bool {
        !self.are_required() || self.tenant_in(headers).is_some()
    }

    /// Adds each tenant's usage, if keys are named.
    pub fn register_metrics(&self, registry: &mut Registry) {
        self.usage.iter().for_each(|usage| usage.register(registry));
    }
}
