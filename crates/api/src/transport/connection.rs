use std::net::IpAddr;

/// A request extension: the address of this machine to which the client connected.
#[derive(Clone, Copy, Debug)]
pub struct LocalAddress(pub IpAddr);
