//! A name for a model's content, by which KV is kept apart from any other model's. Stored KV is filed under it, so a
//! change to how it is computed makes that KV unreachable.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use kvloom_kernels::KvElement;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::config::ModelConfig;
use crate::config::layers::{Activation, FeedForward};
use crate::config::rope::Scaling;

/// A sum of hashes, so that threads can add the parts in any order.
#[derive(Default)]
pub(crate) struct Digest(AtomicU64);

impl Digest {
    /// Starts with the settings of a decoder.
    pub(crate) fn of_settings(config: &ModelConfig) -> Self {
        let digest = Self::default();
        if digest.add_plain_settings(config).is_none() {
            let decoder = serde_json::to_vec(&config.decoder).expect("a decoder is plain data");
            digest.add(b"decoder", &decoder);
            if config.decoder.kv_element() == KvElement::F16 {
                digest.add(b"KV", b"f16");
            }
        }
        digest
    }

    /// Adds the few settings of a plain Llama, Mistral or Qwen, in the form under which version 1 of the disk tier
    /// first filed their blocks. Gives `None`, and adds nothing, for a model that has more to it.
    fn add_plain_settings(&self, config: &ModelConfig) -> Option<()> {
        let decoder = &config.decoder;
        let attention = decoder.attentions().next()?;
        let rope = attention.rope.as_ref()?;
        let plain = config.family.is_one_of(&["llama", "mistral", "qwen2", "qwen3"])
            && matches!(decoder.layers[0].feed_forward, FeedForward::Dense(mlp) if mlp.activation == Activation::Silu)
            && matches!(rope.scaling, Scaling::None | Scaling::Linear { .. } | Scaling::Llama3 { .. })
            && decoder.attentions().all(|other| other.slides == attention.slides);
        plain.then(|| {
            self.add(b"heads", &[attention.heads, attention.kv_heads, attention.head_dim].map(|count| count as u64));
            self.add(b"constants", &[decoder.norm_epsilon, rope.theta]);
            if rope.scaling != Scaling::None {
                self.add(b"frequencies", &rope.rotary(attention.head_dim).frequencies);
            }
        })
    }

    /// Each part needs a `place` of its own.
    pub(crate) fn add<T: bytemuck::Pod>(&self, place: &[u8], part: &[T]) {
        self.0.fetch_add(xxh3_64_with_seed(bytemuck::cast_slice(part), xxh3_64(place)), Relaxed);
    }

    /// Adds all the parts of another.
    pub(crate) fn merge(&self, other: u64) {
        self.0.fetch_add(other, Relaxed);
    }

    pub(crate) fn finish(&self) -> u64 {
        self.0.load(Relaxed)
    }
}
