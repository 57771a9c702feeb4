//! Stored responses: what a follow-up sees, who may see it, and the bound on memory.

use kvloom_api::ApiType::Responses;
use kvloom_api::{ApiError, Conversation, Finish, Header, Output, Prompt, ResponseStore, TenantResponses};
use serde_json::{Value, json};

use crate::conversations::conversation;
use crate::{body, generated, header};

/// Answers a request, whose response is `resp_{id}`, with the text `A{id}`. Gives what the model was asked.
fn ask(responses: &TenantResponses, id: usize, fields: Value) -> Result<Conversation, ApiError> {
    let (mut request, reply) = Responses.parse_with(&body(Responses, fields), responses)?;
    let output = Output { text: format!("A{id}"), finish: Some(Finish::End), ..Output::default() };
    reply.whole(&Header { request_id: id.to_string(), ..header() }, &generated(output));
    let Prompt::Chat(conversation) = request.prompts.remove(0) else { unreachable!() };
    Ok(conversation)
}

fn after(id: usize) -> Value {
    json!({"previous_response_id": format!("resp_{id}")})
}

#[test]
fn a_follow_up_is_the_whole_conversation_without_earlier_instructions() {
    let responses = ResponseStore::default().of_tenant([0; 32]);
    ask(&responses, 1, json!({"instructions": "Old."})).unwrap();
    ask(&responses, 2, after(1)).unwrap();
    responses.delete("resp_1").unwrap();
    let (user, said) = (json!({"role": "user", "content": "hi"}), |text| json!({"role": "assistant", "content": text}));
    let whole = json!({"instructions": "New.", "input": [user, said("A1"), user, said("A2"), user]});
    let follow_up = ask(&responses, 3, json!({"instructions": "New.", "previous_response_id": "resp_2"}));
    assert_eq!(follow_up.unwrap(), conversation(Responses, whole));

    let references = json!({"input": [{"type": "item_reference", "id": "msg_2_0"}, user, {"id": "msg_3_0"}]});
    let whole = json!({"input": [said("A2"), user, said("A3")]});
    assert_eq!(ask(&responses, 4, references).unwrap(), conversation(Responses, whole));
    for missing in [after(1), json!({"input": [{"id": "msg_2_1"}]}), json!({"input": [{"id": "x"}]})] {
        assert_eq!(ask(&responses, 5, missing).unwrap_err().status(), 404);
    }
}

#[test]
fn a_response_is_its_tenants_and_its_salts_alone() {
    let store = ResponseStore::default();
    let (own, other) = (store.of_tenant([0; 32]), store.of_tenant([1; 32]));
    ask(&own, 1, json!({"cache_salt": "s"})).unwrap();
    for (responses, salt, is_seen) in
        [(&other, Some("s"), false), (&own, None, false), (&own, Some("t"), false), (&own, Some("s"), true)]
    {
        let salted = responses.salted(salt.map(String::from));
        let seen = [
            ask(responses, 2, json!({"previous_response_id": "resp_1", "cache_salt": salt})).is_ok(),
            ask(responses, 3, json!({"input": [{"id": "msg_1_0"}], "cache_salt": salt})).is_ok(),
            salted.retrieve("resp_1").is_ok(),
            salted.delete("resp_1").is_ok(),
        ];
        assert_eq!(seen, [is_seen; 4]);
    }
}

#[test]
fn nothing_is_kept_unless_it_may_be() {
    for (limit, fields) in
        [(1 << 20, json!({"store": false})), (0, json!({})), (1000, json!({"input": "a".repeat(1000)}))]
    {
        let store = ResponseStore::new(limit);
        ask(&store.of_tenant([0; 32]), 1, fields).unwrap();
        assert!(store.used_bytes() == 0 && store.of_tenant([0; 32]).retrieve("resp_1").is_err());
    }
}

#[test]
fn a_long_conversation_holds_each_item_once() {
    let store = ResponseStore::default();
    let responses = store.of_tenant([0; 32]);
    ask(&responses, 0, json!({"input": "a".repeat(1 << 20)})).unwrap();
    (1..10).for_each(|id| drop(ask(&responses, id, after(id - 1)).unwrap()));
    assert!((1 << 20..2 << 20).contains(&store.used_bytes()), "{}", store.used_bytes());
}

#[test]
fn memory_stays_within_the_limit_and_all_of_it_comes_back() {
    let (store, mut rng) = (ResponseStore::new(50_000), fastrand::Rng::with_seed(0));
    let responses = store.of_tenant([0; 32]);
    ask(&responses, 0, json!({})).unwrap();
    for id in 1..500_usize {
        let previous = Some(format!("resp_{}", id.saturating_sub(rng.usize(1..20)))).filter(|_| rng.bool());
        _ = ask(&responses, id, json!({"input": "a".repeat(rng.usize(1..3000)), "previous_response_id": previous}));
        assert!(store.used_bytes() <= 50_000 && responses.retrieve("resp_0").is_ok(), "what is in use stays");
    }
    let kept = (0..500).filter(|id| responses.delete(&format!("resp_{id}")).is_ok()).count();
    assert!((5..50).contains(&kept) && store.used_bytes() == 0, "{kept}");
}
