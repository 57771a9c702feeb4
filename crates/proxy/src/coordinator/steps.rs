//! The types of the steps, as configs and metrics name them.

pub(super) const REPLACE_MEDIA_URLS: &str = "replace-media-urls";
pub(super) const RENDER: &str = "render";
pub(super) const CONDITIONAL_DECODE: &str = "conditional-decode";
pub(super) const ENCODE: &str = kvloom_api::ENCODE_STAGE;
pub(super) const PREFILL: &str = "prefill";
pub(super) const DECODE: &str = "decode";

pub(super) const ALL: [&str; 6] = [REPLACE_MEDIA_URLS, RENDER, CONDITIONAL_DECODE, ENCODE, PREFILL, DECODE];
