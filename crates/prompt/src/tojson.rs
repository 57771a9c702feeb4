//! The `tojson` filter, spaced as Python's `json.dumps`. minijinja's own escapes HTML, which would change the tokens.

use std::io::{self, Write};

use minijinja::value::Kwargs;
use minijinja::{Error, Value};
use serde::Serialize;
use serde_json::Serializer;
use serde_json::ser::{Formatter, PrettyFormatter};

use crate::template::failure;

pub(crate) fn tojson(value: Value, options: Kwargs) -> Result<String, Error> {
    match options.get::<Option<u8>>("indent")? {
        Some(width) => write(&value, PrettyFormatter::with_indent(&vec![b' '; width.into()])),
        None => write(&value, Spaced),
    }
}

fn write(value: &Value, formatter: impl Formatter) -> Result<String, Error> {
    let mut json = Vec::new();
    value.serialize(&mut Serializer::with_formatter(&mut json, formatter)).map_err(failure)?;
    String::from_utf8(json).map_err(failure)
}

/// One line, with a space after each comma and colon.
struct Spaced;

impl Formatter for Spaced {
    fn begin_array_value<W: Write + ?Sized>(&mut self, writer: &mut W, first: bool) -> io::Result<()> {
        if first { Ok(()) } else { writer.write_all(b", ") }
    }

    fn begin_object_key<W: Write + ?Sized>(&mut self, writer: &mut W, first: bool) -> io::Result<()> {
        self.begin_array_value(writer, first)
    }

    fn begin_object_value<W: Write + ?Sized>(&mut self, writer: &mut W) -> io::Result<()> {
        writer.write_all(b": ")
    }
}
