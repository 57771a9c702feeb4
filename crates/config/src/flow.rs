//! Puts the saturation detector and flow control together.

use std::collections::BTreeMap;

use kvloom_route::{Band, FlowControl, Limits, SchedulerConfig};

use crate::Fault;
use crate::document::{BandSpec, Document, Reference};
use crate::plugin::variant;
use crate::plugins::Plugins;
use crate::units::{Quantity, Time};

/// The section is checked even when its gate is off.
pub(crate) fn compile(
    document: &mut Document,
    plugins: &mut Plugins,
    scheduler: &mut SchedulerConfig,
) -> Result<(), Fault> {
    let is_on = document.has_flow_control()?;
    let spec = &mut document.flow_control;
    let detector = spec.saturation_detector.get_or_insert_with(|| Reference::to("utilization-detector"));
    let path = detector.place("flowControl.saturationDetector");
    scheduler.detector = Some(plugins.get(&path, &detector.plugin_ref, "a saturation detector", variant!(Detector))?);

    let mut base = Band::default();
    base.ttl = spec.ttl.map_or(base.ttl, Time::limit);
    let mut read = |path: &str, spec: Option<&BandSpec>| spec.map(|spec| band(path, spec, base, plugins)).transpose();
    let default_band = read("flowControl.defaultPriorityBand", spec.default_priority_band.as_ref())?.unwrap_or(base);
    let negative = read("flowControl.defaultNegativePriorityBand", spec.default_negative_priority_band.as_ref())?;
    let mut bands = BTreeMap::new();
    for (position, listed) in spec.priority_bands.iter().enumerate() {
        let (path, priority) = (format!("flowControl.priorityBands[{position}]"), listed.priority.unwrap_or(0));
        if bands.insert(priority.into(), band(&path, listed, base, plugins)?).is_some() {
            return Err(Fault::new(format!("{path}.priority"), format!("duplicate priority {priority}")));
        }
    }
    let ceiling = spec.usage_limit_policy_plugin_ref.as_deref().unwrap_or("static-usage-limit-policy");
    let ceiling =
        plugins.get("flowControl.usageLimitPolicyPluginRef", ceiling, "a usage limit policy", variant!(Ceiling))?;
    scheduler.flow_control = is_on.then(|| FlowControl {
        limits: limits(spec.max_requests, spec.max_bytes, Limits::default()),
        bands,
        default_band,
        default_negative_band: negative.unwrap_or(default_band),
        empty_pool_ttl: spec.empty_pool_ttl.map(Time::limit),
        ceiling,
        evicts: spec.enable_eviction == Some(true),
    });
    Ok(())
}

fn band(path: &str, spec: &BandSpec, mut band: Band, plugins: &mut Plugins) -> Result<Band, Fault> {
    if let Some(name) = &spec.fairness_policy_ref {
        band.fairness =
            plugins.get(&format!("{path}.fairnessPolicyRef"), name, "a fairness policy", variant!(Fairness))?;
    }
    if let Some(name) = &spec.ordering_policy_ref {
        band.order = plugins.get(&format!("{path}.orderingPolicyRef"), name, "an ordering policy", variant!(Order))?;
    }
    let limits = limits(spec.max_requests, spec.max_bytes, band.limits);
    Ok(Band { limits, ttl: spec.ttl.map_or(band.ttl, Time::limit), ..band })
}

/// Zero asks for the default.
fn limits(requests: Option<Quantity>, bytes: Option<Quantity>, default: Limits) -> Limits {
    let or =
        |given: Option<Quantity>, default| given.map(|given| given.0).filter(|&given| given > 0).unwrap_or(default);
    Limits { requests: or(requests, default.requests), bytes: or(bytes, default.bytes) }
}
