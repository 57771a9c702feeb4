//! Following a compiled grammar token by token, within a request's budget of memory and work.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use llguidance::earley::Parser;
use llguidance::toktrie::SimpleVob;
use llguidance::{Matcher, TokenParser};

use super::memory::{Pool, Reservation};
use super::message::brief;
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
}

impl Guide {
    pub(super) fn new(parser: TokenParser, pool: &Arc<Pool>) -> Result<Guide, PromptError> {
        let budget = Budget {
            other_bytes: COMPILED_FACTOR * parser.parser.lexer_stats().num_bytes,
            lexer: parser.parser.clone(),
            reservation: Reservation::new(pool),
            work_allowed: STARTING_WORK,
            parser_work: 0,
        };
        let mut guide = Guide { matcher: Matcher::new(Ok(parser)), budget: Arc::new(budget.into()), item_bytes: 0 };
        // A grammar that nothing fits fails only here.
        guide.mask()?;
        Ok(guide)
    }

    /// For another reply to the same request. The two share the compiled grammar, its lock and its budget.
    pub fn fork(&self) -> Guide {
        Guide { matcher: self.matcher.clone(), budget: self.budget.clone(), item_bytes: 0 }
    }

    /// Whether only an end token can follow.
    pub fn is_complete(&self) -> bool {
        self.matcher.is_stopped()
    }

    /// Rules out the tokens that cannot come next. Fails if the grammar takes too much work or memory.
    pub fn restrict(&mut self, logits: &mut [f32]) -> Result<(), PromptError> {
        let mask = self.mask()?;
        let words = mask.as_slice().iter().copied().chain(std::iter::repeat(0));
        for (logits, word) in logits.chunks_mut(u32::BITS as usize).zip(words) {
            match word {
                u32::MAX => {}
                0 => logits.fill(f32::NEG_INFINITY),
                _ => {
                    (0..).zip(logits).filter(|(bit, _)| word >> bit & 1 == 0).for_each(|(_, x)| *x = f32::NEG_INFINITY)
                }
            }
        }
        Ok(())
    }

    /// A failure shows in the next [`Self::restrict`].
    pub fn accept(&mut self, token: u32) {
        _ = self.matcher.consume_token(token);
    }

    fn mask(&mut self) -> Result<SimpleVob, PromptError> {
        let mask = self.matcher.compute_mask_or_eos().map_err(|error| PromptError::Grammar(brief(error)))?;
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
