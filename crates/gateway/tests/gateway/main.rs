mod affinity;
mod failures;
mod forwarding;
mod load;
mod server;
mod support;
