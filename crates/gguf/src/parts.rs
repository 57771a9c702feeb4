//! A model that is split over several files, named `NAME-00001-of-00003.gguf` and so on. The first has the metadata.

use std::path::{Path, PathBuf};

use crate::{Error, Fault, Header, Value};

const MAX_PARTS: u32 = 1000;

/// The name of a GGUF file, which may be one of several parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Part<'a> {
    /// Without the number of the part and the extension.
    pub stem: &'a str,
    name: &'a str,
    count: Option<u32>,
}

impl<'a> Part<'a> {
    pub fn of(name: &'a str) -> Self {
        let whole =
            name.rsplit_once('.').filter(|(_, end)| end.eq_ignore_ascii_case("gguf")).map_or(name, |(stem, _)| stem);
        let number =
            |digits: &str| digits.parse().ok().filter(|number| digits.len() == 5 && (1..=MAX_PARTS).contains(number));
        let split = || {
            let (rest, count) = whole.rsplit_once("-of-")?;
            let (stem, index) = rest.rsplit_once('-')?;
            Some(Self { stem, name, count: Some(number(index).and(number(count))?) })
        };
        split().unwrap_or(Self { stem: whole, name, count: None })
    }

    /// The names of all the parts, in order.
    pub fn all(self) -> Vec<String> {
        let Some(count) = self.count else { return vec![self.name.into()] };
        let extension = &self.name[self.stem.len() + "-00001-of-00001".len()..];
        (1..=count).map(|index| format!("{}-{index:05}-of-{count:05}{extension}", self.stem)).collect()
    }
}

/// The path and the header of each part of the model that the file at `path` belongs to.
pub fn read_parts(path: &Path) -> Result<Vec<(PathBuf, Header)>, Error> {
    let names = path.file_name().and_then(|name| name.to_str()).map(|name| Part::of(name).all());
    let paths =
        names.map_or(vec![path.into()], |names| names.into_iter().map(|name| path.with_file_name(name)).collect());
    let count = paths.len();
    let read = |(index, path): (usize, PathBuf)| {
        let mut header = Header::read(&path)?;
        let number = |key| header.get(key).and_then(Value::as_u32).unwrap_or(0) as usize;
        let (own, all) = (number("split.no") + 1, number("split.count").max(1));
        if (own, all) != (index + 1, count) {
            let cause = format!("it is part {own} of {all}, so its name must end in -{own:05}-of-{all:05}.gguf");
            return Err(Error { path, fault: Fault::Invalid(cause) });
        }
        if index > 0 {
            header.metadata = Default::default();
        }
        Ok((path, header))
    };
    paths.into_iter().enumerate().map(read).collect()
}
