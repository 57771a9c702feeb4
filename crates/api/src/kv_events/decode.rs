//! Reads batches from every version of vLLM and SGLang.
//!
//! A value stays a slice of the payload until its type is known. An event that cannot be read therefore leaves its
//! neighbours readable, and an unknown field takes no memory.

use std::fmt;

use rmp::decode::{read_array_len, read_map_len};
use serde::Deserialize;
use serde::de::{self, IgnoredAny, Visitor};

use super::{Batch, Event, Removed, Stored, short_hash};

/// Room for about three million tokens.
pub const MAX_PAYLOAD_BYTES: usize = 16 << 20;
const MAX_DEPTH: usize = 16;
/// Later fields of an event are not looked at.
const MAX_FIELDS: usize = 64;

/// The fields of an event that is an array, in order.
const STORED: &[&str] = &[
    "type",
    "block_hashes",
    "parent_block_hash",
    "token_ids",
    "block_size",
    "lora_id",
    "medium",
    "lora_name",
    "extra_keys",
    "group_idx",
    "kv_cache_spec_kind",
    "kv_cache_spec_sliding_window",
];
const REMOVED: &[&str] = &["type", "block_hashes", "medium", "group_idx"];

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum DecodeError {
    #[error("a batch of {0} bytes is above the limit of {MAX_PAYLOAD_BYTES}")]
    TooLarge(usize),
    #[error("a batch is not the msgpack array [time, events, rank], at most {MAX_DEPTH} deep")]
    Shape,
}

impl Batch {
    /// Also returns how many events were left out, as being malformed or of an unknown type.
    pub fn decode(payload: &[u8]) -> Result<(Self, usize), DecodeError> {
        if payload.len() > MAX_PAYLOAD_BYTES {
            return Err(DecodeError::TooLarge(payload.len()));
        }
        batch(Raw(payload)).ok_or(DecodeError::Shape)
    }
}

fn batch(payload: Raw) -> Option<(Batch, usize)> {
    let mut parts = payload.items()?;
    let (time, events) = (parts.next()?.read()?, parts.next()?.items()?);
    let mut batch = Batch { time, events: Vec::new(), rank: parts.next().and_then(Raw::read) };
    let mut skipped = 0;
    for raw in events {
        match event(raw) {
            Some(event) => batch.events.push(event),
            None => skipped += 1,
        }
    }
    Some((batch, skipped))
}

fn event(raw: Raw) -> Option<Event> {
    match Fields::of(raw, &["type"])?.get("type")?.read()? {
        "BlockStored" => stored(&Fields::of(raw, STORED)?).map(Event::Stored),
        "BlockRemoved" => removed(&Fields::of(raw, REMOVED)?).map(Event::Removed),
        "AllBlocksCleared" => Some(Event::Cleared),
        _ => None,
    }
}

fn stored(fields: &Fields) -> Option<Stored> {
    let mut stored = Stored {
        hashes: hashes(fields)?,
        parent: fields.or_default::<Option<Hash>>("parent_block_hash")?.map(|hash| hash.0),
        tokens: fields.or_default("token_ids").or_else(|| paired_tokens(fields))?,
        block_size: fields.or_default("block_size")?,
        medium: fields.or_default("medium")?,
        lora_name: fields.get("lora_name").and_then(Raw::read),
        cache_salt: sglang_salt(fields),
        first_with_media: None,
        images: Vec::new(),
        group: fields.or_default("group_idx")?,
        attention_kind: fields.or_default("kv_cache_spec_kind")?,
        sliding_window: fields.or_default("kv_cache_spec_sliding_window")?,
    };
    for (block, keys) in fields.get("extra_keys").and_then(Raw::items).into_iter().flatten().enumerate() {
        read_extra_keys(&mut stored, block, keys);
    }
    Some(stored)
}

/// With EAGLE, SGLang keys its cache by each token and the next, and publishes those pairs.
fn paired_tokens(fields: &Fields) -> Option<Vec<u32>> {
    Some(fields.get("token_ids")?.read::<Vec<(u32, u32)>>()?.into_iter().map(|(token, _next)| token).collect())
}

