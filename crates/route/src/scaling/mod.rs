//! How many workers each role needs for the operator's targets, and what each worker's cache is worth.
//!
//! The scheduler keeps a `meter` for each role: the rate of `arrivals`, and a sample of recent legs, each with the part
//! of its prompt that `history` has seen before and how long ago. None of that depends on the size of the fleet.
//! A driver copies it out as a [`Demand`], and a [`Sizer`] then searches a `model` of the fleet for the smallest size
//! that meets the targets. So a request pays for a few table operations, and the search needs no lock on the scheduler.

mod arrivals;
mod history;
pub(crate) mod meter;
mod model;
mod sizer;
mod traffic;
pub(crate) mod worth;

pub use self::meter::Demand;
pub use self::sizer::{Need, ScalingGoal, Sizer};
