use image::{Rgb, RgbImage};
use kvloom_media::{Grid, Size, Tiling};
use serde_json::json;

fn tiling(tile: u32, longest: u32) -> Tiling {
    let config = json!({
        "do_image_splitting": true, "size": {"longest_edge": longest}, "max_image_size": {"longest_edge": tile},
        "image_mean": [0.5, 0.5, 0.5], "image_std": [0.5, 0.5, 0.5],
    });
    serde_json::from_value(config).unwrap()
}

#[test]
fn the_grid_follows_the_shape() {
    let cases =
        [((4032, 3024), (3, 4)), ((3024, 4032), (4, 3)), ((320, 160), (2, 4)), ((1, 1), (4, 4)), ((1, 65_535), (4, 1))];
    for ((width, height), (rows, columns)) in cases {
        assert_eq!(tiling(512, 2048).grid(Size { width, height }), Grid { rows, columns });
        assert_eq!(tiling(512, 512).grid(Size { width, height }), Grid::default());
    }
}

#[test]
fn any_size_yields_the_tiles_that_its_header_promised() {
    let mut rng = fastrand::Rng::with_seed(0);
    for _ in 0..200 {
        let [width, height] = [(); 2].map(|()| rng.u32(1..4).pow(rng.u32(1..6)));
        let tiling = tiling(8, rng.u32(1..40));
        let lengths: Vec<_> = tiling.tiles(RgbImage::new(width, height)).map(|tile| tile.len()).collect();
        assert_eq!(
            lengths,
            vec![3 * 8 * 8; tiling.grid(Size { width, height }).tiles()],
            "{width}x{height} {tiling:?}"
        );
    }
}

#[test]
fn tiles_come_row_by_row_and_then_the_overview() {
    let image = RgbImage::from_fn(16, 16, |x, y| Rgb([if x < 8 { 0 } else { 255 }, if y < 8 { 0 } else { 255 }, 0]));
    let tiles: Vec<_> = tiling(8, 16).tiles(image).collect();
    let ends: Vec<_> = tiles.iter().map(|tile| [tile[0], tile[1], tile[189], tile[190]]).collect();
    assert_eq!(ends, [[-1.0; 4], [1.0, -1.0, 1.0, -1.0], [-1.0, 1.0, -1.0, 1.0], [1.0; 4], [-1.0, -1.0, 1.0, 1.0]]);
}
