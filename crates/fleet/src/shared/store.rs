//! The store's address, and the few commands that a replica sends it.

use std::fmt;
use std::time::Duration;

use kvloom_route::{ReplicaId, Update};
use redis::aio::MultiplexedConnection;
use redis::io::tcp::TcpSettings;
use redis::{AsyncConnectionConfig, Client, IntoConnectionInfo, RedisError, cmd, pipe};

/// A store that takes longer than this to connect or answer is lost.
const TIMEOUT: Duration = Duration::from_secs(2);
/// How long a read waits for an entry.
const BLOCK_MILLISECONDS: u64 = 500;
/// A read asks for about this many bytes, judging by the entries before it, so that it ends well within the timeout.
const READ_BYTES: usize = 4 << 20;
const MAX_ENTRIES_AT_ONCE: usize = 128;
/// The stream outlives the last replica by this many seconds.
const STREAM_LIFETIME: u64 = 3600;
const MARK_LIFETIME: u64 = 10;
/// The one field of an entry.
const FIELD: &str = "e";

/// Where a fleet's replicas share their state.
#[derive(Clone)]
pub struct SharedState {
    client: Client,
    stream: String,
    /// Whether workers that an operator adds through another replica are added here too.
    pub follows_adds: bool,
}

#[derive(Debug, thiserror::Error)]
#[error("it must be redis://[USER:PASSWORD@]HOST:PORT[/DATABASE], or rediss://… for TLS ({0})")]
pub struct SharedStateError(RedisError);

impl SharedState {
    /// Replicas share with those that have the same `url` and `fleet`. Connects to nothing yet.
    pub fn new(url: &str, fleet: &str) -> Result<Self, SharedStateError> {
        let info = url.into_connection_info().map_err(SharedStateError)?;
        let client = Client::open(info.set_tcp_settings(TcpSettings::default().set_nodelay(true)));
        let stream = format!("kvloom:v{}:{fleet}", Update::VERSION);
        Ok(Self { client: client.map_err(SharedStateError)?, stream, follows_adds: false })
    }

    pub(super) async fn connect(&self, replica: ReplicaId) -> Result<Connection, Loss> {
        let config =
            AsyncConnectionConfig::new().set_connection_timeout(Some(TIMEOUT)).set_response_timeout(Some(TIMEOUT));
        let redis = self.client.get_multiplexed_async_connection_with_config(&config).await?;
        let mark = format!("{}:replica:{:x}", self.stream, replica.0);
        Ok(Connection { redis, stream: self.stream.clone(), mark, entries_at_once: 1 })
    }
}

/// The stream and the store's address, without the password.
impl fmt::Display for SharedState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {}", self.stream, self.client.get_connection_info().addr())
    }
}

impl fmt::Debug for SharedState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Why sharing has stopped.
#[derive(Debug, thiserror::Error)]
pub(super) enum Loss {
    #[error(transparent)]
    Store(#[from] RedisError),
    #[error("the store was emptied")]
    Emptied,
    #[error("the fleet has stopped")]
    Stopped,
}

/// An entry's id, which is `MILLISECONDS-SEQUENCE` on the store's clock.
pub(super) type Position = String;

pub(super) struct Connection {
    redis: MultiplexedConnection,
    stream: String,
    /// A key of this replica's own. If it is gone, the store was emptied, even if a peer has made the stream anew.
    mark: String,
    entries_at_once: usize,
}

impl Connection {
    /// Makes the stream if there is none, and appends `entry`.
    pub(super) async fn open(&mut self, entry: &[u8]) -> Result<(), Loss> {
        let kind: String = cmd("TYPE").arg(&self.stream).query_async(&mut self.redis).await?;
        let mut commands = pipe();
        if !["stream", "none"].contains(&kind.as_str()) {
            commands.del(&self.stream);
        }
        commands.set_ex(&self.mark, 1, MARK_LIFETIME).cmd("XADD").arg((&self.stream, "*", FIELD)).arg(entry);
        Ok(commands.cmd("EXPIRE").arg((&self.stream, STREAM_LIFETIME)).exec_async(&mut self.redis).await?)
    }

    pub(super) async fn append(&mut self, entry: &[u8]) -> Result<Position, Loss> {
        let mut command = cmd("XADD");
        command.arg((&self.stream, "NOMKSTREAM", "*", FIELD)).arg(entry);
        command.query_async::<Option<_>>(&mut self.redis).await?.ok_or(Loss::Emptied)
    }

    /// Keeps the stream and the replica's mark from expiring.
    pub(super) async fn renew(&mut self) -> Result<(), Loss> {
        let mut commands = pipe();
        commands.cmd("EXPIRE").arg((&self.stream, STREAM_LIFETIME)).cmd("EXPIRE").arg((&self.mark, MARK_LIFETIME));
        let (has_stream, has_mark): (bool, bool) = commands.query_async(&mut self.redis).await?;
        (has_stream && has_mark).then_some(()).ok_or(Loss::Emptied)
    }

    pub(super) async fn trim_before(&mut self, position: &Position) -> Result<(), Loss> {
        Ok(cmd("XTRIM").arg((&self.stream, "MINID", position)).exec_async(&mut self.redis).await?)
    }

    /// Moves `position` back if it is past the stream's end, as after a change to a server with an earlier clock.
    pub(super) async fn rewind(&mut self, position: &mut Position) -> Result<(), Loss> {
        let mut command = cmd("XRANGE");
        command.arg((&self.stream, &*position, "+", "COUNT", 1));
        if command.query_async::<Vec<redis::Value>>(&mut self.redis).await?.is_empty() {
            *position = "0".to_owned();
        }
        Ok(())
    }

    /// The next entries after `position`, which moves past them, and whether they are the last. One that is not
    /// kvloom's comes as no bytes.
    pub(super) async fn read(&mut self, position: &mut Position, waits: bool) -> Result<(Vec<Vec<u8>>, bool), Loss> {
        type Entries = Vec<(Position, Vec<Vec<u8>>)>;
        let mut command = cmd("XREAD");
        command.arg(("COUNT", self.entries_at_once)).arg(waits.then_some(("BLOCK", BLOCK_MILLISECONDS)));
        command.arg(("STREAMS", &self.stream, &*position));
        let streams: Option<Vec<(String, Entries)>> = command.query_async(&mut self.redis).await?;
        let entries = streams.into_iter().flatten().flat_map(|(_, entries)| entries).map(|(id, mut fields)| {
            *position = id;
            fields.pop().unwrap_or_default()
        });
        let entries = Vec::from_iter(entries);
        let are_last = entries.len() < self.entries_at_once;
        let largest = entries.iter().map(Vec::len).fold(1, usize::max);
        self.entries_at_once = (READ_BYTES / largest).clamp(1, MAX_ENTRIES_AT_ONCE.min(2 * self.entries_at_once));
        Ok((entries, are_last))
    }
}
