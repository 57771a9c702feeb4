//! Writes GGUF files, for the tests of every crate that reads them.
#![allow(dead_code)]

use std::path::{Path, PathBuf};

use kvloom_gguf::{Header, Value};

#[derive(Clone)]
pub(crate) struct Stored {
    pub(crate) name: String,
    pub(crate) shape: Vec<usize>,
    pub(crate) kind: u32,
    pub(crate) bytes: Vec<u8>,
}

#[derive(Clone, Default)]
pub(crate) struct Writer {
    pub(crate) metadata: Vec<(String, Value)>,
    pub(crate) tensors: Vec<Stored>,
}

pub(crate) fn text(text: &str) -> Value {
    Value::Text(text.into())
}

impl Writer {
    pub(crate) fn read(path: &Path) -> Self {
        let (header, file) = (Header::read(path).unwrap(), std::fs::read(path).unwrap());
        let mut metadata: Vec<_> = header.metadata.into_iter().collect();
        metadata.sort_by(|one, other| one.0.cmp(&other.0));
        let stored = |tensor: kvloom_gguf::Tensor| Stored {
            bytes: file[tensor.offset as usize..][..tensor.bytes as usize].to_vec(),
            name: tensor.name,
            shape: tensor.shape,
            kind: tensor.kind.0,
        };
        Self { metadata, tensors: header.tensors.into_iter().map(stored).collect() }
    }

    pub(crate) fn set(&mut self, key: &str, value: Value) -> &mut Self {
        self.metadata.retain(|(other, _)| other != key);
        self.metadata.push((key.into(), value));
        self
    }

    pub(crate) fn add(&mut self, name: &str, shape: &[usize], kind: u32, bytes: Vec<u8>) -> &mut Self {
        self.tensors.retain(|tensor| tensor.name != name);
        self.tensors.push(Stored { name: name.into(), shape: shape.into(), kind, bytes });
        self
    }

    pub(crate) fn bytes(&self) -> Vec<u8> {
        let mut file = [&b"GGUF"[..], &3_u32.to_le_bytes()].concat();
        [self.tensors.len(), self.metadata.len()].iter().for_each(|&count| file.extend((count as u64).to_le_bytes()));
        for (key, value) in &self.metadata {
            put(&mut file, &text(key));
            file.extend(kind(value).to_le_bytes());
            put(&mut file, value);
        }
        let mut data = Vec::new();
        for tensor in &self.tensors {
            data.resize(data.len().next_multiple_of(32), 0);
            put(&mut file, &text(&tensor.name));
            file.extend((tensor.shape.len() as u32).to_le_bytes());
            tensor.shape.iter().rev().for_each(|&side| file.extend((side as u64).to_le_bytes()));
            file.extend(tensor.kind.to_le_bytes());
            file.extend((data.len() as u64).to_le_bytes());
            data.extend(&tensor.bytes);
        }
        file.resize(file.len().next_multiple_of(32), 0);
        [file, data].concat()
    }

    pub(crate) fn save(&self, path: PathBuf) -> PathBuf {
        std::fs::write(&path, self.bytes()).unwrap();
        path
    }

    /// As llama-gguf-split writes them.
    pub(crate) fn save_split(&self, folder: &Path, stem: &str, count: usize) -> Vec<PathBuf> {
        let part = |(index, tensors): (usize, &[Stored])| {
            let metadata = if index == 0 { self.metadata.clone() } else { Vec::new() };
            let mut part = Self { metadata, tensors: tensors.into() };
            part.set("split.no", Value::Integer(index as i64)).set("split.count", Value::Integer(count as i64));
            part.save(folder.join(format!("{stem}-{:05}-of-{count:05}.gguf", index + 1)))
        };
        self.tensors.chunks(self.tensors.len().div_ceil(count)).enumerate().map(part).collect()
    }
}

fn kind(value: &Value) -> u32 {
    match value {
        Value::Integer(_) => 11,
        Value::Float(_) => 12,
        Value::Flag(_) => 7,
        Value::Text(_) => 8,
        Value::List(_) => 9,
    }
}

fn put(file: &mut Vec<u8>, value: &Value) {
    match value {
        Value::Integer(integer) => file.extend(integer.to_le_bytes()),
        Value::Float(float) => file.extend(float.to_le_bytes()),
        Value::Flag(flag) => file.push(u8::from(*flag)),
        Value::Text(text) => file.extend((text.len() as u64).to_le_bytes().iter().chain(text.as_bytes())),
        Value::List(list) => {
            file.extend(list.first().map_or(0, kind).to_le_bytes());
            file.extend((list.len() as u64).to_le_bytes());
            list.iter().for_each(|value| put(file, value));
        }
    }
}
