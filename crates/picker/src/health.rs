//! `grpc.health.v1`, less `Watch`.

use std::collections::BTreeMap;

use prost::Message;

use crate::grpc::{Call, Status};
use crate::proto;

pub(crate) const LIVENESS: &str = "liveness";
pub(crate) const READINESS: &str = "readiness";
pub(crate) const MAX_MESSAGE_BYTES: usize = 1 << 12;

const SERVING: i32 = 1;
const NOT_SERVING: i32 = 2;
const SERVICE_UNKNOWN: i32 = 3;

#[derive(Clone, PartialEq, Message)]
struct ListResponse {
    #[prost(btree_map = "string, message", tag = "1")]
    statuses: BTreeMap<String, i32>,
}

/// A check's request and response have the shapes of a wrapped string and a wrapped number.
pub(crate) async fn answer(mut call: Call, is_serving: impl Fn(&str) -> Option<bool>) -> Result<(), Status> {
    let status =
        |service: &str| is_serving(service).map_or(SERVICE_UNKNOWN, |is_up| if is_up { SERVING } else { NOT_SERVING });
    match call.path.as_str() {
        "/grpc.health.v1.Health/Check" => {
            let service: String = call.inbound.next().await?.unwrap_or_default();
            call.outbound.send(status(&service)).await?;
        }
        "/grpc.health.v1.Health/List" => {
            let statuses = [LIVENESS, READINESS, proto::SERVICE].map(|service| (service.to_owned(), status(service)));
            call.outbound.send(ListResponse { statuses: statuses.into() }).await?;
        }
        _ => return Err(Status::unimplemented()),
    }
    // Ending before the request has would reset the stream.
    while call.inbound.next::<()>().await?.is_some() {}
    Ok(())
}
