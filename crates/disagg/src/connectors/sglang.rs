//! `sglang`: both workers get the same request, and meet in a room on the prefill worker's bootstrap server.

use crate::prefill::Legs;
use crate::{Address, Call};

/// SGLang numbers a batch's rooms upwards from this one, and they must stay within a signed 64-bit integer.
const ROOMS: u64 = 1 << 62;

/// There is no cap, since an SGLang prefill worker never decodes.
pub(crate) fn legs(call: Call, prefiller: &Address, bootstrap_port: u16) -> Legs {
    let call = call
        .with_field("bootstrap_host", &prefiller.host)
        .with_field("bootstrap_port", bootstrap_port)
        .with_field("bootstrap_room", fastrand::u64(1..ROOMS));
    Legs { prefill: call.clone(), decode: call }
}
