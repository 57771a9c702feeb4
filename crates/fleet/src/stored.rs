//! Finds the id of a response that its worker stores, as the reply goes by.

use kvloom_route::ResponseId;
use memchr::{memchr, memmem};

/// Every worker writes the id among a response's first members, whether it streams or not.
const SEARCHED_BYTES: usize = 4096;

/// The start of a reply, until it has shown its id.
#[derive(Debug, Default)]
pub(crate) struct IdSearch(Vec<u8>);

impl IdSearch {
    /// `None` while the search goes on, and `Some(None)` if the reply has no id.
    pub(crate) fn push(&mut self, chunk: &[u8]) -> Option<Option<ResponseId>> {
        self.0.extend(chunk.iter().take(SEARCHED_BYTES - self.0.len()));
        let id = first_id(&self.0).map(ResponseId::new);
        (id.is_some() || self.0.len() == SEARCHED_BYTES).then_some(id)
    }
}

/// Within a string the quotes would be escaped, so no text can pass for the key.
fn first_id(json: &[u8]) -> Option<&[u8]> {
    const KEY: &[u8] = br#""id""#;
    let after_key = &json[memmem::find(json, KEY)? + KEY.len()..];
    let value = after_key.trim_ascii_start().strip_prefix(b":")?.trim_ascii_start().strip_prefix(b"\"")?;
    Some(&value[..memchr(b'"', value)?])
}
