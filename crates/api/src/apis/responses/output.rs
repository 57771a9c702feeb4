//! Sorts the stretches of a choice into a response's items.

use serde_json::Value;

use super::items::{Event, Item, Kind};
use crate::request::tools::Spellings;
use crate::{Finish, Header, Output, Scored};

#[derive(Default)]
pub(super) struct Items {
    pub(super) with_logprobs: bool,
    /// The last is open until the choice has finished.
    items: Vec<Item>,
    /// Those of tokens that no message has taken yet.
    scores: Vec<Scored>,
}

impl Items {
    pub(super) fn new(with_logprobs: bool) -> Items {
        Items { with_logprobs, ..Items::default() }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    pub(super) fn whole(&self) -> Vec<Value> {
        self.items.iter().map(Item::whole).collect()
    }

    pub(super) fn push(&mut self, header: &Header, spellings: &Spellings, output: &Output) -> Vec<Event> {
        let mut events = Vec::new();
        self.scores.extend_from_slice(&output.logprobs);
        if !output.reasoning.is_empty() {
            self.turn_to(header, Kind::Reasoning, &mut events);
            events.extend(self.items.last_mut().and_then(|item| item.push(&output.reasoning, &[])));
        }
        if !output.text.is_empty() || self.items.is_empty() && output.finish.is_some() && output.has_text_item() {
            self.turn_to(header, Kind::Message, &mut events);
        }
        if let Some(message) = self.items.last_mut().filter(|item| item.kind == Kind::Message) {
            events.extend(message.push(&output.text, &std::mem::take(&mut self.scores)));
        }
        for call in &output.calls {
            if let Some(name) = &call.name {
                self.turn_to(header, Kind::Call(spellings.of(name), header.call_id(0, call.index)), &mut events);
            }
            events.extend(self.items.last_mut().and_then(|item| item.push(&call.arguments, &[])));
        }
        if let (Some(finish), Some(last)) = (&output.finish, self.items.last_mut()) {
            events.extend(last.close(*finish == Finish::Length));
        }
        events
    }

    /// Closes the open item and opens one of `kind`, unless they are the same.
    fn turn_to(&mut self, header: &Header, kind: Kind, events: &mut Vec<Event>) {
        if self.items.last().is_none_or(|item| item.kind != kind) {
            events.extend(self.items.last_mut().into_iter().flat_map(|item| item.close(false)));
            let item = Item::new(header, self.items.len(), kind, self.with_logprobs);
            events.extend(item.open());
            self.items.push(item);
        }
    }
}
