//! The encode stage.

use kvloom_api::ApiType;
use kvloom_disagg::{Config, Connector, EcConnector};
use kvloom_route::Role;
use serde_json::{Value, json};

use crate::rig::{
    FACES, Face, PREFILLER, Reply, body, closed_port, merged, offer, post, router, sidecar, sidecar_config,
};
use crate::worker::{Leg, Worker};

const ENCODERS: &str = "x-encoder-hosts-ports";
const ETP: &str = "ec_transfer_params";

pub(crate) fn image(api: ApiType, url: &str) -> Value {
    match api {
        ApiType::Responses => json!({"type": "input_image", "image_url": url}),
        ApiType::Messages => json!({"type": "image", "source": {"type": "url", "url": url}}),
        _ => json!({"type": "image_url", "image_url": {"url": url}}),
    }
}

pub(crate) fn holding(api: ApiType, parts: &[Value]) -> Value {
    json!({api.conversation_field().unwrap(): [{"role": "user", "content": parts}]})
}

fn showing(urls: &[&str]) -> Value {
    holding(ApiType::Chat, &urls.iter().map(|url| image(ApiType::Chat, url)).collect::<Vec<_>>())
}

struct Fleet {
    face: Face,
    proxy: std::net::SocketAddr,
    encoders: Vec<Worker>,
    prefill: Worker,
    decode: Worker,
}

impl Fleet {
    async fn new(face: Face, encoders: usize, ec: EcConnector, connector: Connector) -> Self {
        println!("{face:?}, {ec}, {connector}");
        let config = Config { connector, ec_connector: Some(ec), ..Config::default() };
        let (prefill, decode) = (Worker::start().await, Worker::start().await);
        let encoders = futures_util::future::join_all((0..encoders).map(|_| Worker::start())).await;
        let roles = encoders.iter().map(|worker| (Role::Encode, worker));
        let roles: Vec<_> = roles.chain([(Role::Prefill, &prefill), (Role::Decode, &decode)]).collect();
        let proxy = match face {
            Face::Sidecar => sidecar(sidecar_config(config, decode.address)).await[0],
            Face::Router => router(config, &roles).await,
        };
        Self { face, proxy, encoders, prefill, decode }
    }

    async fn nixl(face: Face, encoders: usize) -> Self {
        Self::new(face, encoders, EcConnector::Nixl, Connector::NixlV2).await
    }

    fn send(&self, api: ApiType, body: Value) -> Reply {
        let encoders = self.encoders.iter().map(|worker| worker.address.to_string()).collect::<Vec<_>>().join(", ");
        let prefill = self.prefill.address.to_string();
        let headers = [("authorization", "Bearer k"), (ENCODERS, &encoders), (PREFILLER, &prefill)];
        post(self.proxy, api.path(), &headers[..if self.face == Face::Sidecar { 3 } else { 1 }], body)
    }

    /// Waits for a leg on every encoder at once.
    async fn one_each(&mut self) -> Vec<Leg> {
        futures_util::future::join_all(self.encoders.iter_mut().map(Worker::next)).await
    }

    /// Answers the prefill and decode legs, and returns their bodies.
    async fn finish(&mut self) -> [Value; 2] {
        let prefill = self.prefill.next().await;
        let first = prefill.json();
        prefill.answer(offer());
        let decode = self.decode.next().await;
        let bodies = [first, decode.json()];
        decode.answer(json!({}));
        bodies
    }
}

#[tokio::test]
async fn each_leg_is_built_and_capped_for_the_clients_api() {
    let caps = [
        (ApiType::Chat, json!({"max_tokens": 1, "max_completion_tokens": 1})),
        (ApiType::Responses, json!({"max_output_tokens": 1, "store": false})),
        (ApiType::Messages, json!({"max_tokens": 1})),
    ];
    for face in FACES {
        let mut fleet = Fleet::nixl(face, 1).await;
        for (api, cap) in caps.clone() {
            let kept = json!({"model": "m", "mm_processor_kwargs": {"a": 1}, "cache_salt": "s"});
            let dropped =
                json!({"min_tokens": 5, "tools": [], "system": "x", ETP: {"h": {"peer_host": "the client's"}}});
            let parts = [json!({"type": "text", "text": "Hi"}), image(api, "u")];
            let reply = fleet.send(api, merged(merged(holding(api, &parts), kept.clone()), dropped));

            let leg = fleet.encoders[0].next().await;
            let cap = merged(cap, json!({"stream": false}));
            assert_eq!(leg.json(), merged(merged(holding(api, &parts[1..]), kept), cap.clone()));
            assert_eq!((leg.head.uri.path(), leg.header("authorization")), (api.path(), vec!["Bearer k".into()]));
            assert!(leg.header("x-request-id")[0].ends_with("-enc-0") && leg.header("epp-profile") == ["encode"]);
            leg.answer(json!({ETP: {"h": {"peer_port": 1}}}));

            let [prefill, decode] = fleet.finish().await;
            assert_eq!(merged(prefill.clone(), cap), prefill);
            assert_eq!(prefill.get("max_completion_tokens").is_some(), api == ApiType::Chat);
            assert_eq!([&prefill[ETP], &decode[ETP]], [&json!({"h": {"peer_port": 1}}); 2]);
            assert_eq!((&decode["min_tokens"], decode.get("max_tokens")), (&json!(5), None));
            reply.json().await;
        }
    }
}

