//! The pages that show a fleet to its operator, whichever face serves them.

mod explain;
mod live;
mod metrics;

pub use explain::{EXPLAIN_PATH, explain};
pub use live::{LIVE_PATH, live_figures, live_page, show_refusal};
pub use metrics::register_metrics;
