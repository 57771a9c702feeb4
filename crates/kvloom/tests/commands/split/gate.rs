//! A TCP relay before a decode worker, which halts a split request at a chosen step.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

const PORT_KEY: &str = "\"remote_port\":";
/// Past the greeting, and inside the first block.
const PULLED_BYTES: usize = 10_000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Halt {
    /// The proxy has sent the decode leg, and the worker has seen none of it.
    DecodeLeg,
    Pull,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Shut(Halt),
    Holding,
    Open,
}

pub(super) struct Gate {
    state: watch::Sender<State>,
    http: Relay,
    /// Decode legs are pointed at this, in place of the prefill worker's KV port.
    kv: Relay,
}

struct Relay {
    listener: TcpListener,
    target: AtomicU16,
}

impl Relay {
    async fn to(target: u16) -> Self {
        Self { listener: TcpListener::bind("127.0.0.1:0").await.unwrap(), target: target.into() }
    }

    fn port(&self) -> u16 {
        self.listener.local_addr().unwrap().port()
    }
}

impl Gate {
    pub(super) async fn before(decode: u16, halt: Option<Halt>) -> Arc<Self> {
        let state = watch::Sender::new(halt.map_or(State::Open, State::Shut));
        let gate = Arc::new(Self { state, http: Relay::to(decode).await, kv: Relay::to(0).await });
        for place in [Halt::DecodeLeg, Halt::Pull] {
            let gate = gate.clone();
            tokio::spawn(async move {
                while let Ok((caller, _)) = gate.relay(place).listener.accept().await {
                    tokio::spawn(gate.clone().join(place, caller));
                }
            });
        }
        gate
    }

    pub(super) fn port(&self) -> u16 {
        self.http.port()
    }

    pub(super) async fn reached(&self) {
        self.state.subscribe().wait_for(|&state| state == State::Holding).await.unwrap();
    }

    pub(super) fn open(&self) {
        self.state.send_replace(State::Open);
    }

    fn relay(&self, place: Halt) -> &Relay {
        if place == Halt::Pull { &self.kv } else { &self.http }
    }

    /// Either side's end is the other's.
    async fn join(self: Arc<Self>, place: Halt, mut caller: TcpStream) -> io::Result<()> {
        let mut called = TcpStream::connect(("127.0.0.1", self.relay(place).target.load(Relaxed))).await?;
        let ((from_caller, to_caller), (from_called, to_called)) = (caller.split(), called.split());
        tokio::select! {
            ended = self.pipe(place, from_caller, to_called) => ended,
            ended = self.pipe(place, from_called, to_caller) => ended,
        }
    }

    async fn pipe(&self, place: Halt, mut from: ReadHalf<'_>, mut to: WriteHalf<'_>) -> io::Result<()> {
        let (mut buffer, mut total) = (vec![0; 1 << 16], 0);
        while let length @ 1.. = from.read(&mut buffer).await? {
            total += length;
            let is_there = match place {
                Halt::DecodeLeg => self.redirect_pull(&mut buffer[..length]),
                Halt::Pull => total > PULLED_BYTES,
            };
            if is_there && *self.state.borrow() == State::Shut(place) {
                self.state.send_replace(State::Holding);
                self.state.subscribe().wait_for(|&state| state == State::Open).await.unwrap();
            }
            to.write_all(&buffer[..length]).await?;
        }
        Ok(())
    }

    /// Whether `chunk` is a decode leg. Free ports have five digits, so its length stays the same.
    fn redirect_pull(&self, chunk: &mut [u8]) -> bool {
        let Some(key) = chunk.windows(PORT_KEY.len()).position(|key| key == PORT_KEY.as_bytes()) else { return false };
        let port = &mut chunk[key + PORT_KEY.len()..][..5];
        self.kv.target.store(str::from_utf8(port).unwrap().parse().unwrap(), Relaxed);
        port.copy_from_slice(self.kv.port().to_string().as_bytes());
        true
    }
}
