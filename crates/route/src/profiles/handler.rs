//! Which profiles a request runs, and in what order.

use serde::Deserialize;

use super::cycle::{Cycle, Facts};
use super::profile::{Profile, Ranking};
use crate::{Rejection, Role, RoutingRequest, Tokens};

/// A profile handler. It names profiles by their positions in the config.
#[derive(Clone, Debug)]
pub enum Handler {
    Single,
    /// The profile that a header names.
    Header {
        /// The header's spellings, of which the first that a request has counts.
        names: Vec<String>,
        default: String,
        /// Refuses a request that may run only where it is cached, if that request would be worth splitting.
        gate: Option<Decider>,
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
    /// The uncached tokens from which a request is split. With 0, none is.
    non_cached_tokens: Tokens,
    prompt_tokens: Tokens,
}

impl Decider {
    /// Whether it goes by how much of the prompt the decode worker lacks.
    pub fn weighs_prefix(self) -> bool {
        matches!(self, Self::Prefix(PrefixDecider { non_cached_tokens: 1.., .. }))
    }

    pub(crate) fn agrees(self, request: &RoutingRequest, decode: Option<&Facts>) -> bool {
        match self {
            Self::Always => true,
            Self::IfMedia => !request.prompt.attachments.is_empty(),
            Self::Prefix(PrefixDecider { non_cached_tokens, prompt_tokens }) => {
                let lacks_enough = decode.is_some_and(|decode| decode.uncached >= non_cached_tokens);
                non_cached_tokens > 0 && request.prompt_tokens() >= prompt_tokens && lacks_enough
            }
        }
    }
}

/// The ranking for each [`Role`] that a request has a leg in.
pub(crate) type Rankings<'a> = [Option<Ranking<'a>>; 3];

impl Handler {
    pub(crate) fn run<'a>(&self, profiles: &'a [Profile], cycle: &mut Cycle<'a>) -> Result<Rankings<'a>, Rejection> {
        let profile = match self {
            Self::Disaggregation(stages) => return stages.run(profiles, cycle),
            Self::Header { names, default, .. } if profiles.len() > 1 => {
                let wanted = names.iter().find_map(|name| cycle.request.header(name)).unwrap_or(default).trim();
                profiles.iter().find(|profile| profile.name == wanted)
            }
            Self::Header { .. } | Self::Single => profiles.first(),
        };
        Ok([Some(profile.ok_or(Rejection::UnknownProfile)?.run(cycle).ok_or(Rejection::Filtered)?), None, None])
    }

    /// Runs only the profile of a prefill or encode leg, whose first endpoint has failed.
    pub(crate) fn rerun<'a>(&self, role: Role, profiles: &'a [Profile], cycle: &mut Cycle<'a>) -> Rankings<'a> {
        let mut rankings = Rankings::default();
        if let Self::Disaggregation(Disaggregation { prefill, encode, .. }) = *self {
            let stage = if role == Role::Prefill { prefill } else { encode };
            rankings[role as usize] = stage.and_then(|(profile, _)| profiles[profile].run(cycle));
        }
        rankings
    }
}

impl Disaggregation {
    /// A stage that finds no worker is left to the decode worker.
    fn run<'a>(&self, profiles: &'a [Profile], cycle: &mut Cycle<'a>) -> Result<Rankings<'a>, Rejection> {
        let optional = |cycle: &mut Cycle<'a>, stage: Option<(usize, Decider)>, decode: Option<&Facts>| {
            let (profile, _) = stage.filter(|(_, decider)| decider.agrees(cycle.request, decode))?;
            profiles[profile].run(cycle)
        };
        let prefill = self.prefill.filter(|_| !cycle.request.never_split);
        let early = if self.prefill_first { optional(cycle, prefill, None) } else { None };
        cycle.peer = early.as_ref().map(|prefill| prefill.best().pod);
        let decode = profiles[self.decode].run(cycle).ok_or(Rejection::Filtered)?;
        cycle.peer = Some(decode.best().pod);
        let encode = optional(cycle, self.encode, Some(decode.best()));
        let prefill = if self.prefill_first { early } else { optional(cycle, prefill, Some(decode.best())) };
        Ok([Some(decode), prefill, encode])
    }
}
