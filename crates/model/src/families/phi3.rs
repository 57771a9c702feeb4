//! Phi-3 and Phi-4: Mistral with fused projections, heads that may turn in part, and LongRoPE.

use serde_json::json;

use super::Family;
use crate::config::layers::Decoder;
use crate::config::rope::RopeFields;
use crate::config::settings::Settings;
use crate::error::LoadError;

pub(super) const PHI3: Family = Family {
    names: &["Phi3ForCausalLM", "phi3"],
    defaults: || json!({"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5}),
    renames: &[],
    describe,
};

fn describe(settings: &Settings<'_>) -> Result<Decoder, LoadError> {
    let mut fields = RopeFields::read(settings)?;
    // The first checkpoints had other names for it.
    if matches!(fields.kind(), "su" | "yarn") {
        fields.rope_type = Some("longrope".into());
    }
    super::mistral::with_rope(settings, fields.partial(settings)?)
}
