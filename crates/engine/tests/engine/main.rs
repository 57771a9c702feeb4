mod disk;
mod fake;
mod identity;
mod lookup;
mod sampling;
mod scheduling;
mod spans;
mod store;
