//! Turns at parsing, tokenizing and compiling, whose time and memory grow with a request's body.
//!
//! Work waits only behind work of about its own size, so a large request never delays a small one. All workers of a
//! process share the lanes, as they share its cores and memory.

use std::sync::LazyLock;

use tokio::sync::{Semaphore, SemaphorePermit};

/// Work up to about a millisecond stays on the async thread, where it costs no hand-over.
const INLINE_BODY_BYTES: usize = 2048;
/// The largest body in each lane but the last.
const LANE_BODY_BYTES: [usize; 2] = [64 << 10, 1 << 20];

/// For text alone, and for slow work. The lanes of larger bodies leave cores for the engine.
static LANES: LazyLock<[[Semaphore; 3]; 2]> = LazyLock::new(|| {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    [(); 2].map(|()| [cores + 1, cores.div_ceil(2), cores.div_ceil(4)].map(Semaphore::new))
});

#[derive(Clone, Copy)]
pub(crate) struct Work {
    pub(crate) body_bytes: usize,
    /// Whether it has images or a grammar, which take time however short the body is.
    pub(crate) is_slow: bool,
}

impl Work {
    /// `None` if the work is too small to need a turn.
    pub(crate) async fn wait_for_turn(self) -> Option<SemaphorePermit<'static>> {
        if !self.is_slow && self.body_bytes <= INLINE_BODY_BYTES {
            return None;
        }
        let lane = LANE_BODY_BYTES.partition_point(|&most| most < self.body_bytes);
        LANES[usize::from(self.is_slow)][lane].acquire().await.ok()
    }
}
