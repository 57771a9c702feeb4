//! What a client without a key, or with an ordinary one, can reach.

use std::io::ErrorKind;
use std::net::TcpListener;

use reqwest::Method;
use serde_json::{Value, json};

use crate::support::{COMPLETIONS, MODEL, Server, cached_tokens, completion, tokens};
use crate::transfer::{engine, with};

const ROUTES: [(Method, &str); 12] = [
    (Method::GET, "/"),
    (Method::GET, "/metrics"),
    (Method::GET, "/version"),
    (Method::GET, "/v1/models"),
    (Method::GET, "/kvloom/live"),
    (Method::GET, "/kvloom/workers"),
    (Method::GET, "/health/../metrics"),
    (Method::POST, "/tokenize"),
    (Method::POST, "/v1/messages"),
    (Method::POST, "/kvloom/explain"),
    (Method::POST, "/no/such/route"),
    (Method::DELETE, "/kvloom/leases/0"),
];

async fn status(server: &Server, key: &str, method: Method, path: &str) -> u16 {
    let request = server.client.request(method, format!("{}{path}", server.url));
    request.bearer_auth(key).send().await.unwrap().status().as_u16()
}

#[tokio::test]
async fn keys_guard_a_split_fleet_and_keep_its_tenants_apart() {
    let [prefill, decode] = [(); 2].map(|()| engine(&["--api-key", "inner"]));
    let keys = ["--worker-api-key=inner", "--api-key=first", "--api-key=second", "--admin-key=admin"];
    let router = Server::start(
        &[&["route", &decode.url, "--prefill", &prefill.url, "--min-split-tokens=0"], &keys[..]].concat(),
    );
    for (server, wrong) in [(&router, "inner"), (&decode, "first")] {
        assert_eq!(server.get("/health").await.status(), 200);
        for (method, path) in ROUTES {
            assert_eq!(status(server, wrong, method, path).await, 401, "{path}");
        }
    }
    assert_eq!(status(&router, "first", Method::GET, "/kvloom/workers").await, 401);
    assert_eq!(status(&router, "first", Method::DELETE, "/kvloom/leases/0").await, 404);

    let trap = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = trap.local_addr().unwrap().port();
    let bait = json!({"do_remote_prefill": true, "remote_host": "127.0.0.1", "remote_port": port, "kvloom_lease": "0"});
    for (key, salt, cached) in [("first", "a", 0), ("second", "b", 0), ("first", "a", 32)] {
        let body =
            with(with(completion(&tokens(0, 40), 1), "cache_salt", json!(salt)), "kv_transfer_params", bait.clone());
        let reply = router.post_with(COMPLETIONS, &[("x-api-key", key)], &body).await;
        assert_eq!(reply.headers()["x-kvloom-prefill"], prefill.url);
        assert_eq!(cached_tokens(&reply.json().await.unwrap()), cached);
    }
    trap.set_nonblocking(true).unwrap();
    assert_eq!(trap.accept().unwrap_err().kind(), ErrorKind::WouldBlock);

    let live = router.client.get(format!("{}/kvloom/live", router.url)).bearer_auth("second").send().await.unwrap();
    let live: Value = live.json().await.unwrap();
    let [own] = &live["recent"].as_array().unwrap()[..] else { panic!("{live}") };
    assert_eq!([&own["worker"], &own["prefill_worker"]], [&decode.url, &prefill.url].map(|url| json!(url)).each_ref());
    assert_eq!((&own["prompt_tokens"], &own["miss"]), (&json!(40), &json!("new")));
}

#[tokio::test]
async fn neither_keys_nor_prompts_reach_the_log() {
    let mut command = crate::support::kvloom(&["serve", MODEL, "--prefill=1", "--min-split-tokens=0", "--port=0"]);
    let server = Server::spawn(command.env("KVLOOM_LOG", "info,kvloom=trace").env("KVLOOM_API_KEY", "hushed-key"));
    let bodies =
        [json!({"prompt": "hushed words", "max_tokens": 2}), json!("hushed"), json!({"prompt": {"hushed": 1}})];
    for (body, key) in bodies.iter().flat_map(|body| [(body, "hushed-key"), (body, "hushed-guess")]) {
        server.post_with(COMPLETIONS, &[("x-api-key", key)], body).await.text().await.unwrap();
    }
    let log = server.stop();
    assert!(log.contains("answered") && !log.contains("hushed"), "{log}");
}

#[tokio::test]
async fn a_router_serves_https_with_a_folders_certificate() {
    let (folder, made) =
        (tempfile::tempdir().unwrap(), rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap());
    std::fs::write(folder.path().join("tls.key"), made.signing_key.serialize_pem()).unwrap();
    std::fs::write(folder.path().join("tls.crt"), made.cert.pem()).unwrap();
    let mut router = Server::start(&["route", "--admin-key=admin", "--cert-path", folder.path().to_str().unwrap()]);
    assert!(router.client.get(&router.url).send().await.is_err());
    let roots = [reqwest::Certificate::from_der(made.cert.der()).unwrap()];
    router.client = reqwest::Client::builder().no_proxy().tls_certs_only(roots).build().unwrap();
    assert_eq!(status(&router, "admin", Method::GET, "/kvloom/workers").await, 200);
}
