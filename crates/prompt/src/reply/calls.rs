//! Turns the markup of calls into deltas, as it is written.

use std::sync::Arc;

use kvloom_api::{CallDelta, Tools};

use crate::calls::{Cursor, Dialect, PartialCall, Stop};

/// Markup is read again from its start whenever it has grown by this share, which keeps the time linear.
const GROWTH: usize = 256;

#[derive(Clone)]
pub(super) struct Calls {
    dialect: &'static Dialect,
    tools: Arc<Tools>,
    /// How many calls came before the current markup.
    earlier: usize,
    /// For each call that the current markup has named, the bytes of its arguments that have been sent.
    sent: Vec<usize>,
    /// The length of the current markup when it was last read.
    read_bytes: usize,
}

pub(super) enum Verdict {
    /// More text is needed.
    Pending,
    /// The markup is text after all. None of it has been sent.
    Text,
    /// The markup ended this many bytes before the end of the text.
    Ended(usize),
}

impl Calls {
    pub(super) fn new(dialect: &'static Dialect, tools: &Tools) -> Calls {
        Calls { dialect, tools: Arc::new(tools.clone()), earlier: 0, sent: Vec::new(), read_bytes: 0 }
    }

    /// Whether the reply must make a call, or has made one.
    pub(super) fn are_likely(&self) -> bool {
        self.tools.required || self.earlier > 0
    }

    /// Adds what is new in `markup` to `deltas`. Until it gives a verdict, each `markup` must extend the one before.
    pub(super) fn read(&mut self, markup: &str, is_whole: bool, deltas: &mut Vec<CallDelta>) -> Verdict {
        let close = self.dialect.close;
        let is_closed = is_whole || !close.is_empty() && markup.trim_end().ends_with(close);
        if !is_closed && markup.len() < self.read_bytes + markup.len() / GROWTH {
            return Verdict::Pending;
        }
        let (mut cursor, mut calls) = (Cursor::new(markup, false), Vec::new());
        let outcome = self.dialect.read(&mut cursor, &self.tools, &mut calls);
        let is_evident = self.tools.required
            || calls.iter().any(|call| call.is_evident || !call.name.is_empty())
            || self
                .dialect
                .openings()
                .any(|open| markup.starts_with(open) || markup.len() > 1 && open.starts_with(markup));
        calls.retain(|call| !call.name.is_empty());
        let verdict = match (outcome, calls.last_mut()) {
            (Ok(()), _) => Verdict::Ended(cursor.rest.len()),
            (Err(Stop::Invalid), None) => Verdict::Text,
            (Err(Stop::Invalid), Some(last)) => pass_botched(&mut cursor, close, last, is_whole),
            (Err(Stop::Incomplete), _) if !is_whole => Verdict::Pending,
            (Err(Stop::Incomplete), _) if is_evident => Verdict::Ended(0),
            (Err(Stop::Incomplete), _) => Verdict::Text,
        };
        self.send(calls, deltas);
        self.read_bytes = markup.len();
        if !matches!(verdict, Verdict::Pending) {
            self.earlier += std::mem::take(&mut self.sent).len();
            self.read_bytes = 0;
        }
        verdict
    }

    fn send(&mut self, calls: Vec<PartialCall>, deltas: &mut Vec<CallDelta>) {
        for (place, call) in calls.into_iter().enumerate() {
            let (index, is_new) = (self.earlier + place, place == self.sent.len());
            self.sent.resize(self.sent.len().max(place + 1), 0);
            let sent = std::mem::replace(&mut self.sent[place], call.arguments.len());
            let arguments = call.arguments.get(sent..).unwrap_or_default().to_owned();
            if (is_new || !arguments.is_empty()) && (index == 0 || self.tools.parallel) {
                deltas.push(CallDelta { index, name: is_new.then_some(call.name), arguments });
            }
        }
    }
}

/// A call that goes wrong after its name has been sent cannot become text. What the model wrote in place of the rest of
/// its arguments goes to the client as it is, so that the client can tell the model.
fn pass_botched(cursor: &mut Cursor, close: &str, call: &mut PartialCall, is_whole: bool) -> Verdict {
    if !call.is_whole {
        call.arguments += if close.is_empty() { cursor.rest } else { cursor.before(close) }.trim_end();
    }
    match cursor.rest.split_once(close).filter(|_| !close.is_empty()) {
        Some((_, after)) => Verdict::Ended(after.len()),
        None if is_whole => Verdict::Ended(0),
        None => Verdict::Pending,
    }
}
