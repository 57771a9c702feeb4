use http::{HeaderMap, HeaderName};
use kvloom_api::{DATA_PARALLEL_RANK, conversation_name, requested_rank};

fn headers(pairs: &[(&'static str, &str)]) -> HeaderMap {
    pairs.iter().map(|(name, value)| (HeaderName::from_static(name), value.parse().unwrap())).collect()
}

fn name(pairs: &[(&'static str, &str)], body: &str) -> Result<Option<String>, u16> {
    let name = conversation_name(&headers(pairs), body.as_bytes()).map_err(|error| error.status().as_u16())?;
    Ok(name.map(|name| String::from_utf8(name).unwrap()))
}

#[test]
fn the_first_source_that_is_not_blank_names_a_conversation() {
    let sources =
        ["x-conversation-id", "x-session-id", "x-correlation-id", "x-session-affinity", "x-multi-turn-session-id"];
    let mut pairs = sources.map(|source| (source, source));
    let body = |name| format!(r#"{{"conversation_params": {{"conversation_id": {name}}}}}"#);
    assert_eq!(name(&pairs, &body("\" in body \"")), Ok(Some("in body".into())));
    for (blank, source) in sources.into_iter().enumerate() {
        for body in [body("\" \""), body("null"), "{}".into()] {
            assert_eq!(name(&pairs, &body), Ok(Some(source.into())));
        }
        pairs[blank].1 = " ";
    }
    assert_eq!(name(&pairs, "{}"), Ok(None));
    assert_eq!(name(&pairs, &body("7")), Err(400));
}

#[test]
fn an_over_long_name_is_refused() {
    assert_eq!(name(&[("x-session-id", &"a".repeat(256))], "{}"), Ok(Some("a".repeat(256))));
    assert_eq!(name(&[("x-session-id", &"a".repeat(257))], "{}"), Err(400));
}

#[test]
fn a_rank_must_exist() {
    let rank = |text| requested_rank(&headers(&[("x-data-parallel-rank", text)]), &DATA_PARALLEL_RANK, 2).ok();
    assert_eq!(["0", " 1", "2", "-1", "one", ""].map(rank), [Some(Some(0)), Some(Some(1)), None, None, None, None]);
}

#[test]
fn the_ids_that_agents_send_name_a_conversation() {
    let key = r#"{"prompt_cache_key": "key"}"#;
    assert_eq!(name(&[], key), Ok(Some("key".into())));
    assert_eq!(name(&[("x-claude-code-session-id", "claude")], "{}"), Ok(Some("claude".into())));
    assert_eq!(name(&[("session-id", "codex"), ("thread-id", "helper")], key), Ok(Some("helper".into())));
    assert_eq!(name(&[("session_id", "codex"), ("x-session-id", "set")], key), Ok(Some("set".into())));
    assert_eq!(name(&[("session-id", &"a".repeat(300))], "{}"), Ok(Some("a".repeat(300))));
    assert_eq!(name(&[], r#"{"prompt_cache_key": 7}"#), Ok(None));
}
