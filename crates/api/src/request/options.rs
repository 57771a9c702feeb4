//! The generation parameters that the APIs share, and their ranges.

use std::collections::BTreeMap;

use crate::error::excerpt;
use crate::json::{Field, Object};
use crate::request::{reasoning, unsupported};
use crate::{ApiError, Structure, limits};

/// A request header with the seed to use if the body has none. The router draws one for each stream, so that another
/// worker can write the same reply again.
pub const SEED_HEADER: &str = "x-kvloom-seed";

#[derive(Clone, Debug, PartialEq)]
pub struct Options {
    pub n: usize,
    /// `None` allows the rest of the context.
    pub max_tokens: Option<MaxTokens>,
    pub min_tokens: usize,
    /// The most tokens that the model may spend on reasoning.
    pub thinking_budget: Option<usize>,
    pub sampling: Sampling,
    pub stop: Stop,
    pub structure: Option<Structure>,
    pub cache_salt: Option<String>,
    /// Lower is more urgent.
    pub priority: i64,
    pub skip_special_tokens: bool,
    /// How many alternatives to report beside each generated token; `None` reports no logprobs.
    pub logprobs: Option<usize>,
    /// The same for prompt tokens.
    pub prompt_logprobs: Option<usize>,
}

/// A client's limit on generated tokens. Zero only scores the prompt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MaxTokens {
    pub count: usize,
    /// The field that set it, for error messages.
    pub param: &'static str,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Sampling {
    pub temperature: f32,
    pub top_p: f32,
    /// Zero is off.
    pub top_k: usize,
    pub min_p: f32,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    pub repetition_penalty: f32,
    /// Each token id appears once.
    pub logit_bias: Vec<(u32, f32)>,
    pub seed: Option<u64>,
    /// The fields that the client left out.
    pub absent: Vec<&'static str>,
}

/// The settings that a model's `generation_config.json` recommends.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Deserialize)]
pub struct SamplingDefaults {
    temperature: Option<f32>,
    top_p: Option<f32>,
    /// Zero and -1 both turn it off.
    top_k: Option<i64>,
    min_p: Option<f32>,
    repetition_penalty: Option<f32>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stop {
    /// None is empty.
    pub strings: Vec<String>,
    pub token_ids: Vec<u32>,
    pub ignore_eos: bool,
    /// Keep the stop string or the stop token's text in the output.
    pub include_in_output: bool,
}

impl Options {
    /// The APIs spell `max_tokens` and `logprobs` differently, so each reads those itself.
    pub(crate) fn read(
        body: &Object,
        max_tokens: Option<MaxTokens>,
        logprobs: Option<usize>,
    ) -> Result<Options, ApiError> {
        unsupported::refuse(body)?;
        Ok(Options {
            n: body.count("n", 1..=limits::N)?.unwrap_or(1),
            max_tokens,
            min_tokens: body.count("min_tokens", 0..=max_tokens.map_or(usize::MAX, |max| max.count))?.unwrap_or(0),
            thinking_budget: reasoning::budget(body)?,
            sampling: Sampling::read(body)?,
            stop: Stop::read(body)?,
            structure: Structure::read(body)?,
            cache_salt: cache_salt(body)?,
            priority: priority(body)?,
            skip_special_tokens: body.flag("skip_special_tokens", true)?,
            logprobs,
            prompt_logprobs: body.count("prompt_logprobs", 0..=limits::TOP_LOGPROBS)?,
        })
    }

    /// For an API whose reply has no place for further choices or for the prompt's scores.
    pub(crate) fn for_one_choice(self) -> Options {
        Options { n: 1, prompt_logprobs: None, ..self }
    }
}

pub(crate) fn cache_salt(body: &Object) -> Result<Option<String>, ApiError> {
    body.read("cache_salt", |salt| salt.short_text(limits::CACHE_SALT_BYTES))
}

pub(crate) fn priority(body: &Object) -> Result<i64, ApiError> {
    Ok(body.read("priority", |priority| priority.parse("an integer"))?.unwrap_or(0))
}

impl MaxTokens {
    pub(crate) fn read(body: &Object, param: &'static str, least: usize) -> Result<Option<MaxTokens>, ApiError> {
        Ok(body.count(param, least..=usize::MAX)?.map(|count| MaxTokens { count, param }))
    }
}

impl Sampling {
    /// Takes the model's settings where the client gave none.
    pub fn fall_back_on(&mut self, defaults: SamplingDefaults) {
        for &name in &self.absent {
            match name {
                "temperature" => self.temperature = defaults.temperature.unwrap_or(self.temperature),
                "top_p" => self.top_p = defaults.top_p.unwrap_or(self.top_p),
                "top_k" => self.top_k = defaults.top_k.map_or(self.top_k, |k| k.try_into().unwrap_or(0)),
                "min_p" => self.min_p = defaults.min_p.unwrap_or(self.min_p),
                _ => self.repetition_penalty = defaults.repetition_penalty.unwrap_or(self.repetition_penalty),
            }
        }
    }

