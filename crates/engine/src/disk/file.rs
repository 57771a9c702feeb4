//! One block's file: a header that says what it holds, then the block.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;

use kvloom_cache::BlockHash;
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use crate::format::KvFormat;

/// Covers the header, the layout of a block, and how blocks and models are hashed.
pub(super) const VERSION: u16 = 1;
pub(super) const HEADER_BYTES: usize = 64;
const MAGIC: &[u8; 6] = b"KVLOOM";

/// What a file should hold.
#[derive(Clone, Copy)]
pub(super) struct Label<'a> {
    pub(super) format: &'a KvFormat,
    pub(super) hash: BlockHash,
}

fn header(label: Label<'_>, content: &[u8]) -> Vec<u8> {
    let format = xxh3_64(label.format.to_string().as_bytes());
    [&MAGIC[..], &VERSION.to_le_bytes(), &format.to_le_bytes(), &label.hash.0, &xxh3_128(content).to_le_bytes()]
        .concat()
}

pub(super) fn write(file: &mut File, label: Label<'_>, content: &[u8]) -> io::Result<()> {
    file.write_all(&header(label, content))?;
    file.write_all(content)
}

/// Fills `content`, or fails if the file is not exactly what [`write`] would have made of it.
pub(super) fn read(path: &Path, label: Label<'_>, content: &mut [u8]) -> io::Result<()> {
    let (mut file, mut found) = (File::open(path)?, [0; HEADER_BYTES]);
    file.read_exact(&mut found)?;
    file.read_exact(content)?;
    if header(label, content) != found {
        return Err(io::Error::other("it is damaged, or holds another block"));
    }
    Ok(())
}
