//! Seeded traffic through a split fleet of real engines, whose workers, connections and clients keep failing.
//! `KVLOOM_SOAK_REQUESTS` makes the run longer.

mod worker;

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use fastrand::Rng;
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use self::worker::{Worker, shallow_model};
use crate::support::{COMPLETIONS, Server, completion, tokens};
use crate::transfer::{holds_nothing, with};

const PROMPTS: u64 = 16;
const CLIENTS: usize = 8;
const REQUESTS_BETWEEN_FAULTS: usize = 25;
const HANG: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, Debug, PartialEq)]
enum End {
    Right,
    ClearError,
    HungUp,
}

fn request(prompt: u64) -> Value {
    with(completion(&tokens(prompt, 20 + 5 * prompt as usize), 6), "logprobs", json!(1))
}

/// The logprobs of a whole reply or of a stream, which any change to the KV would alter. `None` for an error.
fn logprobs(text: &str) -> Option<Vec<Value>> {
    let lines = text.lines().map(|line| line.trim_start_matches("data: ")).filter(|line| line.starts_with('{'));
    let events: Vec<Value> = lines.map(|line| serde_json::from_str(line).unwrap()).collect();
    if let Some(error) = events.last().expect("a reply says something").get("error") {
        assert!(error["message"].as_str().unwrap().to_lowercase().contains("worker"), "{error}");
        return None;
    }
    let lists = events.iter().filter_map(|event| event["choices"][0]["logprobs"]["token_logprobs"].as_array());
    Some(lists.flatten().cloned().collect())
}

async fn ask(router: &Server, answers: &[Vec<Value>], number: usize) -> End {
    let mut rng = Rng::with_seed(number as u64);
    let (prompt, salt) = (rng.u64(..PROMPTS), rng.u8(..40).to_string());
    let body = with(with(request(prompt), "cache_salt", json!(salt)), "stream", json!(rng.bool()));
    let patience = if rng.u8(..10) == 0 { Duration::from_millis(rng.u64(..300)) } else { HANG };
    let Ok(text) = timeout(patience, async { router.post(COMPLETIONS, &body).await.text().await.unwrap() }).await
    else {
        assert_ne!(patience, HANG, "request {number} hangs");
        return End::HungUp;
    };
    let Some(logprobs) = logprobs(&text) else { return End::ClearError };
    assert_eq!(logprobs, answers[prompt as usize], "request {number}");
    End::Right
}

/// The last worker is never killed, so that its memory can be watched.
async fn strike(workers: &mut [Worker], number: usize) {
    let mut rng = Rng::with_seed(number as u64);
    match number % 4 {
        0 => workers[rng.usize(..workers.len() - 1)].restart().await,
        1 => workers[rng.usize(..workers.len())].freeze(Duration::from_millis(rng.u64(..4000))).await,
        _ => workers[rng.usize(..workers.len())].cut_connections(),
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn every_request_ends_well_and_nothing_leaks() {
    let requests = std::env::var("KVLOOM_SOAK_REQUESTS").map_or(400, |count| count.parse().unwrap());
    let (model, mut workers, mut answers) = (shallow_model(), Vec::new(), Vec::new());
    for _ in 0..4 {
        workers.push(Worker::start(model.path()).await);
    }
    for prompt in 0..PROMPTS {
        answers.extend(logprobs(&workers[3].engine.reply(COMPLETIONS, &request(prompt)).await.to_string()));
    }
    let [first, second, third, fourth] = [0, 1, 2, 3].map(|number| &workers[number].url);
    let flags = "--min-split-tokens 32 --health-interval-ms 100 --worker-timeout 2";
    let arguments = format!("route {third} {fourth} --prefill {first} --prefill {second} {flags}");
    let router = Server::start(&arguments.split(' ').collect::<Vec<_>>());

    let (ended, mut memory) = (AtomicUsize::new(0), Vec::new());
    let traffic = stream::iter(0..requests).map(|number| ask(&router, &answers, number)).buffer_unordered(CLIENTS);
    let traffic = traffic.inspect(|_| _ = ended.fetch_add(1, Relaxed)).collect::<Vec<_>>();
    let faults = async {
        while let due = ended.load(Relaxed) + REQUESTS_BETWEEN_FAULTS
            && due < requests
        {
            while ended.load(Relaxed) < due {
                sleep(Duration::from_millis(5)).await;
            }
            strike(&mut workers, memory.len()).await;
            memory.push([router.resident_kib(), workers[3].engine.resident_kib()]);
        }
    };
    let (ends, ()) = tokio::join!(traffic, faults);

    let [right, errors, hung_up] =
        [End::Right, End::ClearError, End::HungUp].map(|kind| ends.iter().filter(|&&end| end == kind).count());
    let (early, last) = (memory[memory.len() / 3], memory[memory.len() - 1]);
    println!("{right} right, {errors} clear errors, {hung_up} hung up; {} faults", memory.len());
    println!("KiB of the router and of an engine: {early:?} after a third of them, {last:?} after the last");
    assert!(right >= requests * 3 / 4 && memory.len() >= 2);
    assert!(early.iter().zip(last).all(|(early, last)| last < early + (32 << 10)));
    for gauge in ["requests_in_flight", "queued_prefill_tokens", "queue_requests", "queue_bytes"] {
        router.wait_for(&format!("kvloom_router_{gauge}"), |value| value == 0.0).await;
    }
    for worker in &workers {
        holds_nothing(&worker.engine).await;
    }
    assert!(workers[3].engine.metric("kvloom_kv_blocks_pulled_total").await > 0.0);
}
