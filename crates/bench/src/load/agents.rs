//! Agents against a real server, until their time is up.

use std::sync::Arc;

use kvloom_route::Seconds;

use super::{Answer, Load, Outcome};
use crate::client::Refusal;
use crate::workload::{Agents, RETRY_PAUSE, Session, Turn};

/// What became of one agent's requests.
#[derive(Default)]
pub(super) struct History {
    /// The requests that ended within the measured time.
    pub outcomes: Vec<Outcome>,
    /// When its unfinished request was due, and the reply so far.
    current: Option<(Seconds, Answer)>,
}

impl History {
    /// When its last request was due, if that has had no token.
    pub(super) fn waiting_since(&self) -> Option<Seconds> {
        self.current.as_ref().filter(|(_, answer)| answer.times.is_empty()).map(|&(due, _)| due)
    }
}

impl Load {
    pub(super) async fn run_agent(self: Arc<Self>, agents: Arc<Agents>, first: Session) -> History {
        let mut history = History::default();
        tokio::select! {
            () = self.work(&agents, first, &mut history) => {}
            () = self.wait_until(agents.window.end) => {}
        }
        history
    }

    /// Never ends.
    async fn work(&self, agents: &Agents, mut session: Session, history: &mut History) {
        let mut due = session.start;
        loop {
            for turn in &session.turns[session.first_turn..] {
                due = agents.due(&session, due + turn.pause);
                self.wait_until(due).await;
                let (_, answer) = history.current.insert((due, Answer::default()));
                let outcome = self.insist(&session, turn, answer).await.map(|()| self.served(due, answer));
                history.current = None;
                due = self.now() + if outcome.is_ok() { 0.0 } else { RETRY_PAUSE };
                history.outcomes.extend((self.now() >= agents.window.start).then_some(outcome));
                self.progress.set_position(self.now() as u64);
            }
            session = agents.after(&session);
        }
    }

    /// Sends a request again for as long as the server says that it is busy.
    async fn insist(&self, session: &Session, turn: &Turn, answer: &mut Answer) -> anyhow::Result<()> {
        loop {
            let salt = self.salt ^ session.salt;
            match self.sender.ask_into(answer, &turn.prompt, salt, session.conversation, turn.output).await {
                Err(error) if error.downcast_ref().is_some_and(Refusal::is_busy) => {
                    self.wait_until(self.now() + RETRY_PAUSE).await;
                }
                outcome => return outcome,
            }
        }
    }
}
