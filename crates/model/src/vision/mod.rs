//! The image encoder of SmolVLM (the Idefics3 layout): a SigLIP transformer, whose outputs are gathered in squares and
//! projected to the decoder's width.

mod config;
mod forward;
mod weights;

pub use config::VisionConfig;
pub(crate) use config::decoder_config;
pub use forward::VisionBackend;
pub use weights::VisionModel;
