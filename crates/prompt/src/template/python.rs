//! What templates expect of Python's values, where minijinja differs or has nothing.

use std::borrow::Cow;

use minijinja::value::{ValueKind, from_args};
use minijinja::{Error, ErrorKind, State, Value};

/// Python's `str`.
pub(super) fn to_str(value: &Value) -> Cow<'_, str> {
    match (value.as_str(), value.kind()) {
        (Some(text), _) => text.into(),
        (_, ValueKind::Number | ValueKind::Seq | ValueKind::Map) => repr(value).into(),
        _ => value.to_string().into(),
    }
}

fn repr(value: &Value) -> String {
    let each = |write: &dyn Fn(Value) -> String| {
        value.try_iter().into_iter().flatten().map(write).collect::<Vec<_>>().join(", ")
    };
    match value.kind() {
        ValueKind::Seq => format!("[{}]", each(&|item| repr(&item))),
        ValueKind::Map => {
            let member = |key| format!("{}: {}", repr(&key), repr(&value.get_item(&key).unwrap_or_default()));
            format!("{{{}}}", each(&member))
        }
        ValueKind::Number if !value.is_integer() => f64::try_from(value.clone()).map(float).unwrap_or_default(),
        _ => format!("{value:?}"),
    }
}

/// Python's `repr`. It takes an exponent at the same sizes as Rust's `Debug`, but gives it a sign and two digits.
pub(super) fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}

pub(super) fn call_method(state: &mut State, value: &Value, method: &str, args: &[Value]) -> Result<Value, Error> {
    match (value.as_str(), method) {
        (Some(text), "removeprefix") => Ok(text.strip_prefix(from_args::<(&str,)>(args)?.0).unwrap_or(text).into()),
        (Some(text), "removesuffix") => Ok(text.strip_suffix(from_args::<(&str,)>(args)?.0).unwrap_or(text).into()),
        (Some(text), "partition" | "rpartition") => {
            let (separator,): (&str,) = from_args(args)?;
            let (halves, whole) = match method {
                "partition" => (text.split_once(separator), [text, "", ""]),
                _ => (text.rsplit_once(separator), ["", "", text]),
            };
            Ok(Vec::from(halves.map_or(whole, |(before, after)| [before, separator, after]).map(Value::from)).into())
        }
        (Some(text), "rsplit") => {
            let (separator, most): (&str, Option<i64>) = from_args(args)?;
            let pieces = most.and_then(|most| usize::try_from(most).ok()).map_or(usize::MAX, |most| most + 1);
            let mut pieces: Vec<_> = text.rsplitn(pieces, separator).map(Value::from).collect();
            pieces.reverse();
            Ok(pieces.into())
        }
        (Some(text), "index" | "rindex") => {
            let (part,): (&str,) = from_args(args)?;
            let at = if method == "index" { text.find(part) } else { text.rfind(part) };
            Ok(text[..at.ok_or_else(|| failure("substring not found"))?].chars().count().into())
        }
        (None, "index") if value.kind() == ValueKind::Seq => {
            let (wanted,): (&Value,) = from_args(args)?;
            value
                .try_iter()?
                .position(|item| item == *wanted)
                .map(Value::from)
                .ok_or(ErrorKind::InvalidOperation.into())
        }
        (None, "copy") => Ok(value.clone()),
        _ => minijinja_contrib::pycompat::unknown_method_callback(state, value, method, args),
    }
}

pub(super) fn failure(reason: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, reason.to_string())
}
