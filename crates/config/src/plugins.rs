//! A config's plugins by name, with those that it gets without asking.

use std::collections::HashMap;

use crate::catalog::{self, EXPERIMENTAL, NOT_BUILT};
use crate::document::PluginSpec;
use crate::parameters::{Link, Parameters};
use crate::plugin::Plugin;
use crate::{Fault, Parser};

/// A reference to one of these types needs no declaration.
const IMPLICIT: [&str; 8] = [
    "approx-prefix-cache-producer",
    "fcfs-ordering-policy",
    "global-strict-fairness-policy",
    "inflight-load-producer",
    "mm-embeddings-cache-producer",
    "predicted-latency-producer",
    "static-usage-limit-policy",
    "utilization-detector",
];
/// Bounds the depth of the search for cycles.
const MAX_PLUGINS: usize = 1000;

pub(crate) struct Declared {
    pub spec: PluginSpec,
    pub plugin: Plugin,
    pub links: Vec<Link>,
    unused: Vec<String>,
}

#[derive(Default)]
pub(crate) struct Plugins {
    all: Vec<Declared>,
    positions: HashMap<String, usize>,
}

#[derive(Clone, Copy, PartialEq)]
enum Visit {
    NotYet,
    Open,
    Closed,
}

impl Plugins {
    pub(crate) fn build(specs: Vec<PluginSpec>) -> Result<Self, Fault> {
        if specs.len() > MAX_PLUGINS {
            return Err(Fault::new("plugins", format!("there may be at most {MAX_PLUGINS}")));
        }
        let mut plugins = Self::default();
        specs.into_iter().try_for_each(|spec| plugins.declare(spec))?;
        let links: Vec<_> = plugins.all.iter().flat_map(|declared| declared.links.clone()).collect();
        links.iter().try_for_each(|link| plugins.named(&link.path, &link.name).map(drop))?;
        let mut visits = vec![Visit::NotYet; plugins.all.len()];
        (0..visits.len()).try_for_each(|position| plugins.refuse_cycles(position, &mut visits, &mut Vec::new()))?;
        for Link { path, name, kind } in &links {
            plugins.get(path, name, &kind.to_string(), |plugin| plugin.kind().filter(|own| own == kind))?;
        }
        Ok(plugins)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Declared> {
        self.all.iter()
    }

    /// The first that `pick` has a use for.
    pub(crate) fn find<T>(&self, pick: impl Fn(&Plugin) -> Option<T>) -> Option<T> {
        self.all.iter().find_map(|declared| pick(&declared.plugin))
    }

    /// `path` is the place of the reference.
    pub(crate) fn named(&mut self, path: &str, name: &str) -> Result<&Declared, Fault> {
        if !self.positions.contains_key(name) {
            let is_implicit = IMPLICIT.contains(&name) || NOT_BUILT.contains(&name) || Parser::of_type(name).is_some();
            if !is_implicit {
                return Err(Fault::new(path, format!("no plugin is named `{name}`")));
            }
            let spec = PluginSpec { r#type: name.to_owned(), ..PluginSpec::default() };
            self.declare(spec).map_err(|_| not_built(path, name))?;
        }
        Ok(&self.all[self.positions[name]])
    }

    /// `wanted` says in words what `pick` has a use for.
    pub(crate) fn get<T>(
        &mut self,
        path: &str,
        name: &str,
        wanted: &str,
        pick: impl Fn(&Plugin) -> Option<T>,
    ) -> Result<T, Fault> {
        let Declared { spec, plugin, .. } = self.named(path, name)?;
        pick(plugin).ok_or_else(|| Fault::new(path, format!("`{name}` is a {}, not {wanted}", spec.r#type)))
    }

    /// The name and contents of the first that `pick` has a use for. If there is none, one of `type` is declared.
    pub(crate) fn ensure<T>(
        &mut self,
        r#type: &str,
        pick: impl Fn(&Plugin) -> Option<T>,
    ) -> Result<(String, T), Fault> {
        loop {
            if let Some(found) = self.all.iter().find_map(|one| Some((one.spec.name.clone(), pick(&one.plugin)?))) {
                return Ok(found);
            }
            self.declare(PluginSpec { r#type: r#type.to_owned(), ..PluginSpec::default() })?;
        }
    }

    /// The one that `pick` has a use for. A picker keeps one index and one count of load, so two would disagree.
    pub(crate) fn only<T>(&self, pick: impl Fn(&Plugin) -> Option<T>) -> Result<Option<T>, Fault> {
        let mut found = self.all.iter().enumerate().filter_map(|(position, one)| Some((position, pick(&one.plugin)?)));
        let first = found.next();
        match first.as_ref().zip(found.next()) {
            Some((&(first, _), (second, _))) => {
                let [first, name] = [first, second].map(|position| &self.all[position].spec.name);
                Err(Fault::new(format!("plugins[{second}]"), format!("`{name}` does the job of `{first}`; keep one")))
            }
            None => Ok(first.map(|(_, value)| value)),
        }
    }

    pub(crate) fn experimental(&self) -> Vec<&'static str> {
        EXPERIMENTAL.into_iter().filter(|r#type| self.all.iter().any(|one| one.spec.r#type == *r#type)).collect()
    }

    pub(crate) fn unused(&self) -> Vec<String> {
        self.all.iter().flat_map(|declared| declared.unused.clone()).collect()
    }

    pub(crate) fn into_specs(self) -> Vec<PluginSpec> {
        self.all.into_iter().map(|declared| declared.spec).collect()
    }

    fn declare(&mut self, mut spec: PluginSpec) -> Result<(), Fault> {
        let path = format!("plugins[{}]", self.all.len());
        if spec.name.is_empty() {
            spec.name.clone_from(&spec.r#type);
        }
        let mut given = Parameters::new(format!("{path}.parameters"), spec.parameters.clone());
        let plugin = catalog::build(&spec.r#type, &mut given)?.ok_or_else(|| match spec.r#type.as_str() {
            known if NOT_BUILT.contains(&known) => not_built(&format!("{path}.type"), known),
            unknown => Fault::new(format!("{path}.type"), format!("unknown plugin type `{unknown}`")),
        })?;
        if self.positions.insert(spec.name.clone(), self.all.len()).is_some() {
            return Err(Fault::new(format!("{path}.name"), format!("duplicate plugin name `{}`", spec.name)));
        }
        self.all.push(Declared { spec, plugin, links: given.links, unused: given.unused });
        Ok(())
    }

    /// `trail` is the names that lead here.
    fn refuse_cycles<'a>(
        &'a self,
        position: usize,
        visits: &mut [Visit],
        trail: &mut Vec<&'a str>,
    ) -> Result<(), Fault> {
        if visits[position] == Visit::Closed {
            return Ok(());
        }
        visits[position] = Visit::Open;
        trail.push(&self.all[position].spec.name);
        for Link { path, name, .. } in &self.all[position].links {
            if visits[self.positions[name]] == Visit::Open {
                let start = trail.iter().position(|earlier| earlier == name).unwrap_or(0);
                return Err(Fault::new(path, format!("a cycle: {} -> {name}", trail[start..].join(" -> "))));
            }
            self.refuse_cycles(self.positions[name], visits, trail)?;
        }
        trail.pop();
        visits[position] = Visit::Closed;
        Ok(())
    }
}

fn not_built(path: &str, r#type: &str) -> Fault {
    Fault::new(path, format!("llm-d's plugin `{type}` is not built into kvloom"))
}
