//! The files are Pillow's, from `scripts/make_image_fixtures.py`. Each shows red and green above blue and white.

use std::path::Path;

use kvloom_media::inline::{DataUrl, InlineError, from_base64};
use kvloom_media::{ImageError, Size, decode, measure};

const COLOURS: [[u8; 3]; 4] = [[255, 0, 0], [0, 255, 0], [0, 0, 255], [255; 3]];
const SMALL: [&str; 10] = [
    "progressive.jpg",
    "cmyk.jpg",
    "turned.jpg",
    "turned.png",
    "turned.webp",
    "alpha.png",
    "palette.png",
    "lossy.webp",
    "alpha.webp",
    "moving.gif",
];

fn file(name: &str) -> Vec<u8> {
    std::fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data").join(name)).unwrap()
}

#[track_caller]
fn check(name: &str, (width, height): (u32, u32), colours: [[u8; 3]; 4]) {
    let image = decode(&file(name)).unwrap();
    assert_eq!((measure(&file(name)), image.dimensions()), (Ok(Size { width, height }), (width, height)), "{name}");
    for (quarter, colour) in (0..).zip(colours) {
        let found = image[(width / 4 + quarter % 2 * width / 2, height / 4 + quarter / 2 * height / 2)].0;
        assert!(found.iter().zip(colour).all(|(a, b)| a.abs_diff(b) <= 12), "{name}: {found:?} is not {colour:?}");
    }
}

#[test]
fn photos_as_phones_save_them_come_out_upright_and_over_white() {
    SMALL.iter().for_each(|name| check(name, (64, 32), COLOURS));
    check("grey.jpg", (64, 32), [[76; 3], [150; 3], [29; 3], [255; 3]]);
    check("12-megapixels.jpg", (4032, 3024), COLOURS);
}

#[test]
fn a_file_that_is_cut_anywhere_is_refused_or_loses_no_pixel() {
    for name in SMALL {
        let (file, whole) = (file(name), decode(&file(name)).unwrap());
        for length in 16..file.len() {
            match decode(&file[..length]) {
                // Some formats keep their EXIF data or further frames after the pixels.
                Ok(image) => assert!(image == whole || name == "turned.webp", "{name} at {length}"),
                Err(error) => assert!(error.to_string().contains("truncated"), "{name} at {length}: {error}"),
            }
        }
    }
}

#[test]
fn a_jpeg_ends_at_its_own_end_marker_and_not_at_its_thumbnails() {
    let (jpeg, thumbnail) = (file("progressive.jpg"), file("grey.jpg"));
    let length = (thumbnail.len() as u16 + 2).to_be_bytes();
    let photo = [&jpeg[..2], &[0xFF, 0xE5], &length, &thumbnail, &jpeg[2..]].concat();
    assert_eq!(decode(&[&photo, &b"the video of a motion photo"[..]].concat()), decode(&jpeg));
    assert_eq!(decode(&photo[..photo.len() - 20]), Err(ImageError::Truncated));
}

#[test]
fn damage_never_panics() {
    let mut rng = fastrand::Rng::with_seed(0);
    for name in SMALL {
        for _ in 0..50 {
            let mut file = file(name);
            let at = rng.usize(..file.len());
            file[at] = rng.u8(..);
            if let Ok(Size { width: ..200, height: ..200 }) = measure(&file)
                && let Ok(image) = decode(&file)
            {
                assert_eq!(measure(&file), Ok(Size { width: image.width(), height: image.height() }));
            }
        }
    }
}

#[test]
fn huge_dimensions_are_refused_from_the_header() {
    let (mut jpeg, mut gif) = (file("progressive.jpg"), file("moving.gif"));
    let frame = jpeg.windows(2).position(|pair| pair == [0xFF, 0xC2]).unwrap();
    jpeg[frame + 5..frame + 9].fill(0xEE);
    gif[6..10].fill(0xEE);
    for file in [jpeg, gif] {
        assert_eq!(measure(&file), Err(ImageError::TooLarge(0xEEEE, 0xEEEE)));
        assert_eq!(decode(&file), Err(ImageError::TooLarge(0xEEEE, 0xEEEE)));
    }
}

#[test]
fn another_format_is_named() {
    let files: [(&[u8], _); 4] =
        [(b"BM......", "BMP"), (b"II*\0....", "TIFF"), (b"\0\0\0\x18ftypheic....", "HEIC"), (b"<html>", "unknown")];
    for (file, name) in files {
        assert_eq!(measure(file), Err(ImageError::Unsupported(name.into())));
    }
}

#[test]
fn data_urls_read_as_people_write_them() {
    let read = |url| from_base64(DataUrl::parse(url)?.base64);
    for url in ["data:image/png;base64,aGk=", "DATA:;charset=x;BASE64,aGk", "data:image/png;base64,aG\r\nk=\n"] {
        assert_eq!(read(url), Ok(b"hi".to_vec()));
    }
    assert_eq!(read("data:image/png,hi"), Err(InlineError::Form));
    assert_eq!(read("data:image/png;base64,a*k="), Err(InlineError::Base64));
}
