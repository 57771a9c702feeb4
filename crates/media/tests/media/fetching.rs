//! The address rules are tested as a function. Downloads go only to a loopback server that the test starts.

use std::convert::Infallible;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::Path;
use axum::response::Redirect;
use axum::routing::get;
use futures_util::stream;
use kvloom_media::{Download, FetchError, FetchRules, Fetcher, Reach};
use tokio::net::TcpListener;

const LIMIT: usize = 1000;

#[test]
fn each_kind_of_address_needs_its_own_leave() {
    let kinds = [
        ("8.8.8.8 172.32.0.1 100.128.0.1 2606:4700::1 ::ffff:8.8.8.8 64:ff9b::808:808", [true, true, true]),
        ("10.0.0.1 172.16.0.1 172.31.255.255 192.168.1.1 ::ffff:10.0.0.1 64:ff9b::a00:1", [false, true, false]),
        ("127.0.0.1 127.9.9.9 ::1 ::ffff:127.0.0.1", [false, false, true]),
        ("0.0.0.0 0.1.2.3 :: 169.254.0.1 ::ffff:169.254.0.1 fe80::1 fc00::1 fdff::1", [false; 3]),
        ("100.64.0.1 100.127.255.255 224.0.0.1 255.255.255.255 ff02::1", [false; 3]),
    ];
    let reaches = [(false, false), (true, false), (false, true)].map(|(private, loopback)| Reach { private, loopback });
    for (addresses, allowed) in kinds {
        for address in addresses.split(' ') {
            assert_eq!(reaches.map(|reach| reach.allows(address.parse().unwrap())), allowed, "{address}");
        }
    }
}

/// Returns its port.
async fn server() -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    let hop = async |Path(left): Path<u32>| match left {
        1 => Redirect::to("/bytes/3"),
        _ => Redirect::to(&format!("/hops/{}", left - 1)),
    };
    let app = Router::new()
        .route("/bytes/{n}", get(async |Path(n)| ([("content-type", "image/png; q=1")], vec![7_u8; n])))
        .route("/untyped", get(async || Body::from("x")))
        .route("/endless", get(async || Body::from_stream(stream::repeat(Ok::<_, Infallible>("more")))))
        .route("/stalled", get(async || Body::from_stream(stream::pending::<Result<&str, Infallible>>())))
        .route("/hops/{n}", get(hop))
        .route("/by-name", get(async move || Redirect::to(&format!("http://localhost:{port}/bytes/3"))));
    tokio::spawn(async { axum::serve(listener, app).await });
    port
}

fn rules() -> FetchRules {
    let reach = Reach { private: false, loopback: true };
    FetchRules { timeout: None, max_bytes: LIMIT as u64, domains: Vec::new(), reach }
}

async fn fetch(rules: FetchRules, host: &str, path: &str) -> Result<Download, FetchError> {
    Fetcher::new(rules).unwrap().fetch(&format!("http://{host}:{}{path}", server().await)).await
}

#[tokio::test]
async fn size_time_and_redirects_are_limited() {
    let get = async |path| fetch(rules(), "127.0.0.1", path).await;
    assert_eq!(get("/bytes/1000").await, Ok(Download { media_type: "image/png".into(), bytes: vec![7; LIMIT] }));
    assert_eq!(get("/untyped").await.unwrap().media_type, "application/octet-stream");
    assert_eq!(get("/bytes/1001").await, Err(FetchError::TooLarge(1000)));
    assert_eq!(get("/endless").await, Err(FetchError::TooLarge(1000)));
    assert_eq!(get("/hops/10").await.unwrap().bytes, [7; 3]);
    assert_eq!(get("/hops/11").await, Err(FetchError::Redirects));
    assert_eq!(get("/absent").await, Err(FetchError::Status(reqwest::StatusCode::NOT_FOUND)));
    let hasty = FetchRules { timeout: Some(Duration::from_millis(50)), ..rules() };
    assert_eq!(fetch(hasty, "127.0.0.1", "/stalled").await, Err(FetchError::TimedOut));
}

#[tokio::test]
async fn an_address_is_checked_however_the_url_spells_it() {
    for host in ["127.0.0.1", "localhost", "2130706433", "[::ffff:127.0.0.1]"] {
        let public = FetchRules { reach: Reach { private: true, loopback: false }, ..rules() };
        assert_eq!(fetch(public, host, "/bytes/3").await, Err(FetchError::Address), "{host}");
    }
    let ftp = format!("ftp://127.0.0.1:{}/bytes/3", server().await);
    assert_eq!(Fetcher::new(rules()).unwrap().fetch(&ftp).await, Err(FetchError::NotHttp));
}

#[tokio::test]
async fn allowed_domains_are_exact_and_bind_redirects_too() {
    let only = |domain: &str| FetchRules { domains: vec![domain.into()], ..rules() };
    assert!(fetch(only("LocalHost"), "localhost", "/by-name").await.is_ok());
    assert_eq!(fetch(only("host"), "localhost", "/bytes/3").await, Err(FetchError::Domain));
    assert_eq!(fetch(only("127.0.0.1"), "127.0.0.1", "/by-name").await, Err(FetchError::Domain));
}
