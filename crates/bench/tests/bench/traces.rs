use kvloom_bench::speeds::Speeds;

use crate::*;

#[test]
fn a_trace_as_people_save_it_gives_the_clean_result() {
    let mut rows: Vec<_> = (0..40).map(|number| row(number / 3, &[0, 1 + number % 7, 100 + number], 9)).collect();
    let (speeds, clean) = (speeds(), trace(&rows));
    fastrand::Rng::with_seed(1).shuffle(&mut rows);
    let saved = read(&format!("\u{feff}\r\n{}\r\n \r\n", rows.join("\r\n\r\n"))).unwrap();
    assert_eq!(fleet(3, &speeds).simulate(&saved, 0), fleet(3, &speeds).simulate(&clean, 0));
}

#[test]
fn an_array_and_decimal_points_read_like_lines_of_integers() {
    let rows: Vec<_> = (0..20).map(|number| row(number, &[0, 1 + number % 3], 9)).collect();
    let (speeds, array) = (speeds(), format!("[\n{}\n]", rows.join(",\n")));
    let clean = fleet(2, &speeds).simulate(&trace(&rows), 0);
    for text in [array.replace("1024", "1024.0").replace("[0,", "[0.0,"), array.replace(": 9,", ": 9e0,")] {
        assert_eq!(fleet(2, &speeds).simulate(&read(&text).unwrap(), 0), clean);
    }
    let message = format!("{:#}", read(&array.replace(": 3000", ": -3")).unwrap_err());
    assert!(message.contains(": line 5: `timestamp`"), "{message}");
}

#[test]
fn rows_without_ids_share_nothing() {
    let bare = |time| format!(r#"{{"timestamp": {time}000, "input_length": 1024, "output_length": 9}}"#);
    let (speeds, rows) = (speeds(), Vec::from_iter((1..20).map(bare)));
    let distinct: Vec<_> = (1..20).map(|time| row(time, &[2 * time, 2 * time + 1], 9)).collect();
    assert_eq!(fleet(1, &speeds).simulate(&trace(&rows), 0), fleet(1, &speeds).simulate(&trace(&distinct), 0));
}

#[test]
fn a_bad_row_is_refused_with_its_line() {
    let good = row(1, &[1], 1);
    for (bad, cause) in [
        (good.replace("512", "513"), "need 2 `hash_ids`"),
        (good.replace("512", "511.5"), "`input_length`: 511.5 is not a whole number"),
        (good.replace("hash_ids", "hashIds"), "misspelling of `hash_ids`"),
        (good.replace("1000", "-1"), "`timestamp`"),
        (good.replace("output_length", "output"), "`output_length`"),
        (good.replace("512", "0"), "`input_length`"),
        (good.replace('}', ""), "expected"),
        ("timestamp,input_length".to_owned(), "expected"),
    ] {
        let message = format!("{:#}", read(&format!("{good}\r\n\r\n{bad}\r\n{good}")).unwrap_err());
        assert!(message.contains(": line 3: ") && message.contains(cause), "{message}");
    }
    assert!(format!("{:#}", read("\n").unwrap_err()).ends_with("it is empty"));
}

#[test]
fn a_calibration_of_the_first_format_is_read_and_a_bad_one_is_named() {
    let first = r#"{"version": 1, "source": "", "request_s": 0, "step_s": 0.01, "prefill_token_s": 1e-3,
        "prefill_pair_s": 0, "decode_token_s": 0, "decode_pair_s": 0, "transfer_token_s": 0,
        "cache_tokens": 100000, "max_batch_tokens": 512, "max_sequences": 64,
        "message_tokens": 0, "preamble_tokens": 0}"#;
    let file = tempfile::NamedTempFile::new().unwrap();
    let read = |text: String| {
        std::fs::write(file.path(), text).unwrap();
        Speeds::read(file.path()).map_err(|error| format!("{error:#}"))
    };
    assert_eq!(read(format!("\u{feff}{first}\r\n")), Ok(speeds()));
    assert_eq!(read(first.replace("100000", "1e5")), Ok(speeds()));
    for (from, to, cause) in [
        (": 1,", ": 2,", "not 2"),
        ("0.01", "-1", "`step_s`"),
        ("0.01", "\"fast\"", "`step_s`"),
        ("512", "0", "`max_batch_tokens`"),
        ("64", "6.4", "`max_sequences`"),
        ("\"\"", "7", "`source`"),
    ] {
        assert!(read(first.replace(from, to)).unwrap_err().contains(cause));
    }
}