#[tokio::test]
async fn a_generate_requests_features_are_encoded_in_that_api() {
    let features = |hashes, places, data| json!({"mm_hashes": {"image": hashes}, "mm_placeholders": {"image": places}, "kwargs_data": {"image": data}});
    let place = |offset, length| json!({"offset": offset, "length": length});
    for face in FACES {
        let mut fleet = Fleet::nixl(face, 1).await;
        let both = features(json!(["a", "b"]), json!([place(1, 1), place(3, 2)]), json!([null, "B"]));
        let _reply = fleet.send(ApiType::Generate, json!({"token_ids": [5, 6, 7, 8, 9], "features": both}));
        let leg = fleet.encoders[0].next().await;
        let alone = features(json!(["b"]), json!([place(1, 2)]), json!(["B"]));
        let expected =
            json!({"token_ids": [5, 8, 8], "features": alone, "sampling_params": {"max_tokens": 1}, "stream": false});
        assert_eq!((leg.head.uri.path(), leg.json()), (ApiType::Generate.path(), expected));
        leg.answer(json!({ETP: {"b": 1}}));
        let [prefill, _] = fleet.finish().await;
        assert_eq!([&prefill[ETP], &prefill["sampling_params"]["extra_args"][ETP]], [&json!({"b": 1}); 2]);
    }
}

#[tokio::test]
async fn a_request_with_no_media_keeps_its_api_and_calls_no_encoder() {
    for (face, api) in FACES.into_iter().flat_map(|face| ApiType::ALL.map(|api| (face, api))) {
        let mut fleet = Fleet::nixl(face, 1).await;
        let _reply = fleet.send(api, body(api, json!({})));
        let [prefill, decode] = fleet.finish().await;
        assert_eq!(prefill.get("max_tokens").is_some(), !matches!(api, ApiType::Responses | ApiType::Generate));
        assert_eq!(decode.get("cache_hit_threshold"), (face == Face::Sidecar).then_some(&json!(0)));
        assert!(fleet.encoders[0].is_uncalled() && decode.get(ETP).is_none());
    }
}

