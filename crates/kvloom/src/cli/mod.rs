//! What every command shares: config files, the environment, flags' values, help, listening, TLS, keys, logs and
//! traces.

pub(crate) mod config_file;
pub(crate) mod environment;
pub(crate) mod examples;
pub(crate) mod go_flags;
pub(crate) mod keys_file;
pub(crate) mod listen;
pub(crate) mod log;
pub(crate) mod origins;
pub(crate) mod telemetry;
pub(crate) mod tls;
pub(crate) mod values;
pub(crate) mod yaml;
