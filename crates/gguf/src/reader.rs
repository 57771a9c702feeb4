//! The numbers, strings and lists of which a header is made, within its limits.

use std::io::Read;

use crate::{Fault, Value, invalid};

/// The largest header. One with a vocabulary of 262,144 tokens takes 16 MiB.
const MAX_HEADER_BYTES: u64 = 128 << 20;
/// The most elements in all its lists together. That vocabulary has 1.3 million.
const MAX_ELEMENTS: u64 = 1 << 22;
/// The longest key or name of a tensor.
const MAX_NAME_BYTES: usize = 1024;

const STRING: u32 = 8;
const LIST: u32 = 9;

pub(crate) struct Reader<R> {
    source: R,
    /// The length of the file.
    len: u64,
    pub(crate) position: u64,
    elements: u64,
}

impl<R: Read> Reader<R> {
    pub(crate) fn new(source: R, len: u64) -> Self {
        Self { source, len, position: 0, elements: 0 }
    }

    /// Checks that the file and the limit leave room for `bytes` more.
    fn expect(&self, bytes: u64) -> Result<(), Fault> {
        match self.position.saturating_add(bytes) {
            end if end > MAX_HEADER_BYTES => invalid(format!("its header is over {} MiB long", MAX_HEADER_BYTES >> 20)),
            needed if needed > self.len => Err(Fault::Truncated { found: self.len, needed }),
            _ => Ok(()),
        }
    }

    pub(crate) fn bytes<const N: usize>(&mut self) -> Result<[u8; N], Fault> {
        let mut bytes = [0; N];
        self.expect(N as u64)?;
        self.source.read_exact(&mut bytes)?;
        self.position += N as u64;
        Ok(bytes)
    }

    pub(crate) fn u32(&mut self) -> Result<u32, Fault> {
        self.bytes().map(u32::from_le_bytes)
    }

    pub(crate) fn u64(&mut self) -> Result<u64, Fault> {
        self.bytes().map(u64::from_le_bytes)
    }

    fn string(&mut self) -> Result<String, Fault> {
        let len = self.u64()?;
        self.expect(len)?;
        let mut bytes = vec![0; len as usize];
        self.source.read_exact(&mut bytes)?;
        self.position += len;
        String::from_utf8(bytes).or_else(|_| invalid(format!("the string before byte {} is not UTF-8", self.position)))
    }

    /// A key or the name of a tensor. It is safe to print.
    pub(crate) fn name(&mut self) -> Result<String, Fault> {
        match self.string()? {
            name if name.len() <= MAX_NAME_BYTES && !name.contains(char::is_control) => Ok(name),
            _ => invalid(format!("the name before byte {} is too long or not text", self.position)),
        }
    }

    /// The value of `key`, with the type that comes before it.
    pub(crate) fn value(&mut self, key: &str) -> Result<Value, Fault> {
        match self.u32()? {
            LIST => {
                let (kind, count) = (self.u32()?, self.u64()?);
                self.elements = self.elements.saturating_add(count);
                if self.elements > MAX_ELEMENTS {
                    return invalid(format!("with {key}, its lists have over {MAX_ELEMENTS} elements"));
                }
                (0..count).map(|_| self.scalar(kind, key)).collect::<Result<_, _>>().map(Value::List)
            }
            kind => self.scalar(kind, key),
        }
    }

    fn scalar(&mut self, kind: u32, key: &str) -> Result<Value, Fault> {
        Ok(match kind {
            0 => Value::Integer(u8::from_le_bytes(self.bytes()?).into()),
            1 => Value::Integer(i8::from_le_bytes(self.bytes()?).into()),
            2 => Value::Integer(u16::from_le_bytes(self.bytes()?).into()),
            3 => Value::Integer(i16::from_le_bytes(self.bytes()?).into()),
            4 => Value::Integer(self.u32()?.into()),
            5 => Value::Integer(i32::from_le_bytes(self.bytes()?).into()),
            6 => Value::Float(f32::from_le_bytes(self.bytes()?).into()),
            7 => Value::Flag(self.bytes()? != [0]),
            STRING => Value::Text(self.string()?.into()),
            10 => Value::Integer(self.u64()?.try_into().unwrap_or(i64::MAX)),
            11 => Value::Integer(i64::from_le_bytes(self.bytes()?)),
            12 => Value::Float(f64::from_le_bytes(self.bytes()?)),
            LIST => return invalid(format!("{key} is a list of lists")),
            _ => return invalid(format!("{key} has the unknown type {kind}")),
        })
    }
}
