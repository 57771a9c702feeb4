use serde_json::{Value, json};

use crate::support::{MODEL, Server, failure, kvloom};

#[test]
fn policies_are_compared_with_exact_and_a_bad_case_is_named_by_its_line() {
    let server = Server::start(&["serve", MODEL]);
    let file = tempfile::NamedTempFile::new().unwrap();
    let compare = |cases: String| {
        std::fs::write(file.path(), cases).unwrap();
        let flags = ["--policies", "none,auto", "--ratio", "1", "--max-tokens", "8", "--json", "--url", &server.url];
        kvloom(&["compare", file.path().to_str().unwrap()]).args(flags).output().unwrap()
    };
    let documents = ["Paris is the capital of France.", "Rome is the capital of Italy."];
    let case =
        |answers| json!({"documents": documents, "question": "What is the capital of Italy?", "answers": answers});
    let output = compare(format!("\u{feff}{}\r\n\r\n{}\r\n", case(["rome"]), case(["Oslo"])));
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let [exact, auto, none] = &report["policies"].as_array().unwrap()[..] else { panic!("{report}") };
    assert_eq!([&exact["correct"], &auto["correct"], &auto["same_as_exact"]], [1, 1, 2]);
    assert_eq!(auto["accuracy_kept"], json!({"estimate": 1.0, "margin": 0.0}));
    assert!(auto["mean_kl"] == 0.0 && auto["repaired_share"].as_f64() > Some(0.2), "{auto}");
    assert!(none["mean_kl"].as_f64() > Some(0.0) && none["repaired_share"] == 0.0, "{none}");

    let follow_up = json!({"documents": documents, "earlier": [["Say hello to Oslo.", "Hello, Oslo."]], "question": "Repeat your last answer.", "answers": ["Oslo"]});
    assert_eq!(
        serde_json::from_slice::<Value>(&compare(follow_up.to_string()).stdout).unwrap()["policies"][0]["correct"],
        1
    );

    let message = failure(compare(format!("{}\n\n{{\"documents\": []}}\n", case(["Rome"]))));
    assert!(message.contains("line 3: missing field `question`"), "{message}");
    for (from, to, cause) in [
        ("answers", "answer", "`answer` looks like a misspelling of `answers`"),
        ("answers", "Gold_Answers", "`Gold_Answers` looks like"),
        ("{", r#"{"sytem": "Be brief.", "#, "`sytem` looks like"),
        ("Rome\"]", "\"]", "empty answer"),
        ("Rome\"]", "Rome\", \" \"]", "empty answer"),
    ] {
        let message = failure(compare(case(["Rome"]).to_string().replace(from, to)));
        assert!(message.contains("line 1: ") && message.contains(cause), "{message}");
    }
}
