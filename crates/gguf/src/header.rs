//! One file's header.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;

use crate::reader::Reader;
use crate::{Error, Fault, Tensor, Value, invalid};

const MAGIC: [u8; 4] = *b"GGUF";
/// The most keys, and the most tensors.
const MAX_ENTRIES: u64 = 1 << 16;
const DEFAULT_ALIGNMENT: u32 = 32;

/// Whether a file is meant to be GGUF: by its name or, since some tools store models under a hash, by its first bytes.
pub fn is_gguf(path: &Path) -> bool {
    let mut magic = [0; MAGIC.len()];
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gguf"))
        || File::open(path).and_then(|mut file| file.read_exact(&mut magic)).is_ok() && magic == MAGIC
}

#[derive(Debug)]
pub struct Header {
    pub metadata: HashMap<String, Value>,
    /// They have different names, and together take no more than the file has.
    pub tensors: Vec<Tensor>,
}

impl Header {
    pub fn read(path: &Path) -> Result<Self, Error> {
        let read = || {
            let file = File::open(path)?;
            let len = file.metadata()?.len();
            Self::parse(BufReader::with_capacity(1 << 16, file), len)
        };
        read().map_err(|fault| Error { path: path.into(), fault })
    }

    /// `source` is a file of `len` bytes.
    pub fn parse(source: impl Read, len: u64) -> Result<Self, Fault> {
        let mut reader = Reader::new(source, len);
        if reader.bytes()? != MAGIC {
            return invalid("it is not a GGUF file (a Git LFS pointer or a web page, perhaps)");
        }
        match reader.u32()? {
            2 | 3 => {}
            version if matches!(version.swap_bytes(), 2 | 3) => return invalid("it is big-endian"),
            version => return invalid(format!("it is of GGUF version {version}, not 2 or 3")),
        }
        let (tensors, keys) = (reader.u64()?, reader.u64()?);
        if tensors.max(keys) > MAX_ENTRIES {
            return invalid(format!("it lists {tensors} tensors and {keys} keys, and the limit is {MAX_ENTRIES}"));
        }
        let entry = |_| reader.name().and_then(|key| reader.value(&key).map(|value| (key, value)));
        let metadata = (0..keys).map(entry).collect::<Result<_, _>>()?;
        let tensors = (0..tensors).map(|_| Tensor::read(&mut reader)).collect::<Result<_, _>>()?;
        Self { metadata, tensors }.place_tensors(reader.position, len)
    }

    pub fn get(&self, key: &str) -> Option<&Value> {
        self.metadata.get(key)
    }

    pub fn text(&self, key: &str) -> Option<&str> {
        self.get(key)?.as_str()
    }

    /// Has the offsets count from the start of the file, whose header ends at `end`, and checks them.
    fn place_tensors(mut self, end: u64, len: u64) -> Result<Self, Fault> {
        let alignment = self.get("general.alignment").map_or(Some(DEFAULT_ALIGNMENT), Value::as_u32);
        let Some(alignment) = alignment.filter(|alignment| alignment.is_power_of_two()) else {
            return invalid("its general.alignment is not a power of two");
        };
        let (start, mut names, mut total, mut needed) =
            (end.next_multiple_of(alignment.into()), HashSet::new(), 0_u64, 0);
        for tensor in &mut self.tensors {
            if !names.insert(tensor.name.clone()) {
                return invalid(format!("it has two tensors named {}", tensor.name));
            }
            tensor.offset = tensor.offset.saturating_add(start);
            (total, needed) =
                (total.saturating_add(tensor.bytes), needed.max(tensor.offset.saturating_add(tensor.bytes)));
        }
        if needed > len {
            Err(Fault::Truncated { found: len, needed })
        } else if total > len {
            invalid("its tensors overlap")
        } else {
            Ok(self)
        }
    }
}
