mod events;
mod kubernetes;
mod pool;
mod sglang;
mod tokens;

use std::time::Duration;

const PATIENCE: Duration = Duration::from_secs(20);

async fn eventually(what: &str, holds: impl Fn() -> bool) {
    let wait = async {
        while !holds() {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    };
    tokio::time::timeout(PATIENCE, wait).await.unwrap_or_else(|_| panic!("gave up waiting until {what}"));
}
