//! From a file's bytes to upright RGB pixels. The content decides the format, whatever the file is said to be.

use std::io::{Cursor, ErrorKind};

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, Limits, Rgb, RgbImage};

/// Takes in a 64-megapixel photo.
pub const MAX_PIXELS: u64 = 1 << 26;
/// JPEG's own limit.
const MAX_SIDE: u32 = u16::MAX as u32;
/// Room for the largest image at 8 bits a channel with alpha, and for a decoder's own buffers.
const MAX_BYTES: u64 = 5 * MAX_PIXELS;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size {
    pub width: u32,
    pub height: u32,
}

/// Each completes a sentence such as "The image cannot be used: …".
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ImageError {
    #[error("its format ({0}) is not supported; send JPEG, PNG, WebP or GIF")]
    Unsupported(String),
    #[error("the file is truncated")]
    Truncated,
    #[error("the file is damaged or truncated ({0})")]
    Damaged(String),
    #[error("its dimensions, {0}x{1}, are too large: the limits are {MAX_PIXELS} pixels and {MAX_SIDE} a side")]
    TooLarge(u32, u32),
    #[error("it is too large: decoding it would take more than {} MiB", MAX_BYTES >> 20)]
    TooCostly,
}

impl From<image::ImageError> for ImageError {
    fn from(error: image::ImageError) -> Self {
        match error {
            image::ImageError::IoError(error) if error.kind() == ErrorKind::UnexpectedEof => Self::Truncated,
            image::ImageError::Limits(_) => Self::TooCostly,
            image::ImageError::Unsupported(error) => Self::Unsupported(error.to_string()),
            error => Self::Damaged(error.to_string().trim_end().into()),
        }
    }
}

/// The size that [`decode`] would give, from the file's header alone.
pub fn measure(file: &[u8]) -> Result<Size, ImageError> {
    use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
    let (decoder, orientation) = open(file)?;
    let (width, height) = decoder.dimensions();
    let turned = matches!(orientation, Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH);
    Ok(if turned { Size { width: height, height: width } } else { Size { width, height } })
}

/// Turns the image as its EXIF data says, and lays it over white. Of an animation it takes the first frame.
pub fn decode(file: &[u8]) -> Result<RgbImage, ImageError> {
    let (decoder, orientation) = open(file)?;
    let image = DynamicImage::from_decoder(decoder)?;
    let mut image = DynamicImage::from(if image.has_alpha() { over_white(image) } else { image.into_rgb8() });
    image.apply_orientation(orientation);
    Ok(image.into_rgb8())
}

fn open(file: &[u8]) -> Result<(impl ImageDecoder, Orientation), ImageError> {
    let format = format(file)?;
    let (mut reader, mut limits) = (ImageReader::with_format(Cursor::new(file), format), Limits::no_limits());
    limits.max_alloc = Some(MAX_BYTES);
    reader.limits(limits);
    let mut decoder = reader.into_decoder()?;
    let (width, height) = decoder.dimensions();
    if u64::from(width) * u64::from(height) > MAX_PIXELS || width.max(height) > MAX_SIDE {
        Err(ImageError::TooLarge(width, height))
    } else if decoder.total_bytes() > MAX_BYTES {
        Err(ImageError::TooCostly)
    } else if width == 0 || height == 0 {
        Err(ImageError::Damaged("it has no pixels".into()))
    } else if format == ImageFormat::Jpeg && !jpeg_is_whole(file) {
        Err(ImageError::Truncated)
    } else {
        let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
        Ok((decoder, orientation))
    }
}

fn format(file: &[u8]) -> Result<ImageFormat, ImageError> {
    let unsupported = |name: &str| Err(ImageError::Unsupported(name.into()));
    match image::guess_format(file) {
        Ok(format @ (ImageFormat::Jpeg | ImageFormat::Png | ImageFormat::WebP | ImageFormat::Gif)) => Ok(format),
        Ok(format) => unsupported(&format!("{format:?}").to_uppercase()),
        Err(_) if file.is_empty() => Err(ImageError::Damaged("it is empty".into())),
        Err(_) if matches!(file.get(4..11), Some(b"ftyphei" | b"ftypmif")) => unsupported("HEIC"),
        Err(_) => unsupported("unknown"),
    }
}

/// The decoder pads a cut JPEG with grey and reports nothing, so this looks for the end marker. It skips the segments
/// before the first scan, since a thumbnail there has an end marker of its own.
fn jpeg_is_whole(mut file: &[u8]) -> bool {
    loop {
        file = match *file {
            [0xFF, 0xDA, ..] => return file.windows(2).any(|pair| pair == [0xFF, 0xD9]),
            [0xFF, 0xC0..=0xCF | 0xDB..=0xFE, high, low, ..] => {
                file.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default()
            }
            [_, ref rest @ ..] => rest,
            [] => return false,
        };
    }
}

fn over_white(image: DynamicImage) -> RgbImage {
    let image = image.into_rgba8();
    RgbImage::from_fn(image.width(), image.height(), |x, y| {
        let [colours @ .., alpha] = image[(x, y)].0.map(u32::from);
        Rgb(colours.map(|colour| ((colour * alpha + 255 * (255 - alpha) + 127) / 255) as u8))
    })
}
