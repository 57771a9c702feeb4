//! The commands that choose workers (`route`, `serve` and `epp`), and the flags that they share.

pub(crate) mod epp;
pub(crate) mod placement;
pub(crate) mod pool;
pub(crate) mod route;
pub(crate) mod scaling;
pub(crate) mod serve;
pub(crate) mod shared;
pub(crate) mod subscribe;
