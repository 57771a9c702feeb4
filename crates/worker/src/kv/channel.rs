//! The TCP port on which leased blocks, cached blocks and images' embeddings are served.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use axum::serve::Listener;
use kvloom_api::kv_routes::Ticket;
use kvloom_engine::Encoder;
use tokio::net::{TcpListener, TcpStream};

use super::lease::Leases;
use super::tickets::{Permit, Tickets};
use super::wire::Wire;
use super::{embeddings, supply};

#[derive(Clone, Debug)]
pub struct ChannelOptions {
    /// The name that decode workers are told to dial, if not the address that the request came to.
    pub advertised_host: Option<String>,
    /// How long a lease lasts if nobody takes or releases it.
    pub lease_duration: Duration,
}

impl Default for ChannelOptions {
    fn default() -> Self {
        Self { advertised_host: None, lease_duration: Duration::from_secs(30) }
    }
}

/// The side channel of all the workers in a process.
#[derive(Clone)]
pub struct KvChannel {
    pub(super) leases: Leases,
    pub(super) tickets: Arc<Tickets>,
    encoders: Arc<Mutex<Vec<Encoder>>>,
    pub(super) address: SocketAddr,
    advertised_host: Option<String>,
}

impl KvChannel {
    /// Serves on `listener` for as long as the runtime lives.
    pub fn start(mut listener: TcpListener, options: ChannelOptions) -> io::Result<Self> {
        let (leases, address) = (Leases::new(options.lease_duration), listener.local_addr()?);
        let (tickets, encoders) = Default::default();
        let channel = Self { leases, tickets, encoders, address, advertised_host: options.advertised_host };
        let served = channel.clone();
        tokio::spawn(async move {
            loop {
                let (stream, _) = Listener::accept(&mut listener).await;
                // Every exchange ends by the peer closing, and the peer is the one to report a failure.
                tokio::spawn(serve(stream, served.clone()));
            }
        });
        Ok(channel)
    }

    /// Serves what `encoder` has cached.
    pub(crate) fn add_encoder(&self, encoder: Encoder) {
        self.encoders.lock().unwrap_or_else(PoisonError::into_inner).push(encoder);
    }

    /// Ends a lease, if there is one of that id.
    pub(crate) fn release(&self, id: &str) {
        drop(self.leases.take(id));
    }

    pub(super) fn ticket(&self, permit: Permit) -> Ticket {
        let knows_its_host = self.advertised_host.is_some() || !self.address.ip().is_unspecified();
        Ticket {
            remote_host: knows_its_host.then(|| self.host(None)),
            remote_port: self.address.port(),
            kvloom_ticket: self.tickets.issue(permit),
        }
    }

    /// Where a peer finds the channel, given the address by which its proxy found this process.
    pub(super) fn host(&self, reached_at: Option<IpAddr>) -> String {
        let ip = match self.address.ip() {
            IpAddr::V4(Ipv4Addr::UNSPECIFIED) => reached_at.unwrap_or(Ipv4Addr::LOCALHOST.into()),
            IpAddr::V6(Ipv6Addr::UNSPECIFIED) => reached_at.unwrap_or(Ipv6Addr::LOCALHOST.into()),
            bound => bound,
        };
        self.advertised_host.clone().unwrap_or_else(|| ip.to_canonical().to_string())
    }
}

/// The connection owns its lease, so the lease ends however the connection does.
async fn serve(stream: TcpStream, channel: KvChannel) -> io::Result<()> {
    let mut wire = Wire::new(stream)?;
    let opening = wire.receive_text().await?;
    if let Some(hash) = embeddings::asked_for(&opening) {
        let encoders = channel.encoders.lock().unwrap_or_else(PoisonError::into_inner).clone();
        return embeddings::serve(wire, hash, &encoders).await;
    }
    if let Some(ticket) = supply::ticket_in(&opening) {
        return supply::serve(wire, ticket, &channel.tickets).await;
    }
    let Some(lease) = channel.leases.take(&opening) else { return Ok(()) };
    wire.greet(lease.engine.kv_format()).await?;
    let held: HashMap<_, _> = (lease.prompts.iter())
        .flat_map(|prompt| prompt.hashes().iter().enumerate().map(move |(index, hash)| (*hash, (prompt, index))))
        .collect();
    let mut block = Vec::new();
    loop {
        let wanted = wire.receive_hashes().await?;
        let found: Vec<_> = wanted.iter().map_while(|hash| held.get(hash)).collect();
        wire.send_count(found.len()).await?;
        for &(prompt, index) in found {
            prompt.read(index, &mut block);
            lease.metrics.kv.served_blocks.inc();
            wire.send(&block).await?;
        }
    }
}
