//! Rewrites one value as JSON. Models mix JSON, Python's literals and Gemma's, so one reader takes all three.

use serde_json::Value;

use super::{Cursor, Stop};

/// Gemma's, between which nothing is escaped.
pub(super) const RAW_QUOTE: &str = "<|\"|>";
const MAX_DEPTH: usize = 100;

/// Appends the next value to `json`.
pub(super) fn read(text: &mut Cursor, json: &mut String) -> Result<(), Stop> {
    read_at(0, text, json)
}

fn read_at(depth: usize, text: &mut Cursor, json: &mut String) -> Result<(), Stop> {
    if depth > MAX_DEPTH {
        return Err(Stop::Invalid);
    }
    if let Some(string) = string(text)? {
        push_string(json, &string);
    } else if text.take("{")? {
        items(text, "}", "{}", json, |text, json| {
            let key = match string(text)? {
                Some(key) => text.expect(":").map(|()| key)?,
                None => text.until(":")?.trim().to_owned(),
            };
            push_string(json, &key);
            json.push(':');
            read_at(depth + 1, text, json)
        })?;
    } else if text.take("[")? {
        items(text, "]", "[]", json, |text, json| read_at(depth + 1, text, json))?;
    } else if text.take("(")? {
        items(text, ")", "[]", json, |text, json| read_at(depth + 1, text, json))?;
    } else {
        json.push_str(match text.word()? {
            "true" | "True" => "true",
            "false" | "False" => "false",
            "null" | "None" => "null",
            number if number.parse::<serde_json::Number>().is_ok() => number,
            _ => return Err(Stop::Invalid),
        });
    }
    Ok(())
}

/// Reads items with commas between them up to `close`, and writes them between the two `brackets`.
pub(super) fn items(
    text: &mut Cursor,
    close: &str,
    brackets: &str,
    json: &mut String,
    mut item: impl FnMut(&mut Cursor, &mut String) -> Result<(), Stop>,
) -> Result<(), Stop> {
    json.push_str(&brackets[..1]);
    let mut has_ended = text.take(close)?;
    while !has_ended {
        item(text, json)?;
        has_ended = text.ends_list(close)?;
        json.push_str(if has_ended { "" } else { "," });
    }
    json.push_str(&brackets[1..]);
    Ok(())
}

pub(super) fn push_string(json: &mut String, text: &str) {
    json.push_str(&Value::from(text).to_string());
}

/// The next value, if it is a string.
pub(super) fn string(text: &mut Cursor) -> Result<Option<String>, Stop> {
    if text.take(RAW_QUOTE)? {
        return Ok(Some(text.until(RAW_QUOTE)?.into()));
    }
    for quote in ["\"\"\"", "'''", "\"", "'"] {
        if text.take(quote)? {
            return unescape(text, quote).map(Some);
        }
    }
    Ok(None)
}

fn unescape(text: &mut Cursor, quote: &str) -> Result<String, Stop> {
    // In UTF-16, since JSON escapes some characters as two halves.
    let (mut units, mut chars, ran_out) = (Vec::new(), text.rest.chars(), text.ran_out());
    while !chars.as_str().starts_with(quote) {
        let mut next = || chars.next().ok_or(ran_out);
        let mut c = next()?;
        if c == '\\' {
            let escape = next()?;
            let mut hex =
                |digits| (0..digits).try_fold(0, |code, _| Ok(code << 4 | next()?.to_digit(16).ok_or(Stop::Invalid)?));
            c = match escape {
                'n' => '\n',
                'r' => '\r',
                't' => '\t',
                'b' => '\u{8}',
                'f' => '\u{c}',
                '"' | '\'' | '\\' | '/' => escape,
                'x' | 'U' => char::from_u32(hex(if escape == 'x' { 2 } else { 8 })?).ok_or(Stop::Invalid)?,
                'u' => {
                    units.push(hex(4)? as u16);
                    continue;
                }
                // As in Python, where `\d` is two characters.
                _ => {
                    units.push(b'\\'.into());
                    escape
                }
            };
        }
        units.extend_from_slice(c.encode_utf16(&mut [0; 2]));
    }
    text.rest = &chars.as_str()[quote.len()..];
    Ok(String::from_utf16_lossy(&units))
}
