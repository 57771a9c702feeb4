//! What the live socket and the replay socket share.

use std::os::unix::fs::FileTypeExt;

use bytes::Bytes;
use kvloom_api::kv_events::{Address, BadAddress};
use zeromq::{Socket, ZmqError, ZmqMessage};

#[derive(Debug, thiserror::Error)]
pub enum EventError {
    #[error(transparent)]
    Address(#[from] BadAddress),
    #[error("cannot listen on {0}: {1}")]
    Listen(Address, ZmqError),
}

pub(super) async fn listen(socket: &mut impl Socket, address: &Address, purpose: &str) -> Result<(), EventError> {
    // A killed engine leaves its socket file behind. Like libzmq, the next one takes the name.
    if let Address::Ipc(path) = address
        && std::fs::metadata(path).is_ok_and(|file| file.file_type().is_socket())
    {
        _ = std::fs::remove_file(path);
    }
    let bound = socket.bind(&address.to_string()).await.map_err(|error| EventError::Listen(address.clone(), error))?;
    tracing::info!("{purpose} KV events at {bound}");
    Ok(())
}

pub(super) fn multipart(frames: Vec<Bytes>) -> ZmqMessage {
    frames.try_into().expect("every message has frames")
}
