//! How fast a worker is: from a calibration, or estimated from data sheets.
//!
//! ```text
//! a step = step_s + prefill_token_s × prompt tokens + prefill_pair_s × the tokens that those attend to
//!                 + decode_token_s  × replies       + decode_pair_s  × the tokens that those attend to
//! ```

use std::path::Path;

use anyhow::{Context, bail, ensure};
use kvloom_api::scrape::MAX_CACHE_TOKENS;
use kvloom_route::{Seconds, Tokens};
use serde::{Deserialize, Serialize};

use crate::json_lines::{self, whole};
use crate::transfers::Transfers;

/// Of the calibration file.
pub(crate) const VERSION: u32 = 1;
const MAX_SECONDS: Seconds = 3600.0;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Speeds {
    #[serde(deserialize_with = "whole")]
    pub version: u32,
    /// Where the figures come from.
    pub source: String,
    /// From the router to the worker's queue.
    pub request_s: Seconds,
    pub step_s: Seconds,
    pub prefill_token_s: Seconds,
    pub prefill_pair_s: Seconds,
    pub decode_token_s: Seconds,
    pub decode_pair_s: Seconds,
    /// To move one token's KV to another worker.
    pub transfer_token_s: Seconds,
    #[serde(deserialize_with = "whole")]
    pub cache_tokens: Tokens,
    /// In one step.
    #[serde(deserialize_with = "whole")]
    pub max_batch_tokens: Tokens,
    #[serde(deserialize_with = "whole")]
    pub max_sequences: usize,
    /// What the chat template adds to each message, and before a conversation that has no system message.
    #[serde(deserialize_with = "whole")]
    pub message_tokens: u16,
    #[serde(deserialize_with = "whole")]
    pub preamble_tokens: u16,
    /// No part of a calibration file.
    #[serde(skip)]
    pub transfers: Transfers,
}

impl Speeds {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let mut all = json_lines::read(path, &[], |file: serde_json::Value| {
            let version = &file["version"];
            ensure!(
                version.as_f64() == Some(VERSION.into()),
                "`version`: this release reads calibrations of version {VERSION}, not {version}"
            );
            json_lines::parse::<Self>(&file.to_string(), &[])?.checked()
        })?;
        all.pop().filter(|_| all.is_empty()).with_context(|| format!("{} holds several calibrations", path.display()))
    }

    pub(crate) fn checked(self) -> anyhow::Result<Self> {
        for (name, time) in [
            ("request_s", self.request_s),
            ("step_s", self.step_s),
            ("prefill_token_s", self.prefill_token_s),
            ("prefill_pair_s", self.prefill_pair_s),
            ("decode_token_s", self.decode_token_s),
            ("decode_pair_s", self.decode_pair_s),
            ("transfer_token_s", self.transfer_token_s),
        ] {
            ensure!((0.0..=MAX_SECONDS).contains(&time), "`{name}` must be from 0 to {MAX_SECONDS}");
        }
        ensure!(self.step_s + self.decode_token_s > 0.0, "`step_s` and `decode_token_s` cannot both be 0");
        let counts = [
            ("cache_tokens", self.cache_tokens),
            ("max_batch_tokens", self.max_batch_tokens),
            ("max_sequences", self.max_sequences as u64),
        ];
        match counts.into_iter().find(|(_, count)| !(1..=MAX_CACHE_TOKENS).contains(count)) {
            Some((name, _)) => bail!("`{name}` must be from 1 to {MAX_CACHE_TOKENS}"),
            None => Ok(self),
        }
    }
}

/// The shares of a data sheet's figures that a good engine reaches, and of the memory that it may use.
const COMPUTE_SHARE: f64 = 0.5;
const BANDWIDTH_SHARE: f64 = 0.7;
const MEMORY_SHARE: f64 = 0.85;
/// For each GPU, in bytes a second: a 200 Gbit/s link at four fifths.
const NETWORK_RATE: f64 = 20e9;
const STEP_OVERHEAD: Seconds = 0.002;

/// Dense bf16 operations a second, bytes a second, and bytes.
#[derive(Clone, Copy, Debug)]
struct Gpu(f64, f64, f64);

const A100: Gpu = Gpu(312e12, 2.04e12, 80e9);
const H100: Gpu = Gpu(989e12, 3.35e12, 80e9);
const H200: Gpu = Gpu(989e12, 4.8e12, 141e9);
const L40S: Gpu = Gpu(362e12, 0.864e12, 48e9);

/// Parameters, layers, and the widths of a token's queries and of its keys.
#[derive(Clone, Copy, Debug)]
struct Model(f64, f64, f64, f64);

const LLAMA_8B: Model = Model(8.03e9, 32.0, 4096.0, 1024.0);
const LLAMA_70B: Model = Model(70.6e9, 80.0, 8192.0, 1024.0);
const QWEN3_32B: Model = Model(32.8e9, 64.0, 8192.0, 1024.0);

/// A model in bf16 on some GPUs, which together are one worker.
#[derive(Clone, Copy, Debug)]
pub struct Preset {
    pub name: &'static str,
    model: Model,
    gpu: Gpu,
    gpus: f64,
}

impl Preset {
    /// The first is the default.
    pub const ALL: [Self; 7] = [
        Self { name: "llama-70b-4xh200", model: LLAMA_70B, gpu: H200, gpus: 4.0 },
        Self { name: "llama-70b-4xh100", model: LLAMA_70B, gpu: H100, gpus: 4.0 },
        Self { name: "qwen3-32b-2xh100", model: QWEN3_32B, gpu: H100, gpus: 2.0 },
        Self { name: "llama-8b-h200", model: LLAMA_8B, gpu: H200, gpus: 1.0 },
        Self { name: "llama-8b-h100", model: LLAMA_8B, gpu: H100, gpus: 1.0 },
        Self { name: "llama-8b-a100", model: LLAMA_8B, gpu: A100, gpus: 1.0 },
        Self { name: "llama-8b-l40s", model: LLAMA_8B, gpu: L40S, gpus: 1.0 },
    ];

    /// The size of one token's KV.
    pub fn kv_bytes(self) -> u64 {
        let Model(_, layers, _, keys) = self.model;
        (4.0 * layers * keys) as u64
    }

    pub fn speeds(self) -> Speeds {
        let Self { name, model: Model(parameters, layers, queries, _), gpu: Gpu(flops, bandwidth, memory), gpus } =
            self;
        let (flops, bandwidth) = (gpus * flops * COMPUTE_SHARE, gpus * bandwidth * BANDWIDTH_SHARE);
        let (weight_bytes, kv_bytes) = (2.0 * parameters, self.kv_bytes() as f64);
        let cache_tokens = ((gpus * memory * MEMORY_SHARE - weight_bytes) / kv_bytes) as Tokens;
        let second_digit = 10_u64.pow(cache_tokens.ilog10() - 1);
        Speeds {
            version: VERSION,
            source: format!("{name}, an estimate from data sheets"),
            request_s: 0.005,
            step_s: STEP_OVERHEAD + weight_bytes / bandwidth,
            prefill_token_s: 2.0 * parameters / flops,
            prefill_pair_s: 4.0 * layers * queries / flops,
            decode_token_s: 2.0 * parameters / flops,
            decode_pair_s: kv_bytes / bandwidth,
            transfer_token_s: kv_bytes / (gpus * NETWORK_RATE),
            cache_tokens: cache_tokens / second_digit * second_digit,
            max_batch_tokens: 8192,
            max_sequences: 256,
            message_tokens: 0,
            preamble_tokens: 0,
            transfers: Transfers::default(),
        }
    }
}
