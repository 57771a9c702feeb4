//! A router that has run out of file descriptors.

use std::convert::Infallible;
use std::process::Command;
use std::time::Duration;

use axum::body::Body;
use axum::routing::{get, post};
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use tokio::net::TcpListener;

use crate::support::{COMPLETIONS, Server};

// The worker must answer while this thread waits for the router to start.
#[tokio::test(flavor = "multi_thread")]
async fn only_the_excess_fails_and_no_worker_is_blamed() {
    let endless = || Body::from_stream(stream::iter([Ok::<_, Infallible>("data: {}\n\n")]).chain(stream::pending()));
    let app = axum::Router::new().route("/health", get(async || ())).route(COMPLETIONS, post(async move || endless()));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(async { axum::serve(listener, app).await });

    for host in ["127.0.0.1", "localhost"] {
        let script =
            format!(r#"ulimit -n 128 && exec "$0" route http://{host}:{port} --port 0 --health-interval-ms 20"#);
        let router = Server::spawn(Command::new("sh").args(["-c", &script, env!("CARGO_BIN_EXE_kvloom")]));
        let request = || router.client.post(format!("{}{COMPLETIONS}", router.url)).body("{}").send();
        // A client that the router cannot even accept waits for a stream to end.
        let replies = join_all((0..150).map(|_| tokio::time::timeout(Duration::from_secs(4), request()))).await;
        let (served, refused): (Vec<_>, Vec<_>) =
            replies.into_iter().flatten().map(Result::unwrap).partition(|reply| reply.status() == 200);
        assert!(served.len() >= 30 && !refused.is_empty(), "{} and {}", served.len(), refused.len());
        for reply in refused {
            assert_eq!(reply.status(), 503);
            assert!(reply.text().await.unwrap().contains("Too many open files"));
        }
        assert!(!router.stop().contains("is down"));
    }
}
