//! The rollout screener, and the other plugins that tie a coordinator's legs together.

use kvloom_config::PickerConfig;
use kvloom_route::{Decision, Labels, Rejection, Role, RoutingRequest};

use crate::{HEAD, Pool, only_on, prompt, with_header};

const REVISION: &str = "x-llm-d-disagg-revision";
const SPLIT: &str = "
- type: decode-filter
- type: prefill-filter
- type: always-disagg-pd-decider
- {type: disagg-profile-handler, parameters: {deciders: {prefill: always-disagg-pd-decider}}}
schedulingProfiles:
- {name: decode, plugins: [pluginRef: decode-filter]}
- {name: prefill, plugins: [pluginRef: prefill-filter]}";

fn screener(parameters: &str) -> String {
    format!(
        "plugins:\n- {{type: disaggregatedset-rollout-screener, parameters: {{scope: {{labelSelector: a=b}}, {parameters}}}}}"
    )
}

fn gating(mode: &str) -> String {
    format!("revisionGating: {{mode: {mode}, requiredRoles: [prefill, decode]}}")
}

/// A pool, and the revision of each pod.
struct Rollout(Pool, Vec<&'static str>);

impl Rollout {
    /// Each revision has its numbers of prefill and decode pods.
    fn new(parameters: &str, revisions: &[(&'static str, usize, usize)]) -> Self {
        let (mut rollout, mut census) = (Self(Pool::new(&(screener(parameters) + SPLIT), &[]), vec![]), vec![]);
        for &(revision, prefill, decode) in revisions {
            for role in [vec!["prefill"; prefill], vec!["decode"; decode]].concat() {
                let labels = [("revision", revision), ("role", role)]
                    .map(|(key, value)| (format!("disaggregatedset.x-k8s.io/{key}"), value.to_owned()));
                rollout.0.add(&format!("{role} {}={revision} slice=s{}", labels[0].0, census.len()));
                rollout.1.push(revision);
                census.push(Labels::from(labels));
            }
        }
        rollout.0.scheduler.count_revisions(&census);
        rollout
    }

    /// The revision of both legs, which must be the same.
    fn revision(&mut self, request: RoutingRequest) -> Result<&'static str, Rejection> {
        let Decision { decode, prefill, reply_headers, .. } = self.0.run(request)?;
        let revision = self.1[decode.endpoint.index()];
        assert_eq!(self.1[prefill.unwrap().endpoint.index()], revision);
        assert_eq!(reply_headers[0].1, revision);
        Ok(revision)
    }
}

#[test]
fn a_complete_revision_gets_its_share_and_both_legs() {
    for (mode, share) in [("max-role", 0.9), ("sum", 11.0 / 13.0)] {
        let mut rollout = Rollout::new(&gating(mode), &[("old", 2, 9), ("new", 1, 1), ("partial", 0, 30)]);
        let shares = Vec::from_iter(rollout.0.scheduler.revision_shares().map(|(_, share)| (share * 1e6).round()));
        assert_eq!(shares, [1.0 - share, share, 0.0].map(|share: f64| (share * 1e6).round()), "{mode}");
        let drawn = Vec::from_iter((0..3000).map(|_| rollout.revision(prompt([])).unwrap()));
        let old = drawn.iter().filter(|&&revision| revision == "old").count() as f64 / 3000.0;
        assert!((old - share).abs() < 0.02 && !drawn.contains(&"partial"), "{mode}: {old}");
    }
}

#[test]
fn of_two_equally_large_roles_the_first_listed_weighs() {
    let rollout = Rollout::new(&gating("max-role"), &[("a", 3, 1), ("b", 1, 3)]);
    assert_eq!(Vec::from_iter(rollout.0.scheduler.revision_shares()), [("a", 0.75), ("b", 0.25)]);
}

#[test]
fn a_request_that_names_a_revision_gets_it_or_nothing() {
    let mut rollout = Rollout::new(&gating("sum"), &[("old", 9, 9), ("new", 1, 1), ("partial", 0, 1)]);
    let outcomes = ["new", "partial", "gone"].map(|revision| rollout.revision(with_header(REVISION, revision)));
    assert_eq!(outcomes, [Ok("new"), Err(Rejection::NoEndpoint), Err(Rejection::NoEndpoint)]);
    let mut incomplete = Rollout::new(&gating("sum"), &[("old", 1, 0), ("new", 0, 1)]);
    assert_eq!(incomplete.revision(prompt([])), Err(Rejection::NoEndpoint));
    let mut ungated = Rollout::new("revisionGating: {mode: disabled}", &[("old", 9, 9), ("new", 1, 1)]);
    assert_eq!(ungated.revision(with_header(REVISION, "new")), Ok("new"));
}

#[test]
fn replicas_give_the_legs_of_one_decision_one_revision() {
    let mut replicas = [(); 2].map(|()| Rollout::new(&gating("sum"), &[("old", 1, 1), ("new", 1, 1)]));
    replicas[1].revision(prompt([])).unwrap();
    let [first, second] = replicas.map(|mut replica| {
        let leg = |id: u32| with_header("x-llm-d-revision-decision-id", &id.to_string());
        Vec::from_iter((0..40).map(|id| replica.revision(leg(id)).unwrap()))
    });
    assert!(first == second && first.contains(&"old") && first.contains(&"new"));
}

#[test]
fn a_prefill_leg_that_is_tried_again_stays_in_its_revision() {
    let Rollout(mut pool, revisions) = Rollout::new(&gating("sum"), &[("old", 2, 1), ("new", 2, 1)]);
    for _ in 0..20 {
        let (id, outcome) = pool.start(prompt([]));
        let failed = outcome.unwrap().prefill.unwrap().endpoint;
        pool.scheduler.retry(0.0, id, Role::Prefill, &[failed]);
        let second = pool.outcomes().remove(0).1.unwrap().prefill.unwrap().endpoint;
        assert!(second != failed && revisions[second.index()] == revisions[failed.index()]);
        pool.finish(id);
    }
}

#[test]
fn the_older_form_names_its_headers_in_a_list() {
    let parameters = "revisionGating: {mode: sum, requireRoles: {values: [prefill, decode]}}, headerSelectors: [
      {name: r, headerName: X-Revision, labelKey: disaggregatedset.x-k8s.io/revision, mode: strict},
      {name: s, headerName: x-slice, labelKey: slice, mode: prefer}]";
    let mut rollout = Rollout::new(parameters, &[("old", 9, 9), ("new", 1, 1)]);
    let headers = vec![("x-revision".into(), "new".into()), ("x-slice".into(), "s0".into())];
    let stamped = rollout.0.run(RoutingRequest { headers, ..prompt([]) }).unwrap().reply_headers;
    assert_eq!(stamped, [("x-revision".into(), "new".into()), ("x-slice".into(), "s19".into())]);
}

#[test]
fn a_screener_that_could_not_work_is_refused() {
    for (config, message) in [
        (screener("revisionGating: {}"), "revisionGating.mode: it is required"),
        (screener("revisionGating: {mode: sum}"), "it must list a role"),
        (screener("revisionGating: {mode: sum, requiredRoles: [a, a]}"), "a role twice"),
        (screener("revisionGating: {mode: disabled, revisionHeaderName: a b}"), "is no header's name"),
        (screener(&gating("sum")).replace("a=b", "''"), "scope.labelSelector: it is required"),
        (screener(&gating("sum")) + "\n- type: kvloom-profile-handler", "needs scheduling profiles"),
    ] {
        let fault = PickerConfig::compile(&format!("{HEAD}{config}")).unwrap_err().to_string();
        assert!(fault.contains(message), "{fault}");
    }
}

const BY_STAGE: &str = "
schedulingProfiles:
- {name: decode, plugins: [pluginRef: decode-filter]}
- {name: prefill, plugins: [pluginRef: prefill-filter]}
plugins:
- type: decode-filter
- type: prefill-filter
";

#[test]
fn either_name_of_the_stages_header_chooses_the_profile() {
    for (parameters, picks) in
        [("", [1, 1, 0]), ("headerName: EPP-Profile", [1, 1, 0]), ("headerName: x-own", [0, 0, 1])]
    {
        let config = format!("{BY_STAGE}- {{type: header-profile-handler, parameters: {{{parameters}}}}}");
        let mut pool = Pool::new(&config, &["decode", "prefill"]);
        assert_eq!(
            ["x-llm-d-epp-profile", "epp-profile", "x-own"].map(|name| pool.pick(with_header(name, "prefill"))),
            picks
        );
    }
}

#[test]
fn a_decider_says_which_tries_at_decode_are_too_cold() {
    let plugins =
        "- type: header-profile-handler\n- {type: prefix-based-pd-decider, parameters: {nonCachedTokens: 256}}";
    let mut pool = Pool::new(&format!("{BY_STAGE}{plugins}"), &["decode"]);
    pool.run(prompt(0..128)).unwrap();
    let mut is_served = |tokens| pool.run(RoutingRequest { only_if_cached: true, ..prompt(tokens) }).is_ok();
    assert_eq!([0..1000, 5000..5100, 0..300].map(&mut is_served), [false, true, true]);
}

#[test]
fn the_label_scorer_tells_the_next_leg_which_label_served() {
    for (more, expected) in [("", vec![("x-slice".into(), "b".into())]), ("stampResponseHeader: false", vec![])] {
        let scorer =
            format!("type: header-label-affinity-scorer, parameters: {{headerName: x-slice, labelKey: slice, {more}}}");
        let mut pool = Pool::new(&format!("plugins: [{{{scorer}}}]"), &["slice=a", "slice=b"]);
        assert_eq!(pool.run(only_on(1, prompt([]))).unwrap().reply_headers, expected);
    }
}
