//! `sglang`: both workers get the same request, and meet in a room on the prefill worker's bootstrap server.

use crate::prefill::Legs;
use crate::{Address, Call};

/// SGLang numbers a batch's rooms upwards from this one, and they must stay within a signed 64-bit integer.
const ROOMS: u64 = 1 << 62;

/// There is no cap, since an SGLang prefill worker never decodes.
pub(crate) fn legs(call: Call, prefiller: &Address, bootstrap_port: u16) -> Legs {
    let call = Room::new(bootstrap_port).enter(call).with_field(HOST, &prefiller.host);
    Legs { prefill: call.clone(), decode: call }
}

pub(crate) const HOST: &str = "bootstrap_host";

/// A meeting place, apart from its host.
#[derive(Clone, Copy)]
pub(crate) struct Room {
    port: u16,
    number: u64,
}

impl Room {
    pub(crate) fn new(port: u16) -> Self {
        Self { port, number: fastrand::u64(1..ROOMS) }
    }

    pub(crate) fn enter(self, call: Call) -> Call {
        call.with_field("bootstrap_port", self.port).with_field("bootstrap_room", self.number)
    }
}
