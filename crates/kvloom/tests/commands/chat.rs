use std::io::{Seek, Write};

use crate::support::{MODEL, Server, failure, kvloom};

#[tokio::test]
async fn each_line_is_a_turn_of_one_conversation() {
    let server = Server::start(&["serve", MODEL]);
    let chat = || kvloom(&["chat", "--url", &server.url, "--temperature", "0", "--max-tokens", "12"]);
    let mut input = tempfile::tempfile().unwrap();
    input.write_all("\u{feff}What is the capital of France?\r\n\r\nAnd of Italy?\r\n".as_bytes()).unwrap();
    input.rewind().unwrap();
    let replies = String::from_utf8(chat().stdin(input).output().unwrap().stdout).unwrap();
    assert!(replies.contains("Paris") && replies.contains("Rome"), "{replies}");
    assert_eq!(server.metric("vllm:request_success_total").await, 2.0);

    let quick = chat().args(["--quick", "What is the capital of France?"]).output().unwrap().stdout;
    assert!(!quick.is_empty() && replies.as_bytes().starts_with(&quick));
    let long = chat().args(["--quick", "Tell me a long story."]).output().unwrap();
    assert_eq!(String::from_utf8(long.stderr).unwrap(), "[cut off at the limit on tokens]\n");
    let refused = failure(chat().args(["--model", "other", "--quick", "Hello"]).output().unwrap());
    assert!(refused.contains("404") && refused.contains("`other` does not exist"), "{refused}");
}
