//! Which addresses a client's URL may make this process dial.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// The addresses that are allowed beyond public ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reach {
    /// 10/8, 172.16/12 and 192.168/16.
    pub private: bool,
    /// This machine.
    pub loopback: bool,
}

impl Reach {
    /// Nothing allows the ranges in which clouds keep their metadata services: link-local, 100.64/10 and fc00::/7.
    pub fn allows(self, address: IpAddr) -> bool {
        match address {
            IpAddr::V4(address) => self.allows_v4(address),
            IpAddr::V6(Ipv6Addr::LOCALHOST) => self.loopback,
            IpAddr::V6(address) => match embedded_v4(address) {
                Some(address) => self.allows_v4(address),
                None => !(address.is_unicast_link_local() || address.is_unique_local() || address.is_multicast()),
            },
        }
    }

    fn allows_v4(self, address: Ipv4Addr) -> bool {
        match address.octets() {
            [127, ..] => self.loopback,
            [0, ..] | [169, 254, ..] | [100, 64..128, ..] | [224..=255, ..] => false,
            _ => self.private || !address.is_private(),
        }
    }
}

/// The IPv4 address that a mapped, compatible or NAT64 address leads to.
fn embedded_v4(address: Ipv6Addr) -> Option<Ipv4Addr> {
    let is_nat64 = address.segments()[..6] == [0x64, 0xff9b, 0, 0, 0, 0];
    address.to_ipv4().or(is_nat64.then(|| Ipv4Addr::from_bits(address.to_bits() as u32)))
}
