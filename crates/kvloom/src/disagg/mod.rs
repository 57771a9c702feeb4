//! The commands that only split requests (`sidecar` and `coordinator`), and the connectors' ports.

pub(crate) mod connector_ports;
pub(crate) mod coordinator;
pub(crate) mod sidecar;
