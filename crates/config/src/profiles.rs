//! Puts the scheduling profiles and their handler together.

use std::collections::HashSet;

use kvloom_route::profiles::{Decider, Disaggregation, Filter, Handler, Profile, Scorer};
use kvloom_route::{SchedulerConfig, Selector};

use crate::Fault;
use crate::document::{Document, ProfileSpec, Weighted};
use crate::handler::{Form, HandlerSpec, Named, StageOrder, StageSpec};
use crate::parameters::Link;
use crate::plugin::{Plugin, variant};
use crate::plugins::{Declared, Plugins};
use crate::tiers::Tiers;

pub(crate) fn compile(document: &mut Document, plugins: &mut Plugins) -> Result<SchedulerConfig, Fault> {
    plugins.only(variant!(Handler))?;
    let (_, handler) = plugins.ensure("single-profile-handler", variant!(Handler))?;
    if document.scheduling_profiles.is_empty() && handler.runs_profiles() {
        let is_stage = |one: &&Declared| {
            matches!(one.plugin, Plugin::Filter(_) | Plugin::Scorer(_) | Plugin::PreciseScorer(_) | Plugin::Picker(_))
        };
        let stages =
            plugins.iter().filter(is_stage).map(|one| Weighted { plugin_ref: one.spec.name.clone(), weight: None });
        document.scheduling_profiles.push(ProfileSpec { name: "default".into(), plugins: stages.collect() });
    }
    let (mut scheduler, mut names) = (SchedulerConfig::default(), HashSet::new());
    for (position, spec) in document.scheduling_profiles.iter_mut().enumerate() {
        let path = format!("schedulingProfiles[{position}]");
        if spec.name.is_empty() || !names.insert(spec.name.clone()) {
            return Err(Fault::new(format!("{path}.name"), format!("empty or duplicate profile name `{}`", spec.name)));
        }
        scheduler.profiles.push(profile(&path, spec, plugins)?);
    }
    handler.install(plugins, &mut scheduler)?;
    scheduler.admitters = plugins.iter().map(|one| &one.plugin).filter_map(variant!(Admitter)).collect();
    scheduler.rollout = plugins.only(variant!(Rollout))?;
    if scheduler.rollout.is_some() && !scheduler.runs_profiles() {
        let message = "the rollout screener needs scheduling profiles; within those, use kvloom-cost-scorer";
        return Err(Fault::new("plugins", message));
    }
    Ok(scheduler)
}

/// A plugin that is no stage is passed over: llm-d's own charts list producers in profiles.
fn profile(path: &str, spec: &mut ProfileSpec, plugins: &mut Plugins) -> Result<Profile, Fault> {
    let (mut profile, mut picker) = (Profile { name: spec.name.clone(), ..Profile::default() }, None);
    let memory = Tiers::of(plugins).memory_producer;
    for (position, Weighted { plugin_ref, weight }) in spec.plugins.iter_mut().enumerate() {
        let path = format!("{path}.plugins[{position}].pluginRef");
        let declared = plugins.named(&path, plugin_ref)?;
        let (plugin, producer) = (declared.plugin.clone(), declared.links.first().cloned());
        let reads_memory = producer.as_ref().is_some_and(|link| memory.as_ref() == Some(&link.name));
        let mut scorer = match plugin {
            Plugin::Scorer(scorer) => scorer,
            Plugin::PreciseScorer(_) => Scorer::Prefix(Default::default()),
            other => {
                match other {
                    Plugin::Filter(Filter::Session(mut session)) => {
                        session.profile.clone_from(&spec.name);
                        profile.filters.push(Filter::Session(session));
                    }
                    Plugin::Filter(Filter::PrefixAffinity(mut affinity)) => {
                        affinity.reads_memory = reads_memory;
                        profile.filters.push(Filter::PrefixAffinity(affinity));
                    }
                    Plugin::Filter(filter) => profile.filters.push(filter),
                    Plugin::Detector(detector) => profile.filters.push(Filter::Saturation(detector)),
                    Plugin::Picker(_) if picker.is_some() => {
                        return Err(Fault::new(path, "a profile takes one picker"));
                    }
                    Plugin::Picker(own) => picker = Some(own),
                    _ => {}
                }
                continue;
            }
        };
        match (&mut scorer, producer) {
            (Scorer::Session(session), _) => session.profile.clone_from(&spec.name),
            (Scorer::Prefix(prefix), Some(link)) => {
                prefix.reads_burst = matches!(plugins.named(&link.path, &link.name)?.plugin, Plugin::Burst(_));
                prefix.reads_memory = reads_memory;
            }
            (Scorer::ContextLength(lengths), _) if lengths.enable_filtering => {
                profile.filters.push(Filter::ContextLength(lengths.clone()));
            }
            _ => {}
        }
        profile.scorers.push((scorer, *weight.get_or_insert(1.0)));
    }
    profile.picker = match picker {
        Some(picker) => picker,
        None => {
            let (name, picker) = plugins.ensure("max-score-picker", variant!(Picker))?;
            spec.plugins.push(Weighted { plugin_ref: name, weight: None });
            picker
        }
    };
    Ok(profile)
}

impl HandlerSpec {
    fn runs_profiles(&self) -> bool {
        !matches!(self.form, Form::Policy(_))
    }

    /// Makes this the selector of `scheduler`, which must already have its profiles.
    fn install(self, plugins: &mut Plugins, scheduler: &mut SchedulerConfig) -> Result<(), Fault> {
        let find = |Named { path, name, .. }: &Named| {
            let position = scheduler.profiles.iter().position(|profile| profile.name == *name);
            position.ok_or_else(|| Fault::new(path, format!("no scheduling profile is named `{name}`")))
        };
        let count = scheduler.profiles.len();
        let handler = match self.form {
            Form::Policy(_) if count > 0 => {
                let message = "kvloom-profile-handler runs no profiles; within one, use kvloom-cost-scorer";
                return Err(Fault::new("schedulingProfiles", message));
            }
            Form::Single if count > 1 => {
                let message = "several profiles need a handler that chooses among them, such as disagg-profile-handler";
                return Err(Fault::new("schedulingProfiles[1]", message));
            }
            Form::Policy(policy) => {
                scheduler.policy = policy;
                return Ok(());
            }
            Form::Single => Handler::Single,
            Form::Header { names, default } => {
                if !default.is_default {
                    find(&default)?;
                }
                let gate = plugins.find(|one| variant!(Decider)(one).filter(|decider| decider.weighs_prefix()));
                Handler::Header { names, default: default.name, gate }
            }
            Form::Stages { decode, prefill, encode, order } => {
                let mut stage = |StageSpec { profile, decider }, always: Option<Decider>| {
                    let get = |link: Link| plugins.get(&link.path, &link.name, "a decider", variant!(Decider));
                    let decider = decider.map(get).transpose()?.or(always);
                    if decider.is_none() && profile.is_default {
                        return Ok(None);
                    }
                    find(&profile).map(|position| decider.map(|decider| (position, decider)))
                };
                let prefill_first = order == StageOrder::PrefillFirst;
                let prefill = stage(*prefill, prefill_first.then_some(Decider::Always))?;
                let encode = stage(*encode, None)?;
                Handler::Disaggregation(Disaggregation { decode: find(&decode)?, prefill, encode, prefill_first })
            }
        };
        scheduler.selector = Selector::Profiles(handler);
        Ok(())
    }
}
