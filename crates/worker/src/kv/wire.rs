//! The side channel's framing. The protocol is in `docs/kv-transfer.md`.

use std::io::{self, ErrorKind};
use std::time::Duration;

use kvloom_engine::KvFormat;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

/// How long either side waits for the other at any one point.
const PATIENCE: Duration = Duration::from_secs(5);
const MAX_TEXT_BYTES: usize = 1024;
/// A prompt of 16 million tokens, at the smallest block size.
pub(super) const MAX_BLOCKS: usize = 1 << 20;

/// What each side says first, and must hear from the other.
fn greeting(format: &KvFormat) -> String {
    format!("kvloom-kv/1 {format}")
}

pub(super) struct Wire(TcpStream);

impl Wire {
    pub(super) fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        Ok(Self(stream))
    }

    pub(super) async fn connect(host: &str, port: u16) -> io::Result<Self> {
        Self::new(patiently(TcpStream::connect((host, port))).await?)
    }

    pub(super) async fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        patiently(self.0.write_all(bytes)).await
    }

    pub(super) async fn receive(&mut self, into: &mut [u8]) -> io::Result<()> {
        patiently(self.0.read_exact(into)).await.map(drop)
    }

    pub(super) async fn send_count(&mut self, count: usize) -> io::Result<()> {
        self.send(&u32::try_from(count).map_err(io::Error::other)?.to_be_bytes()).await
    }

    pub(super) async fn receive_count(&mut self, most: usize) -> io::Result<usize> {
        let count = patiently(self.0.read_u32()).await? as usize;
        if count <= most { Ok(count) } else { Err(io::Error::other("the peer speaks another protocol")) }
    }

    pub(super) async fn send_text(&mut self, text: &str) -> io::Result<()> {
        self.send_count(text.len()).await?;
        self.send(text.as_bytes()).await
    }

    pub(super) async fn receive_text(&mut self) -> io::Result<String> {
        let mut text = vec![0; self.receive_count(MAX_TEXT_BYTES).await?];
        self.receive(&mut text).await?;
        String::from_utf8(text).map_err(io::Error::other)
    }

    /// Sends our greeting, and fails unless the peer's is the same.
    pub(super) async fn greet(&mut self, format: &KvFormat) -> io::Result<()> {
        let ours = greeting(format);
        self.send_text(&ours).await?;
        let theirs = self.receive_text().await?;
        if ours == theirs { Ok(()) } else { Err(io::Error::other(format!("the peer has {theirs:?}, not {ours:?}"))) }
    }
}

async fn patiently<T>(step: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    tokio::time::timeout(PATIENCE, step).await.map_err(|_| ErrorKind::TimedOut)?
}
