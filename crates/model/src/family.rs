//! The architectures that the one decoder runs, and all that differs between them.

#[derive(Clone, Copy, Debug)]
pub(crate) struct Family {
    architecture: &'static str,
    model_type: &'static str,
    /// The projections of queries, keys and values have biases.
    pub(crate) qkv_bias: bool,
    /// Each query head and key head is normalised before its rotation.
    pub(crate) head_norm: bool,
    /// Whether `sliding_window` applies when `use_sliding_window` does not say.
    pub(crate) slides: bool,
}

const LLAMA: Family =
    Family { architecture: "LlamaForCausalLM", model_type: "llama", qkv_bias: false, head_norm: false, slides: false };

const FAMILIES: [Family; 4] = [
    LLAMA,
    Family { architecture: "MistralForCausalLM", model_type: "mistral", slides: true, ..LLAMA },
    Family { architecture: "Qwen2ForCausalLM", model_type: "qwen2", qkv_bias: true, ..LLAMA },
    Family { architecture: "Qwen3ForCausalLM", model_type: "qwen3", head_norm: true, ..LLAMA },
];

impl Family {
    /// By either of its names.
    pub(crate) fn named(name: &str) -> Option<Self> {
        FAMILIES.into_iter().find(|family| [family.architecture, family.model_type].contains(&name))
    }

    pub(crate) fn list() -> String {
        FAMILIES.map(|family| family.architecture).join(", ")
    }
}
