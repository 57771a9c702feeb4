//! Which profiles a request runs, and in what order.

use serde::Deserialize;

use super::round::{Facts, Ranking, Round};
use super::{Job, Rejection};
use crate::{RouterConfig, Tokens};

/// Profiles are named by their places in the plan.
#[derive(Clone, Debug)]
pub enum Handler {
    /// No profiles: the router places, holds and splits requests as it does for the proxy.
    Policy(RouterConfig),
    Single,
    /// The profile that a header names.
    Header {
        name: String,
        default: String,
    },
    Disaggregation(Disaggregation),
}

#[derive(Clone, Debug)]
pub struct Disaggregation {
    pub decode: usize,
    pub prefill: Option<(usize, Decider)>,
    pub encode: Option<(usize, Decider)>,
    pub prefill_first: bool,
}

/// Whether a stage runs on a worker of its own.
#[derive(Clone, Copy, Debug)]
pub enum Decider {
    Always,
    IfMedia,
    Prefix(PrefixDecider),
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct PrefixDecider {
    /// 0 is never.
    non_cached_tokens: Tokens,
    prompt_tokens: Tokens,
}

impl Decider {
    fn agrees(self, job: &Job, decode: Option<&Facts>) -> bool {
        match self {
            Self::Always => true,
            Self::IfMedia => !job.demand.prompt.attachments.is_empty(),
            Self::Prefix(PrefixDecider { non_cached_tokens, prompt_tokens }) => {
                let lacks_enough = decode.is_some_and(|decode| decode.uncached >= non_cached_tokens);
                non_cached_tokens > 0 && job.prompt_tokens() >= prompt_tokens && lacks_enough
            }
        }
    }
}

pub(super) struct Rankings<'a> {
    pub primary: Ranking<'a>,
    pub prefill: Option<Ranking<'a>>,
    pub encode: Option<Ranking<'a>>,
}

impl Handler {
    pub(super) fn run<'a>(&self, round: &mut Round<'a>) -> Result<Rankings<'a>, Rejection> {
        let profiles = &round.plan.profiles;
        let profile = match self {
            Self::Disaggregation(stages) => return stages.run(round),
            Self::Header { name, default } if profiles.len() > 1 => {
                let wanted = round.job.header(name).unwrap_or(default).trim();
                profiles.iter().find(|profile| profile.name == wanted)
            }
            Self::Header { .. } | Self::Single | Self::Policy(_) => profiles.first(),
        };
        let primary = round.run(profile.ok_or(Rejection::UnknownProfile)?).ok_or(Rejection::Filtered)?;
        Ok(Rankings { primary, prefill: None, encode: None })
    }
}

impl Disaggregation {
    /// A stage that finds no worker is left to the decode worker.
    fn run<'a>(&self, round: &mut Round<'a>) -> Result<Rankings<'a>, Rejection> {
        let profiles = &round.plan.profiles;
        let optional = |round: &mut Round<'a>, stage: Option<(usize, Decider)>, decode: Option<&Facts>| {
            let (profile, _) = stage.filter(|(_, decider)| decider.agrees(round.job, decode))?;
            round.run(&profiles[profile])
        };
        let early = if self.prefill_first { optional(round, self.prefill, None) } else { None };
        round.peer = early.as_ref().map(|prefill| prefill.best().pod);
        let primary = round.run(&profiles[self.decode]).ok_or(Rejection::Filtered)?;
        round.peer = Some(primary.best().pod);
        let encode = optional(round, self.encode, Some(primary.best()));
        let prefill = if self.prefill_first { early } else { optional(round, self.prefill, Some(primary.best())) };
        Ok(Rankings { primary, prefill, encode })
    }
}