#[tokio::test]
async fn repeated_urls_are_encoded_once_but_inline_audio_each_time() {
    let sound = json!({"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}});
    let (picture, film) = (image(ApiType::Chat, "u"), json!({"type": "video_url", "video_url": {"url": "v"}}));
    for face in FACES {
        let mut fleet = Fleet::nixl(face, 1).await;
        let parts = [&picture, &sound, &film, &picture, &sound, &film].map(Value::clone);
        let _reply = fleet.send(ApiType::Chat, holding(ApiType::Chat, &parts));
        let mut kinds = Vec::new();
        for _ in 0..4 {
            let leg = fleet.encoders[0].next().await;
            kinds.push(leg.json()["messages"][0]["content"][0]["type"].as_str().unwrap().to_owned());
            leg.answer(json!({}));
        }
        kinds.sort();
        assert_eq!(kinds, ["image_url", "input_audio", "input_audio", "video_url"]);
        let [prefill, _] = fleet.finish().await;
        assert!(fleet.encoders[0].is_uncalled() && prefill["messages"][0]["content"] == json!(parts));
    }
}

#[tokio::test]
async fn items_go_at_once_and_whatever_places_come_back_are_forwarded() {
    let cases = [
        (EcConnector::Nixl, [json!({ETP: {"a": 1}}), json!({ETP: {"b": 2}})], Some(json!({"a": 1, "b": 2}))),
        (EcConnector::Nixl, [json!({ETP: {"a": 1}}), json!({ETP: "no object"})], Some(json!({"a": 1}))),
        (EcConnector::Nixl, [json!({ETP: {}}), json!({ETP: null})], None),
        (EcConnector::SharedStorage, [json!({ETP: {"a": 1}}), json!("anything")], None),
    ];
    for (face, (connector, answers, forwarded)) in
        FACES.into_iter().flat_map(|face| cases.clone().map(|case| (face, case)))
    {
        let mut fleet = Fleet::new(face, 2, connector, Connector::SharedStorage).await;
        let _reply = fleet.send(ApiType::Chat, showing(&["a", "b"]));
        fleet.one_each().await.into_iter().zip(answers).for_each(|(leg, answer)| leg.answer(answer));
        assert_eq!(fleet.finish().await.map(|body| body.get(ETP).cloned()), [forwarded.clone(), forwarded]);
    }
}

#[tokio::test]
async fn an_image_returns_to_the_encoder_that_holds_it() {
    let (mut fleet, mut holders) = (Fleet::nixl(Face::Router, 2).await, Vec::new());
    let usage = json!({"usage": {"prompt_tokens": 70, "prompt_tokens_details": {"cached_tokens": 0}}});
    for url in ["a", "b", "b", "b", "a", "a", "b", "a"] {
        let reply = fleet.send(ApiType::Chat, showing(&[url]));
        let [first, second] = &mut fleet.encoders[..] else { unreachable!() };
        let (holder, leg) = tokio::select! {
            leg = first.next() => (0, leg),
            leg = second.next() => (1, leg),
        };
        leg.answer(usage.clone());
        fleet.finish().await;
        assert_eq!(
            reply.head().await.headers()["x-kvloom-encode"],
            format!("http://{}", fleet.encoders[holder].address)
        );
        holders.push(holder);
    }
    assert_eq!(holders, [0, 1, 1, 1, 0, 0, 1, 0]);
}

#[tokio::test]
async fn a_failed_encoder_cancels_its_siblings() {
    for (face, status) in FACES.into_iter().flat_map(|face| [0, 200, 400, 500].map(|status| (face, status))) {
        let mut fleet = Fleet::nixl(face, 2).await;
        let reply = fleet.send(ApiType::Chat, showing(&["a", "b"]));
        let [sibling, failing] = fleet.one_each().await.try_into().ok().unwrap();
        if status == 0 {
            drop(failing)
        } else {
            failing.refuse(status)
        }
        sibling.cancelled().await;
        match (face, status) {
            (Face::Sidecar, 400) => assert_eq!(reply.text().await, (400, "the worker's own words".into())),
            (Face::Sidecar, _) => assert_eq!(reply.error().await, (502, "BadGateway".into())),
            (Face::Router, _) => {
                assert_eq!(fleet.finish().await[0].get(ETP), None);
                assert!(!reply.head().await.headers().contains_key("x-kvloom-encode"));
                let page = http::Request::get(format!("http://{}/metrics", fleet.proxy)).body("".into()).unwrap();
                let (_, page) = Reply::to(page).text().await;
                let on_encoder =
                    |line: &&str| fleet.encoders.iter().any(|worker| line.contains(&worker.address.to_string()));
                let loads: Vec<_> =
                    page.lines().filter(|line| line.contains("requests_in_flight{")).filter(on_encoder).collect();
                assert!(
                    loads.len() == 2 && loads.iter().all(|line| line.ends_with(" 0") || line.ends_with(" 0.0")),
                    "{page}"
                );
            }
        }
        assert!(fleet.prefill.is_uncalled() && fleet.decode.is_uncalled());
    }
}

#[tokio::test]
async fn a_hang_up_cancels_every_encoder() {
    for face in FACES {
        let mut fleet = Fleet::nixl(face, 2).await;
        let reply = fleet.send(ApiType::Chat, showing(&["a", "b"]));
        let legs = fleet.one_each().await;
        drop(reply);
        futures_util::future::join_all(legs.into_iter().map(Leg::cancelled)).await;
    }
}

#[tokio::test]
async fn a_sidecar_uses_encoders_only_with_a_connector() {
    let ((_socket, closed), mut decode) = (closed_port(), Worker::start().await);
    let send = |proxy| post(proxy, ApiType::Chat.path(), &[(ENCODERS, &closed.to_string())], showing(&["a"]));
    let _reply = send(sidecar(sidecar_config(Config::default(), decode.address)).await[0]);
    assert_eq!(decode.next().await.json(), showing(&["a"]));
    let config = Config { ec_connector: Some(EcConnector::Nixl), ..Config::default() };
    assert_eq!(send(sidecar(sidecar_config(config, decode.address)).await[0]).error().await.0, 502);
}
