//! Rewrites one value as JSON. Models mix JSON, Python's literals and Gemma's, so one reader takes all three.

use serde_json::Value;

use super::{Cursor, Stop};

/// Gemma's, between which nothing is escaped.
pub(super) const RAW_QUOTE: &str = "<|\"|>";
const MAX_DEPTH: usize = 100;

/// Appends the next value to `json`. Of one that is not yet whole, it appends what no further text can change.
pub(super) fn read(text: &mut Cursor, json: &mut String) -> Result<(), Stop> {
    read_at(0, text, json)
}

fn read_at(depth: usize, text: &mut Cursor, json: &mut String) -> Result<(), Stop> {
    if depth > MAX_DEPTH {
        return Err(Stop::Invalid);
    }
    if let Some(quote) = opening_quote(text)? {
        let (string, outcome) = contents(text, quote);
        push_string_start(json, &string);
        outcome?;
        json.push('"');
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
        let start = text.rest;
        json.push_str(match text.word()? {
            "true" | "True" => "true",
            "false" | "False" => "false",
            "null" | "None" => "null",
            number if number.parse::<serde_json::Number>().is_ok() => number,
            _ => {
                text.rest = start;
                return Err(Stop::Invalid);
            }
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

/// As [`push_string`], without the closing quote.
pub(super) fn push_string_start(json: &mut String, text: &str) {
    push_string(json, text);
    json.pop();
}

/// The next value, if it is a string.
pub(super) fn string(text: &mut Cursor) -> Result<Option<String>, Stop> {
    let Some(quote) = opening_quote(text)? else { return Ok(None) };
    let (string, outcome) = contents(text, quote);
    outcome.map(|()| Some(string))
}

pub(super) fn opening_quote(text: &mut Cursor) -> Result<Option<&'static str>, Stop> {
    for quote in [RAW_QUOTE, "\"\"\"", "'''", "\"", "'"] {
        if text.take(quote)? {
            return Ok(Some(quote));
        }
    }
    Ok(None)
}

/// As much of a string as has come, and whether its closing `quote` has.
pub(super) fn contents(text: &mut Cursor, quote: &str) -> (String, Result<(), Stop>) {
    if quote == RAW_QUOTE {
        return (text.before(quote).into(), text.until(quote).map(drop));
    }
    // In UTF-16, since JSON escapes some characters as two halves.
    let mut units = Vec::new();
    let outcome = unescape(text, quote, &mut units);
    units.pop_if(|unit| outcome == Err(Stop::Incomplete) && (0xD800..0xDC00).contains(unit));
    (String::from_utf16_lossy(&units), outcome)
}

fn unescape(text: &mut Cursor, quote: &str, units: &mut Vec<u16>) -> Result<(), Stop> {
    let (mut chars, ran_out) = (text.rest.chars(), text.ran_out());
    while !chars.as_str().starts_with(quote) {
        text.rest = chars.as_str();
        if quote.starts_with(text.rest) {
            return Err(ran_out);
        }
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
    Ok(())
}
