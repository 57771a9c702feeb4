//! What kvloom asks of Kubernetes: fresh copies of objects, a lease, access reviews, and annotations on pods.

mod cluster;
mod lease;
mod reflection;
mod review;

pub use self::cluster::{Cluster, KubeError};
pub use self::lease::Election;
pub(crate) use self::reflection::{Query, Reflection};
