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
fn a_bad_row_is_refused_with_its_line() {
    let good = row(1, &[1], 1);
    for (bad, cause) in [
        (good.replace("512", "513"), "need 2 `hash_ids`"),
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
    for (from, to, cause) in [(": 1,", ": 2,", "not 2"), ("0.01", "-1", "`step_s`"), ("512", "0", "`max_batch_tokens`")]
    {
        assert!(read(first.replace(from, to)).unwrap_err().contains(cause));
    }
}
