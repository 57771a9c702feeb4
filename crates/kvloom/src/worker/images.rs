//! The flags of a model that takes images, and its encoders.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use bytesize::ByteSize;
use kvloom_engine::Encoder;
use kvloom_media::{FetchRules, Fetcher, Reach, Tiling, TilingOptions};
use kvloom_model::{Isa, Pool, VisionConfig, VisionModel};
use kvloom_prompt::ModelFiles;
use kvloom_worker::Vision;

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Images")]
pub(crate) struct ImageFlags {
    /// The most memory that each worker's cache of encoded images may take
    #[arg(long, value_name = "SIZE", default_value_t = ByteSize::mib(256))]
    encoder_cache_memory: ByteSize,
    /// How images are cut into tiles unless a request says otherwise, such as '{"do_image_splitting": false}'
    #[arg(long, value_name = "JSON", value_parser = |text: &str| serde_json::from_str::<TilingOptions>(text))]
    mm_processor_kwargs: Option<TilingOptions>,
    /// The only hosts that images may be fetched from [default: any with a public address]
    #[arg(long, value_name = "HOST", num_args = 1..)]
    allowed_media_domains: Vec<String>,
    /// Also fetch images from 10/8, 172.16/12 and 192.168/16
    #[arg(long)]
    allow_private_media: bool,
    /// Also fetch images from this machine
    #[arg(long)]
    allow_loopback_media: bool,
    /// The largest image that is fetched
    #[arg(long, value_name = "SIZE", default_value_t = ByteSize::mib(32))]
    max_media_download_size: ByteSize,
    /// The longest that fetching an image may take
    #[arg(long, value_name = "SECONDS", default_value_t = 10, value_parser = clap::value_parser!(u64).range(1..=3600))]
    media_download_timeout: u64,
}

/// What the workers of a process share of an image encoder.
pub(crate) struct Sight {
    model: Arc<VisionModel>,
    tiling: Tiling,
    fetcher: Fetcher,
    cache_bytes: u64,
}

/// `None` for a model that takes no images, and for a multimodal one of which only the text half runs.
pub(crate) fn read_image_settings(files: &ModelFiles) -> anyhow::Result<Option<(VisionConfig, Tiling)>> {
    let Some(config) = VisionConfig::read(&files.config)? else { return Ok(None) };
    let path =
        files.preprocessor_config.as_ref().context("the model takes images, but has no preprocessor_config.json")?;
    Ok(Some((config, kvloom_prompt::read_json(path)?)))
}

impl ImageFlags {
    /// `None` for a model that takes no images. Blocks.
    pub(crate) fn load(&self, files: &ModelFiles, isa: Isa) -> anyhow::Result<Option<Sight>> {
        let Some((config, tiling)) = read_image_settings(files)? else { return Ok(None) };
        let rules = FetchRules {
            timeout: Some(Duration::from_secs(self.media_download_timeout)),
            max_bytes: self.max_media_download_size.as_u64(),
            domains: self.allowed_media_domains.clone(),
            reach: Reach { private: self.allow_private_media, loopback: self.allow_loopback_media },
        };
        Ok(Some(Sight {
            model: Arc::new(VisionModel::load(config, &files.weights, isa, Pool::default_threads())?),
            tiling: tiling.with(self.mm_processor_kwargs.unwrap_or_default()),
            fetcher: Fetcher::new(rules).context("cannot prepare to fetch images")?,
            cache_bytes: self.encoder_cache_memory.as_u64(),
        }))
    }
}

impl Sight {
    /// An encoder, with a cache of its own, for one worker.
    pub(crate) fn start(&self, threads: usize) -> anyhow::Result<Vision> {
        let encoder = Encoder::start(self.model.clone(), threads, self.cache_bytes);
        Ok(Vision::new(encoder.context("cannot start the image encoder")?, self.tiling, self.fetcher.clone())?)
    }
}
