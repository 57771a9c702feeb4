//! Files written into a request: base64, and `data:` URLs.

use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use base64::{Engine, alphabet};

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum InlineError {
    #[error("its URL is not of the form data:TYPE;base64,DATA")]
    Form,
    #[error("its data is not valid base64")]
    Base64,
}

/// A `data:` URL, with its content still encoded.
pub struct DataUrl<'a> {
    /// Without parameters.
    pub media_type: &'a str,
    pub base64: &'a str,
}

pub fn is_data_url(url: &str) -> bool {
    url.get(..5).is_some_and(|scheme| scheme.eq_ignore_ascii_case("data:"))
}

impl<'a> DataUrl<'a> {
    pub fn parse(url: &'a str) -> Result<Self, InlineError> {
        let (header, base64) = url.split_once(',').filter(|_| is_data_url(url)).ok_or(InlineError::Form)?;
        let mut fields = header["data:".len()..].split(';').map(str::trim);
        let media_type = fields.next().unwrap_or_default();
        let is_base64 = fields.any(|field| field.eq_ignore_ascii_case("base64"));
        if is_base64 { Ok(Self { media_type, base64 }) } else { Err(InlineError::Form) }
    }

    /// Whether it claims to be in a format that [`crate::decode`] reads.
    pub fn is_image(&self) -> bool {
        let types = ["image/jpeg", "image/jpg", "image/png", "image/gif", "image/webp"];
        types.iter().any(|known| known.eq_ignore_ascii_case(self.media_type))
    }
}

/// Also takes the line breaks that the `base64` command writes.
pub fn from_base64(text: &str) -> Result<Vec<u8>, InlineError> {
    let joined = || text.split_ascii_whitespace().collect::<String>();
    BASE64.decode(text).or_else(|_| BASE64.decode(joined())).map_err(|_| InlineError::Base64)
}

pub fn to_base64(bytes: &[u8]) -> String {
    BASE64.encode(bytes)
}
