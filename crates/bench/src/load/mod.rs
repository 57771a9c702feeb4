//! The load generator. A request is timed from when it was due, so a late send counts against the server.

mod agents;
mod sender;
mod text;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use indicatif::ProgressBar;
use kvloom_route::Seconds;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use self::agents::History;
pub(crate) use self::sender::Answer;
pub use self::sender::{Api, Sender};
use crate::progress;
use crate::run::{Run, Served};
use crate::workload::{Session, Workload};

/// A request that was answered, with the worker that its reply names.
type Outcome = anyhow::Result<(Served, Option<String>)>;

struct Load {
    sender: Sender,
    salt: u64,
    epoch: Instant,
    progress: ProgressBar,
}

/// Only runs with one seed share any text. It is an error if no request is answered.
pub async fn run(sender: &Sender, workload: &Workload, seed: Option<u64>) -> anyhow::Result<Run> {
    let progress =
        progress::bar(if workload.agents.is_some() { "seconds" } else { "requests" }.into(), workload.length());
    let salt = seed.map_or_else(fastrand::Rng::new, fastrand::Rng::with_seed).u64(..);
    let load = Arc::new(Load { sender: sender.clone(), salt, epoch: Instant::now(), progress });
    let mut run = Run { name: sender.model.clone(), ..Run::default() };
    let outcomes = match &workload.agents {
        Some(agents) => {
            let start = |first: &Session| load.clone().run_agent(agents.clone(), first.clone());
            let histories = workload.sessions.iter().map(start).collect::<JoinSet<_>>().join_all().await;
            let unserved = histories.iter().filter(|history| !history.outcomes.iter().any(Result::is_ok)).count();
            run.stop(&agents.window, histories.iter().filter_map(History::waiting_since), unserved);
            histories.into_iter().map(|history| history.outcomes).collect()
        }
        None => {
            let outcomes = load.run_sessions(workload).await?;
            run.duration = load.now();
            outcomes
        }
    };

    let mut by_worker = BTreeMap::new();
    for outcome in outcomes.into_iter().flatten() {
        match outcome {
            Ok((served, worker)) => {
                run.served.push(served);
                worker.into_iter().for_each(|worker| *by_worker.entry(worker).or_default() += 1);
            }
            Err(error) => run.fail(&format!("{error:#}")),
        }
    }
    let commonest = run
        .failures
        .iter()
        .max_by_key(|&(_, count)| count)
        .map_or("none ended in the measured time", |(cause, _)| cause);
    ensure!(!run.served.is_empty(), "no request was answered: {commonest}");
    Ok(Run { by_worker: by_worker.into_iter().collect(), ..run })
}

impl Load {
    async fn run_sessions(self: &Arc<Self>, workload: &Workload) -> anyhow::Result<Vec<Vec<Outcome>>> {
        let (mut users, mut outcomes) = (JoinSet::new(), Vec::new());
        for session in &workload.sessions {
            let start = match workload.concurrency {
                Some(most) => {
                    if users.len() >= most {
                        outcomes.extend(users.join_next().await.transpose()?);
                    }
                    self.now()
                }
                None => session.start,
            };
            self.wait_until(start).await;
            users.spawn(self.clone().converse(session.clone(), start));
        }
        outcomes.extend(users.join_all().await);
        Ok(outcomes)
    }

    async fn converse(self: Arc<Self>, session: Session, mut due: Seconds) -> Vec<Outcome> {
        let mut outcomes = Vec::new();
        for turn in session.turns.iter() {
            due += turn.pause;
            self.wait_until(due).await;
            let answer =
                self.sender.ask(&turn.prompt, self.salt ^ session.salt, session.conversation, turn.output).await;
            outcomes.push(answer.map(|answer| self.served(due, &answer)));
            self.progress.inc(1);
            due = self.now();
        }
        outcomes
    }

    fn served(&self, due: Seconds, answer: &Answer) -> (Served, Option<String>) {
        let Answer { ref times, prompt, output, cached, ref worker } = *answer;
        let [first_token, last_token] = [0, times.len() - 1].map(|at| (times[at] - self.epoch).as_secs_f64());
        (Served { due, first_token, last_token, prompt, cached, output }, worker.clone())
    }

    fn now(&self) -> Seconds {
        self.epoch.elapsed().as_secs_f64()
    }

    async fn wait_until(&self, time: Seconds) {
        let wait = time - self.now();
        if wait > 0.0 {
            sleep(Duration::try_from_secs_f64(wait).unwrap_or(Duration::MAX)).await;
        }
    }
}
