//! Following a compiled grammar token by token, within a request's budget of memory and work.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use llguidance::earley::Parser;
use llguidance::toktrie::SimpleVob;
use llguidance::{Matcher, TokenParser};

use super::canonical::Canonical;
use super::mask::Mask;
use super::memory::{Pool, Reservation};
use super::message::cause;
use crate::PromptError;

/// Work is counted in Earley items and the lexer's fuel, of which a core does about 15,000 in a millisecond. A request
/// starts with some, and each token earns more, far above what an ordinary schema spends.
const STARTING_WORK: u64 = 100_000_000;
const WORK_PER_TOKEN: u64 = 20_000;
/// A new item is compared with all in its row, and this many comparisons cost as much as making it.
const COMPARISONS_PER_ITEM: usize = 64;
const ITEM_BYTES: usize = 8;
/// What a compiled grammar takes, as a multiple of what its lexer reports at the start. The library keeps three copies
/// of the lexer's expressions, and the rules beside them.
const COMPILED_FACTOR: usize = 6;

/// What the replies to one request have in common.
struct Budget {
    /// Only tells the size of the lexer, which all replies share and fill.
    lexer: Parser,
    /// The memory outside the lexer: the rules, and the replies' items.
    other_bytes: usize,
    reservation: Reservation,
    work_allowed: u64,
    parser_work: u64,
}

impl Budget {
    fn check(&mut self) -> Result<(), PromptError> {
        let lexer = self.lexer.lexer_stats();
        self.reservation.resize(lexer.num_bytes + self.other_bytes)?;
        if self.parser_work + lexer.total_fuel_spent as u64 > self.work_allowed {
            return Err(PromptError::Grammar("it takes too much work for each token".into()));
        }
        Ok(())
    }
}

/// Where one reply stands in its grammar.
pub struct Guide {
    matcher: Matcher,
    budget: Arc<Mutex<Budget>>,
    /// An estimate of the items that this reply keeps.
    item_bytes: usize,
    allowed: Mask,
    /// Present while the reply is held to the tokenizer's own tokens.
    canonical: Option<Canonical>,
}

impl Guide {
    pub(super) fn new(
        parser: TokenParser,
        pool: &Arc<Pool>,
        canonical: Option<Canonical>,
    ) -> Result<Guide, PromptError> {
        let budget = Budget {
            other_bytes: COMPILED_FACTOR * parser.parser.lexer_stats().num_bytes,
            lexer: parser.parser.clone(),
            reservation: Reservation::new(pool),
            work_allowed: STARTING_WORK,
            parser_work: 0,
        };
        let (matcher, budget) = (Matcher::new(Ok(parser)), Arc::new(budget.into()));
        let mut guide = Guide { matcher, budget, item_bytes: 0, allowed: Mask::default(), canonical };
        // A grammar that nothing fits fails only here.
        guide.mask()?;
        Ok(guide)
    }

    /// For another reply to the same request. The two share the compiled grammar, its lock and its budget.
    pub fn fork(&self) -> Guide {
        let (matcher, budget, canonical) = (self.matcher.clone(), self.budget.clone(), self.canonical.clone());
        Guide { matcher, budget, item_bytes: 0, allowed: Mask::default(), canonical }
    }

    /// Whether only an end token can follow.
    pub fn is_complete(&self) -> bool {
        self.matcher.is_stopped()
    }

    /// Rules out the tokens that cannot come next. Fails if the grammar takes too much work or memory.
    pub fn restrict(&mut self, logits: &mut [f32]) -> Result<(), PromptError> {
        self.next_tokens().map(|mask| mask.apply(logits))
    }

    pub(crate) fn next_tokens(&mut self) -> Result<&Mask, PromptError> {
        self.allowed = Mask(self.mask()?.as_slice().to_vec());
        Ok(&self.allowed)
    }

    /// Whether the last [`Self::next_tokens`] had `token`.
    pub(crate) fn allows(&self, token: u32) -> bool {
        self.allowed.has(token)
    }

    /// The token to take in place of `drawn`, which the grammar allows. Only a grammar of calls ever names another.
    pub fn amend(&mut self, drawn: u32, logits: &[f32]) -> u32 {
        let chosen =
            self.canonical.as_ref().and_then(|canonical| canonical.choose(&self.matcher, drawn, logits, &self.allowed));
        // The cache cannot serve what follows a token that will not come back.
        self.canonical.take_if(|_| chosen.is_none());
        chosen.unwrap_or(drawn)
    }

    /// A failure shows in the next [`Self::restrict`].
    pub fn accept(&mut self, token: u32) {
        _ = self.matcher.consume_token(token);
        self.canonical.iter_mut().for_each(|canonical| canonical.push(token));
    }

    fn mask(&mut self) -> Result<SimpleVob, PromptError> {
        let mask = self.matcher.compute_mask_or_eos().map_err(|error| PromptError::Grammar(cause(error)))?;
        let step = self.matcher.last_step_stats().cloned().unwrap_or_default();
        // Of the rows that a mask tries, the token that is chosen keeps about one.
        let row_items = step.all_items / step.rows.max(1);
        let kept_bytes = ITEM_BYTES * row_items;
        self.item_bytes += kept_bytes;
        let mut budget = self.budget();
        budget.other_bytes += kept_bytes;
        budget.parser_work += (step.all_items * (1 + row_items / COMPARISONS_PER_ITEM)) as u64;
        budget.work_allowed += WORK_PER_TOKEN;
        budget.check().map(|()| mask)
    }

    fn budget(&self) -> MutexGuard<'_, Budget> {
        self.budget.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Guide {
    fn drop(&mut self) {
        self.budget().other_bytes -= self.item_bytes;
    }
}
