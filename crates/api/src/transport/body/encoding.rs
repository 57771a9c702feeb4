//! Undoes what a client did to a body on the wire, or names it in the error.

use std::io::Read;

use bytes::Bytes;
use flate2::read::{MultiGzDecoder, ZlibDecoder};
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE};
use http::{HeaderMap, StatusCode};

use super::BodyBuffer;
use crate::ApiError;
use crate::error::excerpt;

const BOM: &[u8] = "\u{feff}".as_bytes();
const PIECE_BYTES: usize = 64 << 10;

impl BodyBuffer {
    /// The whole body, decompressed and without a byte order mark. `headers` lose what is no longer true of it.
    pub async fn finish(mut self, headers: &mut HeaderMap) -> Result<Bytes, ApiError> {
        if let Some(coding) = content_coding(headers).filter(|_| !self.as_ref().is_empty()) {
            let decompressed = tokio::task::spawn_blocking(move || self.decompress(&coding)).await;
            self = decompressed.map_err(|error| ApiError::internal(error.to_string()))??;
            headers.remove(CONTENT_ENCODING);
            headers.remove(CONTENT_LENGTH);
        }
        let mut body = Bytes::from_owner(self);
        if body.starts_with(BOM) {
            body = body.slice(BOM.len()..);
            headers.remove(CONTENT_LENGTH);
        }
        require_utf8(&body, headers).map(|()| body)
    }

    fn decompress(self, coding: &str) -> Result<Self, ApiError> {
        let mut reader: Box<dyn Read> = match coding {
            "gzip" | "x-gzip" => Box::new(MultiGzDecoder::new(self.as_ref())),
            "deflate" => Box::new(ZlibDecoder::new(self.as_ref())),
            _ => {
                let message = format!("Content-Encoding `{}` is not supported; gzip and deflate are.", excerpt(coding));
                return Err(ApiError::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, message));
            }
        };
        let broken = |error| format!("The body is not valid {coding}, which its Content-Encoding names: {error}.");
        let (mut plain, mut piece) = (self.successor(), vec![0; PIECE_BYTES]);
        loop {
            match reader.read(&mut piece).map_err(|error| ApiError::schema("body", broken(error)))? {
                0 => return Ok(plain),
                length => plain.push(Bytes::copy_from_slice(&piece[..length]))?,
            }
        }
    }
}

/// All that `Content-Encoding` lists but `identity`, in lower case.
fn content_coding(headers: &HeaderMap) -> Option<String> {
    let lists = headers.get_all(CONTENT_ENCODING).iter().map(|list| String::from_utf8_lossy(list.as_bytes()));
    let listed = Vec::from_iter(lists).join(",").to_lowercase();
    let codings: Vec<_> = listed.split(',').map(str::trim).filter(|one| !["", "identity"].contains(one)).collect();
    (!codings.is_empty()).then(|| codings.join(", "))
}

/// Refuses a JSON object in another charset. Python workers read UTF-16 and UTF-32, in which a proxy would miss the
/// fields that it must remove. Bodies that are not JSON, such as forms, pass.
fn require_utf8(body: &[u8], headers: &HeaderMap) -> Result<(), ApiError> {
    let is_filler = |byte: &&u8| matches!(byte, 0 | 0xfe | 0xff) || byte.is_ascii_whitespace();
    let mut marks = body.iter().filter(|byte| !is_filler(byte));
    if !matches!((marks.next(), marks.next()), (Some(b'{'), Some(b'"' | b'}'))) {
        return Ok(());
    }
    let found = match simdutf8::compat::from_utf8(body) {
        _ if body.iter().take(4).any(|&byte| byte == 0) => "it looks like UTF-16 or UTF-32".to_owned(),
        Err(error) => format!("byte {} is not valid UTF-8", error.valid_up_to()),
        Ok(_) => return Ok(()),
    };
    let kind = headers.get(CONTENT_TYPE).and_then(|kind| kind.to_str().ok()).unwrap_or_default().to_lowercase();
    let declared = kind.split_once("charset=").map(|(_, name)| format!(" Its declared charset is {}.", excerpt(name)));
    Err(ApiError::schema("body", format!("The body must be UTF-8, but {found}.{}", declared.unwrap_or_default())))
}
