//! The fields by which a request is split between workers.

use kvloom_api::ApiType::{self, Chat, Completions, Generate, Messages, Responses};
use kvloom_api::{Finish, Generated, Output, PromptInfo};
use serde_json::{Value, json};

use crate::{generated, header, parse, whole};

fn ended(finish: Finish) -> Output {
    Output { prompt: Some(PromptInfo::default()), finish: Some(finish), ..Output::default() }
}

#[test]
fn every_api_reads_the_transfer_fields() {
    let transfer = json!({"remote_block_ids": [[4, 5]], "room": u64::MAX, "remote_host": null});
    for api in ApiType::ALL {
        let (request, _) = parse(api, json!({"kv_transfer_params": transfer, "cache_hit_threshold": 0.7}));
        assert_eq!((&json!(request.kv_transfer_params), request.cache_hit_threshold), (&transfer, Some(0.7)));
        let (request, _) = parse(api, json!({"kv_transfer_params": null}));
        assert_eq!((request.kv_transfer_params, request.cache_hit_threshold), (None, None));
    }
}

#[test]
fn generate_falls_back_on_its_extra_args() {
    let read = |top: Value| {
        let params = json!({"extra_args": {"kv_transfer_params": {"from": "args"}}});
        json!(parse(Generate, json!({"sampling_params": params, "kv_transfer_params": top})).0.kv_transfer_params)
    };
    assert_eq!(read(json!(null)), json!({"from": "args"}));
    assert_eq!(read(json!({"from": "top"})), json!({"from": "top"}));
}

#[test]
fn every_whole_reply_carries_transfer_params_or_null() {
    for api in ApiType::ALL {
        for transfer in [json!(null), json!({"remote_port": 5600})] {
            let kv_transfer_params = transfer.as_object().cloned();
            let reply = whole(api, json!({}), &Generated { kv_transfer_params, ..generated(ended(Finish::Length)) });
            assert_eq!(reply.get("kv_transfer_params"), Some(&transfer), "{api:?}");
        }
    }
}

#[test]
fn a_missed_threshold_shows_within_two_events() {
    for api in ApiType::ALL {
        let (in_whole, in_event) = match api {
            Chat | Completions | Generate => ("/choices/0/finish_reason", "/choices/0/finish_reason"),
            Responses => ("/incomplete_details/reason", "/response/incomplete_details/reason"),
            Messages => ("/stop_reason", "/delta/stop_reason"),
        };
        let declined = generated(ended(Finish::CacheThreshold));
        assert_eq!(whole(api, json!({}), &declined).pointer(in_whole).unwrap(), "cache_threshold");

        let (_, mut reply) = parse(api, json!({"stream": true}));
        let mut events = reply.chunks(&header(), ended(Finish::CacheThreshold));
        events.extend(reply.close(&header(), Ok(declined.usage)));
        let mut first_two = events[..2].iter().filter_map(|event| serde_json::from_str::<Value>(&event.data).ok());
        assert!(first_two.any(|event| event.pointer(in_event) == Some(&json!("cache_threshold"))), "{events:?}");
    }
}