/// It is a field, or is in a map that stands where vLLM has the adapter's name.
fn sglang_salt(fields: &Fields) -> Option<String> {
    fields.get("cache_salt").or_else(|| Fields::of(fields.get("lora_name")?, &[])?.get("cache_salt"))?.read()
}

/// The keys have no tags. The adapter's name comes first, and the only other text is the salt of a first block.
fn read_extra_keys(stored: &mut Stored, block: usize, keys: Raw) {
    let mut keys = keys.items().into_iter().flatten().map(Raw::read::<String>).peekable();
    keys.next_if(|key| key.is_some() && *key == stored.lora_name);
    for key in keys {
        match key {
            Some(salt) if block == 0 && stored.parent.is_none() => stored.cache_salt = Some(salt),
            _ => _ = stored.first_with_media.get_or_insert(block),
        }
    }
}

fn removed(fields: &Fields) -> Option<Removed> {
    let (medium, group) = (fields.or_default("medium")?, fields.or_default("group_idx")?);
    Some(Removed { hashes: hashes(fields)?, medium, group })
}

fn hashes(fields: &Fields) -> Option<Vec<u64>> {
    Some(fields.get("block_hashes")?.read::<Vec<Hash>>()?.into_iter().map(|hash| hash.0).collect())
}

/// The bytes of one msgpack value.
#[derive(Clone, Copy)]
struct Raw<'a>(&'a [u8]);

impl<'a> Raw<'a> {
    fn read<T: Deserialize<'a>>(self) -> Option<T> {
        rmp_serde::from_slice(self.0).ok()
    }

    fn items(mut self) -> Option<impl Iterator<Item = Self>> {
        let len = read_array_len(&mut self.0).ok()?;
        Some((0..len).map_while(move |_| self.split_first()))
    }

    fn entries(mut self) -> Option<impl Iterator<Item = (Self, Self)>> {
        let len = read_map_len(&mut self.0).ok()?;
        Some((0..len).map_while(move |_| Some((self.split_first()?, self.split_first()?))))
    }

    fn split_first(&mut self) -> Option<Self> {
        let whole = self.0;
        let mut reader = rmp_serde::Deserializer::new(&mut self.0);
        reader.set_max_depth(MAX_DEPTH);
        IgnoredAny::deserialize(&mut reader).ok()?;
        Some(Self(&whole[..whole.len() - self.0.len()]))
    }
}

/// An event by the names of its fields, whether it is a map or an array.
struct Fields<'a>(Vec<(&'a str, Raw<'a>)>);

impl<'a> Fields<'a> {
    fn of(raw: Raw<'a>, order: &[&'static str]) -> Option<Self> {
        let named = |(name, value): (Raw<'a>, _)| Some((name.read()?, value));
        Some(Self(match raw.items() {
            Some(items) => order.iter().copied().zip(items).collect(),
            None => raw.entries()?.take(MAX_FIELDS).filter_map(named).collect(),
        }))
    }

    fn get(&self, name: &str) -> Option<Raw<'a>> {
        self.0.iter().find(|field| field.0 == name).map(|field| field.1)
    }

    /// The default if the field is absent or nil, and `None` if it has another type.
    fn or_default<T: Deserialize<'a> + Default>(&self, name: &str) -> Option<T> {
        self.get(name).map_or(Some(None), Raw::read).map(Option::unwrap_or_default)
    }
}

struct Hash(u64);

impl<'de> Deserialize<'de> for Hash {
    fn deserialize<D: de::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(HashVisitor).map(Hash)
    }
}

struct HashVisitor;

impl Visitor<'_> for HashVisitor {
    type Value = u64;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an integer or bytes")
    }

    fn visit_u64<E>(self, hash: u64) -> Result<u64, E> {
        Ok(hash)
    }

    fn visit_i64<E>(self, hash: i64) -> Result<u64, E> {
        Ok(hash.cast_unsigned())
    }

    fn visit_bytes<E>(self, digest: &[u8]) -> Result<u64, E> {
        Ok(short_hash(digest))
    }
}
