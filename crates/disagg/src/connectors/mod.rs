//! One module a connector: the fields of its handshake, and the order of its legs.

pub(crate) mod mooncake;
pub(crate) mod moriio;
pub(crate) mod nixl;
pub(crate) mod offloading;
pub(crate) mod sglang;
pub(crate) mod shared_storage;

use serde::Serialize;

/// Tells a vLLM worker which half of the request is done elsewhere.
#[derive(Serialize)]
pub(crate) struct RemoteStage {
    do_remote_decode: bool,
    do_remote_prefill: bool,
}

impl RemoteStage {
    pub(crate) const PREFILL: Self = Self { do_remote_decode: true, do_remote_prefill: false };
    pub(crate) const DECODE: Self = Self { do_remote_decode: false, do_remote_prefill: true };
}
