//! Downloads go only to a loopback worker that the test starts.

use kvloom_api::ApiType::{Chat, Messages, Responses};
use serde_json::{Value, json};

use super::Rig;
use crate::encode::{holding, image};
use crate::rig::merged;
use crate::worker::Worker;

const INLINE: &str = "data:image/gif;base64,R0lG";

async fn inlining(params: Value) -> Rig {
    let params = merged(json!({"allow_loopback": true, "max_download_size": 1, "download_timeout": 0}), params);
    Rig::new(json!({}), json!([["replace-media-urls", params], "decode"])).await
}

#[tokio::test]
async fn mixed_urls_keep_their_order_and_each_is_downloaded_once() {
    let (mut rig, mut site) = (inlining(json!({})).await, Worker::start().await);
    let [first, second] = ["a", "b"].map(|name| format!("http://{}/{name}", site.address));
    for api in [Chat, Responses, Messages] {
        let sound = |url: &str| json!({"type": "audio_url", "audio_url": {"url": url, "own": 1}});
        let _reply =
            rig.send(api, holding(api, &[image(api, &first), image(api, INLINE), sound(&second), image(api, &first)]));
        let mut downloads = [site.next().await, site.next().await];
        downloads.sort_by_key(|download| download.head.uri.path().to_owned());
        let [a, b] = downloads;
        b.respond(axum::body::Body::from("bbb"));
        a.respond(([("content-type", "image/png; x=y")], "aaa"));
        let picture = match api {
            Messages => {
                json!({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "YWFh"}})
            }
            _ => image(api, "data:image/png;base64,YWFh"),
        };
        let parts = [picture.clone(), image(api, INLINE), sound("data:application/octet-stream;base64,YmJi"), picture];
        assert_eq!(rig.leg("decode", api).await.json(), holding(api, &parts));
        assert!(site.is_uncalled());
    }
}

#[tokio::test]
async fn a_download_at_the_limit_passes_one_above_is_400_and_a_failed_one_502() {
    let (mut rig, mut site) = (inlining(json!({})).await, Worker::start().await);
    let picture = image(Chat, &format!("http://{}/a", site.address));
    for (copies, bytes, status, answer) in
        [(1, 1 << 20, 200, 200), (1, (1 << 20) + 1, 200, 400), (3, 1 << 20, 200, 400), (1, 0, 404, 502)]
    {
        let reply = rig.send(Chat, holding(Chat, &vec![picture.clone(); copies]));
        site.next().await.respond((http::StatusCode::from_u16(status).unwrap(), vec![0_u8; bytes]));
        if answer == 200 {
            rig.leg("decode", Chat).await.answer(json!({}));
        }
        assert_eq!(reply.text().await.0, answer);
    }
}

#[tokio::test]
async fn what_the_rules_forbid_is_400_before_any_download() {
    let site = Worker::start().await;
    let url = format!("http://{}/a", site.address);
    let cases = [
        (json!({"allow_loopback": false, "allow_private_networks": true}), url.as_str(), "not public"),
        (json!({"allowed_domains": ["localhost"]}), &url, "allowed domains"),
        (json!({"max_multimodal_entries": 1}), &url, "2 items"),
        (json!({}), "a.png", "not an http"),
        (json!({}), "data:image/svg+xml;base64,AA", "its type"),
        (json!({}), "data:image/png,AA", "base64"),
    ];
    for (params, url, cause) in cases {
        let found = inlining(params).await.refusal(Chat, holding(Chat, &[image(Chat, INLINE), image(Chat, url)])).await;
        assert!(found.contains(cause), "{found}");
    }
    assert!(site.is_uncalled());
}

#[tokio::test]
async fn downloads_count_in_the_total_of_bodies_until_their_request_is_answered() {
    let (mut rig, mut site) = (inlining(json!({})).await, Worker::start().await);
    let body = holding(Chat, &[image(Chat, &format!("http://{}/a", site.address))]);
    // In base64, three of these fit in the 4 MiB.
    let mut send = async |rig: &Rig| {
        let reply = rig.send(Chat, &body);
        site.next().await.respond(vec![0_u8; 900_000]);
        reply
    };
    let mut held = Vec::new();
    for _ in 0..3 {
        held.push((send(&rig).await, rig.leg("decode", Chat).await));
    }
    let refusal = send(&rig).await.head().await;
    assert_eq!(refusal.status(), 503);
    assert!(refusal.headers()["x-kvloom-cause"].to_str().unwrap().contains("4194304 bytes"));
    for (reply, leg) in held {
        leg.answer(json!({}));
        reply.json().await;
    }
    let _reply = send(&rig).await;
    rig.leg("decode", Chat).await;
}
