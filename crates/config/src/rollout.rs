//! Reads the rollout screener from its parameters, in either of llm-d's two forms.

use http::HeaderName;
use kvloom_route::profiles::{GatingMode, HeaderSelector, RevisionGating, RolloutScreener};
use serde::Deserialize;

use crate::Fault;
use crate::parameters::Parameters;

const SCOPE: &str = "scope.labelSelector";
const MODE: &str = "revisionGating.mode";
const ROLES: &str = "revisionGating.requiredRoles";
const HEADER: &str = "revisionGating.revisionHeaderName";
const SELECTORS: &str = "headerSelectors";

/// An entry of the older form's `headerSelectors`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Listed {
    #[serde(default, rename = "name")]
    _name: String,
    header_name: String,
    label_key: String,
    mode: ListedMode,
}

#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum ListedMode {
    Strict,
    Prefer,
}

pub(crate) fn read(given: &mut Parameters) -> Result<RolloutScreener, Fault> {
    given.ignore("revisionGating.affinity revisionGating.disableCoordination");
    let scope = given.given::<String>(SCOPE)?.filter(|scope| !scope.trim().is_empty());
    let scope = scope.ok_or_else(|| given.fault(SCOPE, "it is required"))?;
    let gating = gating(given)?;
    let listed: Option<Vec<Listed>> = given.take(SELECTORS)?;
    let header = given.given(HEADER)?.or_else(|| listed.is_none().then(|| RolloutScreener::REVISION_HEADER.to_owned()));
    let own = header.map(|header| (HEADER, header, gating.revision_label.clone(), true));
    let listed = listed.into_iter().flatten();
    let listed = listed.map(|one| (SELECTORS, one.header_name, one.label_key, one.mode == ListedMode::Strict));
    let selector = |(key, header, label, is_strict): (_, String, _, _)| match HeaderName::try_from(&header) {
        Ok(name) => Ok(HeaderSelector { header: name.to_string(), label, is_strict }),
        Err(_) => Err(given.fault(key, format!("{header:?} is no header's name"))),
    };
    let selectors = own.into_iter().chain(listed).map(selector).collect::<Result<_, _>>()?;
    given.done(RolloutScreener { scope, gating, selectors })
}

fn gating(given: &mut Parameters) -> Result<RevisionGating, Fault> {
    let mode = given.take(MODE)?.ok_or_else(|| given.fault(MODE, "it is required: sum, max-role or disabled"))?;
    let required_roles: Vec<String> =
        given.take(ROLES)?.or(given.take("revisionGating.requireRoles.values")?).unwrap_or_default();
    if required_roles.is_empty() && mode != GatingMode::Disabled {
        return Err(given.fault(ROLES, "it must list a role, unless the mode is disabled"));
    }
    if (1..required_roles.len()).any(|at| required_roles[..at].contains(&required_roles[at])) {
        return Err(given.fault(ROLES, "it lists a role twice"));
    }
    let mut label = |name| {
        let key = given.given(&format!("revisionGating.{name}LabelKey"))?;
        Ok::<_, Fault>(key.unwrap_or_else(|| format!("disaggregatedset.x-k8s.io/{name}")))
    };
    Ok(RevisionGating { mode, required_roles, revision_label: label("revision")?, role_label: label("role")? })
}
