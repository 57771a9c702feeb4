//! Which conversations live where, and how many tokens that makes at each place.

use lru::LruCache;
use xxhash_rust::xxh3::{xxh3_64, xxh3_128_with_seed};

use crate::{Seconds, Tokens};

/// A hash of the name that the client gave, so that memory depends on the number of conversations alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct ConversationId(u128);

impl ConversationId {
    /// A conversation with two models needs a home for each.
    pub fn new(model: &str, name: &[u8]) -> Self {
        Self(xxh3_128_with_seed(name, xxh3_64(model.as_bytes())))
    }
}

/// A place that could take a request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AffinityCandidate {
    pub place: usize,
    /// The requests in flight there.
    pub requests: u64,
    /// How much of the prompt it holds.
    pub cached: Tokens,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Account {
    /// The lengths of its live conversations.
    pub pinned: Tokens,
    /// The parts of those that it held already when they began, such as a system prompt.
    shared: Tokens,
    /// The prompts in flight there that are not at home, or have none.
    visiting: Tokens,
}

impl Account {
    /// What its cache has to hold.
    pub(super) fn footprint(self) -> Tokens {
        self.pinned - self.shared + self.visiting
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct Binding {
    home: usize,
    length: Tokens,
    shared: Tokens,
    /// The number of its last turn among all, and [`Ledger::written`] just after it.
    turn: u64,
    mark: Tokens,
    /// When a session last made a request. Conversations age by tokens, and leave it at 0.
    seen: Seconds,
}

/// A request in flight. Give it to [`super::AffinityTable::finish`].
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct AffinityCharge(Entry);

#[derive(Clone, Copy, Debug)]
enum Entry {
    AtHome { conversation: ConversationId, turn: u64, earlier_length: Tokens },
    Visit { place: usize, tokens: Tokens },
}

/// Invariant: `live` is in order of `mark`, and each of `dormant` has been silent for longer than any of them.
#[derive(Debug)]
pub(super) struct Ledger {
    live: LruCache<ConversationId, Binding>,
    /// Silent conversations and llm-d's sessions, which keep their homes and weigh nothing.
    dormant: LruCache<ConversationId, Binding>,
    max_conversations: usize,
    accounts: Vec<Account>,
    /// The tokens written by all places. If each aged by its own, a busy place would shed its conversations fastest,
    /// look lightest and so stay busiest, while a full and idle one never shed any.
    written: Tokens,
    /// The writes that a silent conversation stays live for.
    pub horizon: Tokens,
    turns: u64,
}

impl Ledger {
    pub(super) fn new(max_conversations: usize) -> Self {
        let (live, dormant) = (LruCache::unbounded(), LruCache::unbounded());
        Self { live, dormant, max_conversations, accounts: Vec::new(), written: 0, horizon: Tokens::MAX, turns: 0 }
    }

    pub(super) fn len(&self) -> usize {
        self.live.len() + self.dormant.len()
    }

    pub(super) fn home(&self, conversation: ConversationId) -> Option<usize> {
        self.binding(conversation).map(|binding| binding.home)
    }

    pub(super) fn account(&self, place: usize) -> Account {
        self.accounts.get(place).copied().unwrap_or_default()
    }

    pub(super) fn open(
        &mut self,
        conversation: Option<ConversationId>,
        tokens: Tokens,
        seat: AffinityCandidate,
    ) -> AffinityCharge {
        let AffinityCandidate { place, cached, .. } = seat;
        self.accounts.resize(self.accounts.len().max(place + 1), Account::default());
        self.write(tokens.saturating_sub(cached));
        let known = conversation.and_then(|conversation| self.binding(conversation));
        let Some(conversation) = conversation.filter(|_| known.is_none_or(|known| known.home == place)) else {
            self.accounts[place].visiting += tokens;
            return AffinityCharge(Entry::Visit { place, tokens });
        };
        self.turns += 1;
        let shared = known.map_or(cached, |known| known.shared);
        let binding = Binding { home: place, length: tokens, shared, turn: self.turns, mark: self.written, seen: 0.0 };
        let earlier = self.live.put(conversation, binding);
        match earlier {
            Some(earlier) => self.unpin(earlier),
            None => _ = self.dormant.pop(&conversation),
        }
        self.pin(binding);
        self.trim();
        let earlier_length = earlier.map_or(0, |earlier| earlier.length);
        AffinityCharge(Entry::AtHome { conversation, turn: self.turns, earlier_length })
    }

    pub(super) fn close(&mut self, AffinityCharge(entry): AffinityCharge, output: Option<Tokens>) {
        // The last token of a reply never goes through the model, and so has no KV.
        let reply = output.map(|output| output.saturating_sub(1).min(u32::MAX.into()));
        match entry {
            Entry::Visit { place, tokens } => self.accounts[place].visiting -= tokens,
            Entry::AtHome { conversation, turn, earlier_length } => {
                if let Some(binding) = self.live.peek_mut(&conversation).filter(|binding| binding.turn == turn) {
                    let before = *binding;
                    binding.length = reply.map_or(earlier_length, |reply| before.length + reply);
                    let after = *binding;
                    self.unpin(before);
                    self.pin(after);
                }
            }
        }
        self.write(reply.unwrap_or(0));
    }

    pub(super) fn bind_session(&mut self, now: Seconds, session: ConversationId, home: usize) {
        self.dormant.put(session, Binding { home, seen: now, ..Binding::default() });
        self.trim();
    }

    pub(super) fn session(&self, session: ConversationId, since: Seconds) -> Option<usize> {
        self.dormant.peek(&session).filter(|binding| binding.seen >= since).map(|binding| binding.home)
    }

    /// Each conversation and session, the longest silent first, with its home and the time of its last binding.
    pub(super) fn bindings(&self) -> impl Iterator<Item = (ConversationId, usize, Seconds)> {
        let oldest_first = self.dormant.iter().rev().chain(self.live.iter().rev());
        oldest_first.map(|(&conversation, binding)| (conversation, binding.home, binding.seen))
    }

    pub(super) fn forget(&mut self, conversation: ConversationId) {
        self.dormant.pop(&conversation);
        self.live.pop(&conversation).inspect(|&binding| self.unpin(binding));
    }

    /// Forgets the conversation that has been silent longest, if there are too many.
    fn trim(&mut self) {
        if self.len() > self.max_conversations && self.dormant.pop_lru().is_none() {
            self.live.pop_lru().inspect(|&(_, oldest)| self.unpin(oldest));
        }
    }

    /// Takes time linear in the number of conversations.
    pub(super) fn evacuate(&mut self, place: usize) {
        for bindings in [&mut self.live, &mut self.dormant] {
            let there = bindings.iter().filter(|(_, binding)| binding.home == place).map(|(&id, _)| id);
            there.collect::<Vec<_>>().iter().for_each(|id| _ = bindings.pop(id));
        }
        if let Some(account) = self.accounts.get_mut(place) {
            (account.pinned, account.shared) = (0, 0);
        }
    }

    fn write(&mut self, tokens: Tokens) {
        self.written += tokens;
        while self.live.peek_lru().is_some_and(|(_, oldest)| self.written - oldest.mark > self.horizon)
            && let Some((conversation, binding)) = self.live.pop_lru()
        {
            self.unpin(binding);
            self.dormant.put(conversation, binding);
        }
    }

    fn binding(&self, conversation: ConversationId) -> Option<Binding> {
        self.live.peek(&conversation).or_else(|| self.dormant.peek(&conversation)).copied()
    }

    fn pin(&mut self, Binding { home, length, shared, .. }: Binding) {
        self.accounts[home].pinned += length;
        self.accounts[home].shared += shared.min(length);
    }

    fn unpin(&mut self, Binding { home, length, shared, .. }: Binding) {
        self.accounts[home].pinned -= length;
        self.accounts[home].shared -= shared.min(length);
    }
}
