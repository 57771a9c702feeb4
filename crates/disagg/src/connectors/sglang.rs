//! `sglang`: both workers get the same request, and meet in a room on the prefill worker's bootstrap server.

use axum_core::body::Body;
use axum_core::response::Response;
use http::StatusCode;
use http::header::RETRY_AFTER;
use kvloom_api::{ApiError, ApiType, DATA_PARALLEL_RANK, SGLANG_PREFILL_RANK_FIELD, SGLANG_RANK_FIELD};

use crate::prefill::Legs;
use crate::{Address, Call, Failure, reply};

/// SGLang numbers a batch's rooms upwards from this one, and they must stay within a signed 64-bit integer.
const ROOMS: u64 = 1 << 62;

/// What a decode worker says, with status 400, of a request that has no prefill leg.
const NO_ROOM: &[u8] = b"without bootstrap room";

/// There is no cap, since an SGLang prefill worker never decodes.
///
/// Unless they are told the prefill worker's `rank`, both workers take it to be the room modulo the number of ranks,
/// and the prefill worker fails a request that was sent to another.
pub(crate) fn legs(call: Call, prefiller: &Address, rank: Option<usize>, bootstrap_port: u16) -> Legs {
    let mut decode = Room::new(bootstrap_port).enter(call).with_field(HOST, &prefiller.host);
    rank.inspect(|rank| decode.body.set(SGLANG_PREFILL_RANK_FIELD, rank));
    // A rank that the request asks for is the decode worker's.
    let mut prefill = decode.clone();
    prefill.headers.remove(DATA_PARALLEL_RANK);
    prefill.body.remove(SGLANG_RANK_FIELD);
    Legs { prefill, decode }
}

/// The reply to a request that had no prefill leg. A decode worker's refusal of that is no fault of the client's.
pub(crate) async fn unsplit_reply(api: ApiType, reply: Response) -> Result<Response, Failure> {
    if reply.status() != StatusCode::BAD_REQUEST {
        return Ok(reply);
    }
    let reply = reply::whole(reply).await?;
    Ok(match memchr::memmem::find(reply.body(), NO_ROOM) {
        Some(_) => no_prefill_worker(api),
        None => reply.map(Body::from),
    })
}

/// The answer to a request that needs a prefill worker and has none.
pub fn no_prefill_worker(api: ApiType) -> Response {
    let message = "No prefill worker could take the request, and SGLang's decode workers cannot prefill.";
    let mut response = api.error_response(ApiError::unavailable(message));
    response.headers_mut().insert(RETRY_AFTER, 1.into());
    response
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
