mod fake;
mod identity;
mod sampling;
mod scheduling;
