//! Measures one idle worker's [`Speeds`], from outside.

use std::time::Duration;

use anyhow::Context;
use futures_util::future::try_join_all;
use kvloom_api::scrape::Scrape;
use kvloom_route::{Seconds, Tokens};
use tokio::time::{Instant, sleep};

use crate::load::{Answer, Sender};
use crate::progress;
use crate::run::{Times, mean};
use crate::speeds::{Speeds, VERSION};
use crate::workload::{Passage, Voice};

const ROUNDS: usize = 5;
const SHORT_PROMPT: u32 = 32;
/// The long prompt doubles from the least until it takes this long, or is refused.
const LONG_PROMPT: std::ops::RangeInclusive<u32> = 128..=32_768;
const LONG_ENOUGH: Seconds = 2.0;
const REPLY_TOKENS: u32 = 24;
const BATCH: usize = 8;
/// A gap between tokens of so many usual ones is a step that also computed a prompt.
const STALL: f64 = 3.0;
/// What cannot be seen from outside: the cache, without metrics; a step's tokens, if the long prompt fits one; the most
/// replies at once; and the time to move a token's KV, as a share of computing it.
const GUESSED_CACHE_TOKENS: Tokens = 1_000_000;
const GUESSED_BATCH_TOKENS: Tokens = 8192;
const GUESSED_SEQUENCES: usize = 128;
const GUESSED_TRANSFER_SHARE: f64 = 0.05;

/// Of one request, or the medians of several.
#[derive(Clone, Copy)]
struct Timing {
    prompt: f64,
    first_token: Seconds,
    gap: Seconds,
}

pub async fn measure(sender: &Sender) -> anyhow::Result<Speeds> {
    let progress = progress::bar("calibrating".into(), ROUNDS + 2);
    let long_prompt = find_long_prompt(sender).await?;
    progress.inc(1);
    let mut timings: [Vec<Timing>; 4] = Default::default();
    for _ in 0..ROUNDS {
        for (timings, prompt) in timings.iter_mut().zip([SHORT_PROMPT, long_prompt / 2, long_prompt]) {
            timings.push(time(sender, prompt).await?);
        }
        timings[3].extend(try_join_all([SHORT_PROMPT; BATCH].map(|prompt| time(sender, prompt))).await?);
        progress.inc(1);
    }
    let [short, half, long, batched] = timings.map(|timings| Timing::median(&timings));
    let max_batch_tokens = find_batch_tokens(sender, long_prompt, short.gap).await?;

    let decode_pair_s = ((long.gap - short.gap) / (long.prompt - short.prompt)).max(0.0);
    let decode_token_s = ((batched.gap - short.gap) / (BATCH - 1) as f64).clamp(0.0, short.gap);
    let step_s = short.gap - decode_token_s;
    let without_steps = |one: Timing| one.first_token - step_s * (one.prompt / max_batch_tokens as f64).ceil();
    let [request_s, prefill_token_s, square] =
        parabola([short, half, long].map(|one| (one.prompt, without_steps(one))));
    let message_tokens = find_message_tokens(sender).await?;
    let cache = sender.client.page("/metrics").await.ok().and_then(|page| Scrape::read(&page).cache);
    let guess = if cache.is_some() { "" } else { ", but for the cache's size, which its metrics do not give" };
    let speeds = Speeds {
        version: VERSION,
        source: format!("{}, as measured{guess}", sender.model),
        request_s,
        step_s,
        prefill_token_s,
        prefill_pair_s: 2.0 * square,
        decode_token_s,
        decode_pair_s,
        transfer_token_s: GUESSED_TRANSFER_SHARE * prefill_token_s,
        cache_tokens: cache.map_or(GUESSED_CACHE_TOKENS, |cache| cache.tokens),
        max_batch_tokens,
        max_sequences: GUESSED_SEQUENCES,
        message_tokens,
        preamble_tokens: (short.prompt as u16).saturating_sub(SHORT_PROMPT as u16 + message_tokens),
        transfers: Default::default(),
    };
    speeds.checked().context("the server's timings fit no worker")
}

