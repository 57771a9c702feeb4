//! The series of embedding and reranking models.

use std::fmt;
use std::sync::Arc;

use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::Counter;

pub(crate) struct PoolingMetrics {
    labels: [(&'static str, String); 1],
    pub(crate) inputs: Counter,
    pub(crate) tokens: Counter,
}

#[derive(Default)]
pub(super) struct Poolers(Vec<Arc<PoolingMetrics>>);

impl Poolers {
    pub(super) fn add(&mut self, model_name: &str) -> Arc<PoolingMetrics> {
        let (inputs, tokens) = Default::default();
        self.0
            .push_mut(Arc::new(PoolingMetrics { labels: [("model_name", model_name.into())], inputs, tokens }))
            .clone()
    }

    pub(super) fn encode(&self, encoder: &mut DescriptorEncoder) -> fmt::Result {
        self.family(encoder, "kvloom_pooling_inputs", "Texts embedded and documents scored.", |own| &own.inputs)?;
        self.family(encoder, "kvloom_pooling_tokens", "The tokens of those inputs.", |own| &own.tokens)
    }

    fn family(
        &self,
        encoder: &mut DescriptorEncoder,
        name: &str,
        help: &str,
        of: fn(&PoolingMetrics) -> &Counter,
    ) -> fmt::Result {
        if self.0.is_empty() {
            return Ok(());
        }
        let mut family = encoder.encode_descriptor(name, help, None, MetricType::Counter)?;
        self.0.iter().try_for_each(|own| of(own).encode(family.encode_family(&own.labels)?))
    }
}
