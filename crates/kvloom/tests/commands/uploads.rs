//! An engine's memory while clients leave large uploads unfinished.

use std::io::Write;
use std::net::TcpStream;

use serde_json::json;

use crate::support::{COMPLETIONS, completion, tokens};
use crate::transfer::engine;

const MIB: usize = 1 << 20;

#[tokio::test]
async fn unfinished_uploads_take_no_more_than_the_total_and_give_it_back() {
    let server = engine(&["--max-total-body-size=64MiB"]);
    let small = completion(&tokens(0, 4), 1);
    server.reply(COMPLETIONS, &small).await;
    let (before, port, nearly_all) = (server.resident_kib(), server.port(), vec![b' '; 16 * MIB - 1]);
    let upload = || {
        let mut stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
        write!(stream, "POST {COMPLETIONS} HTTP/1.1\r\nhost: a\r\ncontent-length: {}\r\n\r\n", 16 * MIB).unwrap();
        // A refused upload may be cut off.
        _ = stream.write_all(&nearly_all);
        stream
    };
    let mut uploads: Vec<_> = std::thread::scope(|scope| {
        let threads: Vec<_> = (0..60).map(|_| scope.spawn(upload)).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    // Those may all have been refused part of the way, so these fill the budget.
    uploads.extend((0..4).map(|_| upload()));
    let grown_mib = server.resident_kib().saturating_sub(before) >> 10;
    // Beside the 64 MiB, each connection has a read buffer of about 400 KiB.
    assert!(grown_mib < 128, "it grew by {grown_mib} MiB");

    let mut large = small.clone();
    large["padding"] = json!(" ".repeat(20 * MIB));
    let refusal = server.post(COMPLETIONS, &large).await;
    assert_eq!(refusal.status(), 503);
    assert!(refusal.text().await.unwrap().contains("67108864 bytes"));
    server.reply(COMPLETIONS, &small).await;
    drop(uploads);
    let accepted = async { while server.post(COMPLETIONS, &large).await.status() != 200 {} };
    tokio::time::timeout(std::time::Duration::from_secs(120), accepted).await.unwrap();
}
