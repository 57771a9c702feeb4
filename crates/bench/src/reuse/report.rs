//! The table of a comparison.

use std::fmt;
use std::time::Duration;

use kvloom_api::ReusePolicy;
use serde::Serialize;

/// One case under one policy.
pub(super) struct Trial {
    pub(super) policy: ReusePolicy,
    pub(super) right: Option<bool>,
    pub(super) exact_is_right: Option<bool>,
    /// Whether the text is that of `exact`.
    pub(super) same: bool,
    pub(super) divergence: f64,
    pub(super) repaired: f64,
    pub(super) first_token: Duration,
}

#[derive(Serialize)]
pub struct Report {
    /// `exact` is first.
    policies: Vec<Row>,
}

#[derive(Serialize)]
struct Row {
    policy: ReusePolicy,
    cases: usize,
    cases_with_answers: usize,
    correct: usize,
    /// `correct` as a share of that of `exact`, unless that is 0.
    accuracy_kept: Option<Share>,
    same_as_exact: usize,
    mean_kl: f64,
    repaired_share: f64,
    ttft_mean_s: f64,
}

#[derive(Serialize)]
struct Share {
    estimate: f64,
    /// Half the width of its 95% confidence interval.
    margin: f64,
}

impl Share {
    /// The ratio of two counts over the same cases. Its error is by the delta method, which pairs them.
    fn of(trials: &[&Trial]) -> Option<Share> {
        let pairs = || trials.iter().filter_map(|trial| Some([trial.right?, trial.exact_is_right?].map(f64::from)));
        let [own, exact] = [0, 1].map(|side| pairs().map(|pair| pair[side]).sum::<f64>());
        let squares: f64 = pairs().map(|[right, exact_is_right]| (right - own / exact * exact_is_right).powi(2)).sum();
        (exact > 0.0).then(|| Share { estimate: own / exact, margin: 1.96 * squares.sqrt() / exact })
    }
}

impl Report {
    pub(super) fn new(policies: &[ReusePolicy], trials: &[Trial]) -> Report {
        let row = |&policy: &ReusePolicy| {
            let own = || trials.iter().filter(move |trial| trial.policy == policy);
            let mean = |of: fn(&Trial) -> f64| own().map(of).sum::<f64>() / own().count() as f64;
            Row {
                policy,
                cases: own().count(),
                cases_with_answers: own().filter(|trial| trial.right.is_some()).count(),
                correct: own().filter(|trial| trial.right == Some(true)).count(),
                accuracy_kept: Share::of(&Vec::from_iter(own())),
                same_as_exact: own().filter(|trial| trial.same).count(),
                mean_kl: mean(|trial| trial.divergence),
                repaired_share: mean(|trial| trial.repaired),
                ttft_mean_s: mean(|trial| trial.first_token.as_secs_f64()),
            }
        };
        Report { policies: policies.iter().map(row).collect() }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "policy        correct  same reply  mean KL  repaired  first token  speed-up  accuracy kept")?;
        for row in &self.policies {
            writeln!(
                f,
                "{:12}{:>9}{:>12}{:9.3}{:9.0}%{:11.3} s{:9.1}x{:>15}",
                row.policy.name(),
                format!("{}/{}", row.correct, row.cases_with_answers),
                format!("{}/{}", row.same_as_exact, row.cases),
                row.mean_kl,
                100.0 * row.repaired_share,
                row.ttft_mean_s,
                self.policies[0].ttft_mean_s / row.ttft_mean_s,
                row.accuracy_kept.as_ref().map_or(String::new(), |kept| format!(
                    "{:.0}% ± {:.0}",
                    100.0 * kept.estimate,
                    100.0 * kept.margin
                )),
            )?;
        }
        Ok(())
    }
}
