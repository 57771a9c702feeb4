mod disk;
mod fake;
mod identity;
mod sampling;
mod scheduling;
mod spans;
mod store;