/// This also warms the worker up.
async fn find_long_prompt(sender: &Sender) -> anyhow::Result<u32> {
    let mut prompt = *LONG_PROMPT.start();
    time(sender, prompt).await?;
    while prompt < *LONG_PROMPT.end()
        && let Ok(timing) = time(sender, 2 * prompt).await
    {
        prompt *= 2;
        if timing.first_token >= LONG_ENOUGH {
            break;
        }
    }
    Ok(prompt)
}

/// A running reply stalls once for each chunk of a long prompt.
async fn find_batch_tokens(sender: &Sender, long_prompt: u32, usual_gap: Seconds) -> anyhow::Result<Tokens> {
    let interruption = async {
        sleep(Duration::from_secs_f64(usual_gap) * REPLY_TOKENS / 2).await;
        ask(sender, long_prompt, 1).await
    };
    let (reply, _) = tokio::try_join!(ask(sender, SHORT_PROMPT, 4 * REPLY_TOKENS), interruption)?;
    let stalls: Vec<_> = gaps(&reply).filter(|&gap| gap > STALL * usual_gap).collect();
    // Each chunk but the last is full, and a hiccup is far shorter than one.
    let longest = stalls.iter().copied().fold(0.0, f64::max);
    let chunks = stalls.iter().filter(|&&stall| stall > longest / 4.0).count();
    if chunks <= 1 {
        return Ok(GUESSED_BATCH_TOKENS.max(long_prompt.into()));
    }
    Ok(1 << (f64::from(long_prompt) / chunks as f64).log2().round() as u32)
}

async fn find_message_tokens(sender: &Sender) -> anyhow::Result<u16> {
    let prompt = [Voice::System, Voice::User].map(|voice| Passage { id: 0, tokens: SHORT_PROMPT / 2, voice });
    let counted = sender.ask(&prompt, fastrand::u64(..), 0, 1).await?.prompt;
    Ok(u8::try_from(counted.saturating_sub(SHORT_PROMPT.into()) / 2).unwrap_or(u8::MAX).into())
}

async fn ask(sender: &Sender, tokens: u32, output: u32) -> anyhow::Result<Answer> {
    sender.ask(&[Passage { id: 0, tokens, voice: Voice::User }], fastrand::u64(..), 0, output).await
}

async fn time(sender: &Sender, prompt: u32) -> anyhow::Result<Timing> {
    let sent = Instant::now();
    let answer = ask(sender, prompt, REPLY_TOKENS).await?;
    // The later half, by when the rest of a batch has begun.
    let gap = mean(gaps(&answer).skip(answer.times.len() / 2)).context("the server does not stream its replies")?;
    Ok(Timing { prompt: answer.prompt as f64, first_token: (answer.times[0] - sent).as_secs_f64(), gap })
}

fn gaps(answer: &Answer) -> impl Iterator<Item = Seconds> {
    answer.times.windows(2).map(|pair| (pair[1] - pair[0]).as_secs_f64())
}

impl Timing {
    fn median(all: &[Self]) -> Self {
        let of = |figure: fn(&Self) -> f64| Times::of(all.iter().map(figure)).quantile(0.5).unwrap_or(0.0);
        Self { prompt: of(|one| one.prompt), first_token: of(|one| one.first_token), gap: of(|one| one.gap) }
    }
}

/// The coefficients of 1, x and x² through three points, none of them below 0.
fn parabola([(x0, y0), (x1, y1), (x2, y2)]: [(f64, f64); 3]) -> [f64; 3] {
    let slope = (y2 - y0) / (x2 - x0);
    let square = ((slope - (y1 - y0) / (x1 - x0)) / (x2 - x1)).min(slope / (x0 + x2)).max(0.0);
    let linear = (slope - square * (x0 + x2)).max(0.0);
    [(y0 - linear * x0 - square * x0 * x0).max(0.0), linear, square]
}
