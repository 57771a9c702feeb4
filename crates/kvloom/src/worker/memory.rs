//! Fitting models into the machine's memory.

use anyhow::bail;
use bytesize::ByteSize;
use kvloom_model::{ModelConfig, Precision};
use sysinfo::{MemoryRefreshKind, ProcessRefreshKind, ProcessesToUpdate, RefreshKind, System};

/// What the process takes beside weights and KV.
const OVERHEAD: u64 = 256 << 20;

/// The memory that this process can still take, within its container's limit if it has one.
#[derive(Clone, Copy)]
pub(crate) struct FreeMemory {
    bytes: u64,
    swap: u64,
}

impl FreeMemory {
    pub(crate) fn now() -> Self {
        let mut system =
            System::new_with_specifics(RefreshKind::nothing().with_memory(MemoryRefreshKind::everything()));
        let own = sysinfo::Pid::from_u32(std::process::id());
        system.refresh_processes_specifics(ProcessesToUpdate::Some(&[own]), false, ProcessRefreshKind::nothing());
        let limits = system.process(own).and_then(|process| process.cgroup_limits()).or_else(|| system.cgroup_limits());
        // A container's files in the page cache count against it, but give way.
        let (bytes, swap) = limits
            .map_or((u64::MAX, u64::MAX), |limits| (limits.total_memory.saturating_sub(limits.rss), limits.free_swap));
        Self { bytes: bytes.min(system.available_memory()), swap: swap.min(system.free_swap()) }
    }

    /// What is left once `model` is loaded in `precision`. If it does not fit, names what would help.
    pub(crate) fn after(self, model: &ModelConfig, precision: Precision) -> anyhow::Result<Self> {
        let fits = |precision| model.weight_bytes(precision) + OVERHEAD <= self.bytes + self.swap;
        if fits(precision) {
            return Ok(Self { bytes: self.bytes.saturating_sub(model.weight_bytes(precision)), ..self });
        }
        let size = |precision| ByteSize(model.weight_bytes(precision));
        let remedy = match [Precision::Int8, Precision::Int4].into_iter().find(|&smaller| fits(smaller)) {
            _ if model.is_quantized() => "choose a smaller GGUF file".into(),
            Some(smaller) => format!("with --quantization {} they take {}", smaller.name(), size(smaller)),
            None => format!("even with --quantization int4 they take {}", size(Precision::Int4)),
        };
        bail!(
            "the model does not fit in memory: its weights take {}, and {} is free; {remedy}",
            size(precision),
            ByteSize(self.bytes)
        )
    }

    /// What each of `engines` engines may divide into KV caches.
    pub(crate) fn for_each_of(self, engines: usize) -> u64 {
        self.bytes.saturating_sub(OVERHEAD) / engines as u64
    }
}
