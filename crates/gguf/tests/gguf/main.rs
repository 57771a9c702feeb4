mod claim;
mod writer;

use std::io::Read;

use kvloom_gguf::{Header, Part, Value, is_gguf, read_parts};

use crate::writer::{Writer, text};

fn sample() -> Writer {
    let mut file = Writer::default();
    file.set("general.architecture", text("llama")).set("count", Value::Integer(-7)).set("on", Value::Flag(true));
    file.set("tokens", Value::List([text("a"), text("é")].into())).set("scale", Value::Float(0.5));
    file.add("norm", &[3], 0, vec![1; 12]).add("matrix", &[2, 64], 2, vec![2; 72]);
    file
}

fn refusal(file: &[u8]) -> String {
    Header::parse(file, file.len() as u64).unwrap_err().to_string()
}

#[test]
fn a_header_gives_its_metadata_and_the_place_of_each_tensor() {
    let file = sample().bytes();
    let header = Header::parse(&file[..], file.len() as u64).unwrap();
    assert_eq!(header.metadata, sample().metadata.into_iter().collect());
    let matrix = &header.tensors[1];
    assert_eq!((&matrix.shape[..], matrix.kind.name().as_str()), (&[2, 64][..], "Q4_0"));
    assert_eq!(file[matrix.offset as usize..][..matrix.bytes as usize], [2; 72]);
}

#[test]
fn a_file_cut_anywhere_is_called_truncated() {
    let file = sample().bytes();
    (0..file.len()).for_each(|len| assert!(refusal(&file[..len]).starts_with("is truncated"), "{len}"));
}

#[test]
fn an_enormous_count_is_refused_before_anything_is_set_aside_for_it() {
    let start =
        |tensors: u64, keys: u64| [&b"GGUF\x03\0\0\0"[..], &tensors.to_le_bytes(), &keys.to_le_bytes()].concat();
    let key = [&start(0, 1)[..], &1_u64.to_le_bytes(), b"k"].concat();
    let tensor = [&start(1, 0)[..], &1_u64.to_le_bytes(), b"t\x02\0\0\0"].concat();
    let huge = (1_u64 << 60).to_le_bytes();
    for (head, cause) in [
        (start(1 << 60, 0), "the limit is 65536"),
        ([&start(0, 1)[..], &huge].concat(), "over 128 MiB"),
        ([&key[..], b"\x08\0\0\0", &huge].concat(), "over 128 MiB"),
        ([&key[..], b"\x09\0\0\0\0\0\0\0", &huge].concat(), "over 4194304 elements"),
        ([&key[..], b"\x09\0\0\0\x09\0\0\0\x01"].concat(), "list of lists"),
        ([&tensor[..], &huge, &huge].concat(), "impossible shape"),
        (b"version https://git-lfs.github.com/spec/v1".to_vec(), "not a GGUF file"),
        (b"GGUF\0\0\0\x03".to_vec(), "big-endian"),
        (b"GGUF\x04\0\0\0".to_vec(), "version 4"),
    ] {
        let message = Header::parse(head.chain(std::io::repeat(0)), 1 << 50).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn tensors_that_cannot_be_are_refused_by_name() {
    assert!(
        refusal(&sample().add("odd", &[2, 48], 2, vec![0; 54]).bytes()).contains("rows of odd are not whole blocks")
    );
    assert!(refusal(&sample().add("empty", &[0], 0, Vec::new()).bytes()).contains("empty has the impossible shape"));
    let mut twice = sample();
    twice.tensors.push(twice.tensors[0].clone());
    assert!(refusal(&twice.bytes()).contains("two tensors named norm"));
}

#[test]
fn no_damage_makes_the_parser_panic_or_point_outside_the_file() {
    let (whole, mut rng) = (sample().bytes(), fastrand::Rng::with_seed(0));
    for _ in 0..20_000 {
        let mut file = whole.clone();
        for _ in 0..rng.usize(1..4) {
            file[rng.usize(..whole.len())] = [0, 1, 9, 0xff, rng.u8(..)][rng.usize(..5)];
        }
        claim::a_header_is_refused_or_sound(&file);
    }
}

#[test]
fn any_part_of_a_split_model_leads_to_all_and_a_missing_or_renamed_one_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let paths = sample().save_split(folder.path(), "model-Q4_0", 2);
    let found: Vec<_> = read_parts(&paths[1]).unwrap().into_iter().map(|(path, _)| path).collect();
    assert_eq!(found, paths);
    let renamed = folder.path().join("blob");
    std::fs::rename(&paths[1], &renamed).unwrap();
    assert!(is_gguf(&renamed) && !is_gguf(folder.path()));
    assert!(read_parts(&paths[0]).unwrap_err().to_string().contains("00002-of-00002.gguf cannot be read"));
    assert!(read_parts(&renamed).unwrap_err().to_string().contains("must end in -00002-of-00002.gguf"));
    assert_eq!(Part::of("best-of-3.gguf").all(), ["best-of-3.gguf"]);
}
