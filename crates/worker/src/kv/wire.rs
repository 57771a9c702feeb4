//! The side channel's framing. The protocol is in `docs/reference/kv-transfer.md`.

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::time::{Duration, Instant};

use kvloom_engine::{BlockHash, Chain, ImageKey, KvFormat, Recipe, RepairKey};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

/// How long either side waits for the other at any one point.
const PATIENCE: Duration = Duration::from_secs(5);
/// The same in a pull from a peer's cache. It is shorter, since no prefill has been spent on the blocks.
pub(super) const PULL_PATIENCE: Duration = Duration::from_secs(2);
/// A pull that falls [`PULL_PATIENCE`] behind this rate is given up.
const SLOWEST_BYTES_PER_SECOND: f64 = 4e6;
const MAX_TEXT_BYTES: usize = 1024;
const MAX_JSON_BYTES: usize = 64 << 20;
/// A prompt of 16 million tokens, at the smallest block size.
const MAX_BLOCKS: usize = 1 << 20;

/// What each side says first, and must hear from the other.
fn greeting(format: &KvFormat) -> String {
    format!("kvloom-kv/1 {format}")
}

pub(super) struct Wire {
    stream: TcpStream,
    /// How long one step of sending or receiving may take.
    pub(super) patience: Duration,
}

impl Wire {
    pub(super) fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        Ok(Self { stream, patience: PATIENCE })
    }

    pub(super) async fn connect(host: &str, port: u16) -> io::Result<Self> {
        Self::connect_with(PATIENCE, host, port).await
    }

    pub(super) async fn connect_with(patience: Duration, host: &str, port: u16) -> io::Result<Self> {
        Ok(Self { patience, ..Self::new(within(patience, TcpStream::connect((host, port))).await?)? })
    }

    pub(super) async fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        within(self.patience, self.stream.write_all(bytes)).await
    }

    pub(super) async fn receive(&mut self, into: &mut [u8]) -> io::Result<()> {
        within(self.patience, self.stream.read_exact(into)).await.map(drop)
    }

    pub(super) async fn send_count(&mut self, count: usize) -> io::Result<()> {
        self.send(&u32::try_from(count).map_err(io::Error::other)?.to_be_bytes()).await
    }

    pub(super) async fn receive_count(&mut self, most: usize) -> io::Result<usize> {
        let count = within(self.patience, self.stream.read_u32()).await? as usize;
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

    pub(super) async fn send_json(&mut self, value: &(impl Serialize + Sync)) -> io::Result<()> {
        self.send_text(&serde_json::to_string(value)?).await
    }

    pub(super) async fn receive_json<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let mut text = vec![0; self.receive_count(MAX_JSON_BYTES).await?];
        self.receive(&mut text).await?;
        // serde's message would quote the text, which may hold a salt.
        serde_json::from_slice(&text).map_err(|_| io::Error::other("the peer speaks another protocol"))
    }

    pub(super) async fn send_hashes(&mut self, hashes: &[BlockHash]) -> io::Result<()> {
        self.send_count(hashes.len()).await?;
        self.send(&hashes.iter().flat_map(|hash| hash.0).collect::<Vec<_>>()).await
    }

    pub(super) async fn receive_hashes(&mut self) -> io::Result<Vec<BlockHash>> {
        let mut hashes = vec![[0; size_of::<BlockHash>()]; self.receive_count(MAX_BLOCKS).await?];
        self.receive(hashes.as_flattened_mut()).await?;
        Ok(hashes.into_iter().map(BlockHash).collect())
    }

    /// Sends our greeting, and fails unless the peer's is the same.
    pub(super) async fn greet(&mut self, format: &KvFormat) -> io::Result<()> {
        let ours = greeting(format);
        self.send_text(&ours).await?;
        let theirs = self.receive_text().await?;
        if ours == theirs { Ok(()) } else { Err(io::Error::other(format!("the peer has {theirs:?}, not {ours:?}"))) }
    }
}

async fn within<T>(patience: Duration, step: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    tokio::time::timeout(patience, step).await.map_err(|_| ErrorKind::TimedOut)?
}

/// Finds out a peer that is never silent for long, and yet would take minutes.
pub(super) struct Pace {
    due: Instant,
}

impl Pace {
    pub(super) fn start() -> Self {
        Self { due: Instant::now() + PULL_PATIENCE }
    }

    pub(super) fn moved(&mut self, bytes: usize) -> io::Result<()> {
        let (now, earned) = (Instant::now(), Duration::from_secs_f64(bytes as f64 / SLOWEST_BYTES_PER_SECOND));
        self.due = (self.due + earned).min(now + PULL_PATIENCE);
        if now <= self.due { Ok(()) } else { Err(io::Error::other("the peer is too slow")) }
    }
}

/// A chain as it is sent. Each side works the hashes out for itself.
#[derive(Deserialize, Serialize)]
pub(super) struct WireChain {
    salt: Option<String>,
    label: Option<Vec<u8>>,
    exact: Option<usize>,
    tokens: Vec<u32>,
    images: Vec<([u8; 32], Range<usize>)>,
    #[serde(default)]
    repairs: Vec<([u8; 32], Range<usize>)>,
}

impl WireChain {
    pub(super) fn of(chain: &Chain) -> Self {
        let Recipe { salt, label, exact, tokens, images, repairs } = chain.recipe();
        let repairs = repairs.into_iter().map(|repair| (repair.hash, repair.tokens)).collect();
        let images = images.into_iter().map(|image| (image.hash, image.tokens)).collect();
        Self { salt, label, exact: (exact != usize::MAX).then_some(exact), tokens, images, repairs }
    }

    /// Takes time in proportion to the tokens.
    pub(super) fn hashed(self, block_size: usize) -> Chain {
        let Self { salt, label, exact, tokens, images, repairs } = self;
        let repairs = repairs.into_iter().map(|(hash, tokens)| RepairKey { hash, tokens }).collect();
        let images = images.into_iter().map(|(hash, tokens)| ImageKey { hash, tokens }).collect();
        Chain::from_recipe(
            block_size,
            Recipe { salt, label, exact: exact.unwrap_or(usize::MAX), tokens, images, repairs },
        )
    }
}
