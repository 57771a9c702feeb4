//! SmolVLM's preprocessing, step for step as transformers' `Idefics3ImageProcessor` does it with Pillow. Each resize
//! leaves its mark on the logprobs, so none is merged with the next.

use std::num::NonZeroU16;

use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::U8x3;
use fast_image_resize::{FilterType, ResizeAlg, ResizeOptions, Resizer};
use image::RgbImage;
use serde::{Deserialize, Serialize};

use crate::Size;

/// The most that transformers scales an image to, whatever it is asked.
const MAX_EDGE: u32 = 4096;

/// The settings of `preprocessor_config.json`.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
pub struct Tiling {
    do_image_splitting: bool,
    size: Edge,
    max_image_size: Edge,
    image_mean: [f32; 3],
    image_std: [f32; 3],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct Edge {
    longest_edge: NonZeroU16,
}

/// The settings that an operator or a request may change: vLLM's `mm_processor_kwargs`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct TilingOptions {
    do_image_splitting: Option<bool>,
    size: Option<Edge>,
}

/// The tiles of an image, apart from the overview that follows them. An image that is not split has none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Grid {
    pub rows: u32,
    pub columns: u32,
}

impl Grid {
    /// With the overview.
    pub fn tiles(self) -> usize {
        (self.rows * self.columns) as usize + 1
    }

    /// What stands for the image in a prompt.
    pub fn text(self, tokens_per_tile: usize) -> String {
        const AROUND: &str = "<fake_token_around_image>";
        let tile = |name: &str| format!("{AROUND}<{name}>{}", "<image>".repeat(tokens_per_tile));
        let row = |row| (1..=self.columns).map(|column| tile(&format!("row_{row}_col_{column}"))).collect::<String>();
        let rows: String = (1..=self.rows).map(|index| row(index) + "\n").collect();
        format!("{rows}{}{}{AROUND}", if rows.is_empty() { "" } else { "\n" }, tile("global-img"))
    }
}

impl Tiling {
    pub fn with(self, options: TilingOptions) -> Self {
        let do_image_splitting = options.do_image_splitting.unwrap_or(self.do_image_splitting);
        Self { do_image_splitting, size: options.size.unwrap_or(self.size), ..self }
    }

    /// The side of a tile, in pixels.
    pub fn tile_size(&self) -> u32 {
        self.max_image_size.longest_edge.get().into()
    }

    pub fn grid(&self, image: Size) -> Grid {
        let (Size { width, height }, tile) = (self.scaled(image), self.tile_size());
        if !self.do_image_splitting || width.max(height) <= tile {
            return Grid::default();
        }
        let whole = fit(Size { width, height }, width.max(height).next_multiple_of(tile), |side| side);
        Grid { rows: whole.height.div_ceil(tile), columns: whole.width.div_ceil(tile) }
    }

    /// Each tile of the [`Self::grid`] and then the overview, as normalised red, green and blue, line by line.
    pub fn tiles(self, image: RgbImage) -> impl Iterator<Item = Vec<f32>> {
        let (size, tile) = (Size { width: image.width(), height: image.height() }, self.tile_size());
        let Grid { rows, columns } = self.grid(size);
        let mut image = resize(image, self.scaled(size));
        let mut grid = RgbImage::default();
        if rows > 0 {
            image = resize(image, Size { width: columns * tile, height: rows * tile });
            grid = image.clone();
        }
        let overview = resize(image, Size { width: tile, height: tile });
        let cut = (0..rows * columns).map(move |index| self.tile(&grid, index / columns, index % columns));
        cut.chain(std::iter::once_with(move || self.tile(&overview, 0, 0)))
    }

    fn scaled(&self, image: Size) -> Size {
        fit(image, MAX_EDGE.min(self.size.longest_edge.get().into()), |side| side.next_multiple_of(2))
    }

    fn tile(&self, image: &RgbImage, row: u32, column: u32) -> Vec<f32> {
        let side = self.tile_size() as usize;
        let mut values = Vec::with_capacity(3 * side * side);
        for line in image.chunks(3 * image.width() as usize).skip(row as usize * side).take(side) {
            for pixel in &line.as_chunks::<3>().0[column as usize * side..][..side] {
                let normalised = |colour: usize| {
                    (f32::from(pixel[colour]) / 255.0 - self.image_mean[colour]) / self.image_std[colour]
                };
                values.extend([normalised(0), normalised(1), normalised(2)]);
            }
        }
        values
    }
}

/// Makes the longer side `longest`. The other is cut to a whole number as Python's floats cut it, and then adjusted.
fn fit(Size { width, height }: Size, longest: u32, adjust: fn(u32) -> u32) -> Size {
    let aspect = f64::from(width) / f64::from(height);
    if width >= height {
        Size { width: longest, height: adjust((f64::from(longest) / aspect) as u32).max(1) }
    } else {
        Size { width: adjust((f64::from(longest) * aspect) as u32).max(1), height: longest }
    }
}

/// Lanczos, across and then down with rounding between, which is Pillow's order and not the library's.
fn resize(image: RgbImage, to: Size) -> RgbImage {
    let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(FilterType::Lanczos3));
    let pass = |from: RgbImage, (width, height)| {
        if from.dimensions() == (width, height) {
            return from;
        }
        let mut resized = RgbImage::new(width, height);
        let source = TypedImageRef::<U8x3>::from_buffer(from.width(), from.height(), &from).expect("it is RGB");
        let mut target = TypedImage::<U8x3>::from_buffer(width, height, &mut resized).expect("it is RGB");
        Resizer::new().resize_typed(&source, &mut target, &options).expect("nothing is cropped");
        resized
    };
    [(to.width, image.height()), (to.width, to.height)].into_iter().fold(image, pass)
}