    fn read(body: &Object) -> Result<Sampling, ApiError> {
        // Checked as `f32`, which the sampler uses: a tiny `top_p` must not round to zero after its check.
        let number = |name, default, range: &str, valid: fn(f32) -> bool| {
            let Some(field) = body.get(name) else { return Ok(default) };
            let value = field.parse::<f64>("a number")? as f32;
            if value.is_finite() && valid(value) { Ok(value) } else { Err(field.out_of_range(range)) }
        };
        let penalty = |name| number(name, 0.0, "from -2 to 2", |value| value.abs() <= 2.0);
        Ok(Sampling {
            temperature: number("temperature", 1.0, "from 0 to 2", |value| (0.0..=2.0).contains(&value))?,
            top_p: number("top_p", 1.0, "above 0 and at most 1", |value| value > 0.0 && value <= 1.0)?,
            top_k: body.read("top_k", top_k)?.unwrap_or(0),
            min_p: number("min_p", 0.0, "from 0 to 1", |value| (0.0..=1.0).contains(&value))?,
            presence_penalty: penalty("presence_penalty")?,
            frequency_penalty: penalty("frequency_penalty")?,
            repetition_penalty: number("repetition_penalty", 1.0, "finite and above 0", |value| value > 0.0)?,
            logit_bias: body.read("logit_bias", logit_bias)?.unwrap_or_default(),
            seed: body.read("seed", seed)?.flatten(),
            absent: ["temperature", "top_p", "top_k", "min_p", "repetition_penalty"]
                .into_iter()
                .filter(|name| body.get(name).is_none())
                .collect(),
        })
    }
}

fn top_k(field: &Field) -> Result<usize, ApiError> {
    match field.integer()? {
        -1 => Ok(0),
        k => usize::try_from(k).map_err(|_| field.out_of_range("positive, or 0 or -1 for no limit")),
    }
}

fn seed(field: &Field) -> Result<Option<u64>, ApiError> {
    match field.integer()? {
        // vLLM's spelling of "no seed".
        -1 => Ok(None),
        seed if (i64::MIN.into()..=u64::MAX.into()).contains(&seed) => Ok(Some(seed as u64)),
        _ => Err(field.out_of_range("a 64-bit integer")),
    }
}

fn logit_bias(field: &Field) -> Result<Vec<(u32, f32)>, ApiError> {
    let entries = field.object()?;
    if entries.names().len() > limits::LOGIT_BIAS_ENTRIES {
        return Err(field.too_many(limits::LOGIT_BIAS_ENTRIES));
    }
    let mut biases = BTreeMap::new();
    for key in entries.names() {
        let id = key.parse().map_err(|_| field.invalid(format!("has the key {:?}, not a token id", excerpt(key))))?;
        if let Some(bias) = entries.read(key, |bias| bias.parse::<f64>("a number"))? {
            biases.insert(id, bias.clamp(-100.0, 100.0) as f32);
        }
    }
    Ok(biases.into_iter().collect())
}

impl Stop {
    fn read(body: &Object) -> Result<Stop, ApiError> {
        Ok(Stop {
            strings: body.read("stop", stop_strings)?.unwrap_or_default(),
            token_ids: body.read("stop_token_ids", stop_token_ids)?.unwrap_or_default(),
            ignore_eos: body.flag("ignore_eos", false)?,
            include_in_output: body.flag("include_stop_str_in_output", false)?,
        })
    }
}

pub(crate) fn stop_strings(field: &Field) -> Result<Vec<String>, ApiError> {
    let read = |stop: &Field| stop.short_text(limits::STOP_STRING_BYTES);
    if field.is_string() {
        Ok(vec![read(field)?])
    } else {
        field.list(limits::STOP_STRINGS)?.iter().map(read).collect()
    }
}

fn stop_token_ids(field: &Field) -> Result<Vec<u32>, ApiError> {
    let ids = field.token_ids()?;
    if ids.len() > limits::STOP_TOKEN_IDS { Err(field.too_many(limits::STOP_TOKEN_IDS)) } else { Ok(ids) }
}
