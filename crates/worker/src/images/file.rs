//! An image's file, with the settings under which it is cut into tiles.

use kvloom_engine::{ImageHash, Picture};
use kvloom_media::inline::{from_base64, to_base64};
use kvloom_media::{Grid, ImageError, Tiling, TilingOptions, decode, measure};
use sha2::{Digest, Sha256};

use super::Vision;

/// Starts what is hashed and what is packed. A change to either, or to decoding or resizing, needs a new number.
const FORMAT: &str = "kvloom-image/1 ";

pub(super) struct ImageFile {
    bytes: Vec<u8>,
    options: TilingOptions,
    tiling: Tiling,
    pub(super) grid: Grid,
    /// Covers the encoder's weights too, so whatever is stored or sent under it is never another model's.
    pub(super) hash: ImageHash,
}

impl ImageFile {
    /// Reads only the file's header.
    pub(super) fn new(
        vision: &Vision,
        bytes: Vec<u8>,
        options: TilingOptions,
        salt: Option<&str>,
    ) -> Result<Self, ImageError> {
        let tiling = vision.tiling.with(options);
        let grid = tiling.grid(measure(&bytes)?);
        let label = format!("{FORMAT}{:016x} {tiling:?} {salt:?}\n", vision.encoder.digest());
        let hash = Sha256::new().chain_update(label).chain_update(&bytes).finalize().into();
        Ok(Self { bytes, options, tiling, grid, hash })
    }

    /// As an item of `kwargs_data`. It holds the file and not its pixels, which would be many times larger.
    pub(super) fn pack(&self) -> String {
        let header = format!("{FORMAT}{}\n", serde_json::json!(self.options));
        to_base64(&[header.as_bytes(), &self.bytes].concat())
    }

    /// The reverse of [`Self::pack`].
    pub(super) fn unpack(item: &str) -> Option<(Vec<u8>, TilingOptions)> {
        let mut header = from_base64(item).ok()?;
        let file = header.split_off(header.iter().position(|&byte| byte == b'\n')? + 1);
        Some((file, serde_json::from_slice(header.strip_prefix(FORMAT.as_bytes())?).ok()?))
    }

    /// Decodes the whole file, and keeps nothing.
    pub(super) fn check(&self) -> Result<(), ImageError> {
        decode(&self.bytes).map(drop)
    }
}

impl Picture for ImageFile {
    fn tiles(&self) -> Result<Box<dyn Iterator<Item = Vec<f32>>>, String> {
        Ok(Box::new(self.tiling.tiles(decode(&self.bytes).map_err(|error| error.to_string())?)))
    }
}
