//! Holds a reply to its *canonical* tokens: those that the tokenizer will give its text in the next turn's prompt.
//!
//! A grammar fixes text, which many runs of tokens can spell. A model that closes a string with `"`, where the grammar
//! goes on with `,` and the tokenizer has `",`, has written a call of which the cache can serve nothing further.

use std::sync::Arc;

use llguidance::Matcher;
use llguidance::toktrie::TokTrie;

use super::mask::Mask;
use crate::Tokenizer;

/// The last tokens that are tokenized again, and how many of them must come out the same.
const CONTEXT_TOKENS: usize = 8;
const COMPARED_TOKENS: usize = 3;
/// A search for a way on ends after this many bytes, or this many at which the grammar leaves a choice.
const LOOK_AHEAD_BYTES: usize = 12;
const LOOK_AHEAD_CHOICES: usize = 3;
/// The search gives up where a grammar forces more text than this, which it would otherwise derive for every token.
const MOST_FORCED_BYTES: usize = 1024;
/// The most places in the grammar that are visited for one candidate, and for all the candidates for one token.
const MOST_VISITS_EACH: usize = 32;
const MOST_VISITS: usize = 512;
/// In free text, one of these nearly always leaves the token before it as it is.
const FIRST_TRIES: [u8; 4] = *b"1a \n";
/// A token that spells other text is taken only if its logit is within this of the drawn one's: 1/50 as likely.
const MOST_LOGIT_GAP: f32 = 4.0;
/// The same for a character outside ASCII in place of an escape, which already says that such a character comes next.
const MOST_ESCAPE_GAP: f32 = 10.0;

#[derive(Clone)]
pub(super) struct Canonical {
    tokenizer: Arc<Tokenizer>,
    /// The reply's last tokens.
    tail: Vec<u32>,
}

impl Canonical {
    pub(super) fn new(tokenizer: Arc<Tokenizer>) -> Canonical {
        Canonical { tokenizer, tail: Vec::new() }
    }

    pub(super) fn push(&mut self, token: u32) {
        self.tail.push(token);
        self.tail.drain(..self.tail.len().saturating_sub(CONTEXT_TOKENS));
    }

    /// `drawn` if it can stay canonical, or else the likeliest of the `allowed` tokens that can. `None` if that would
    /// change what the model plainly means to write.
    pub(super) fn choose(&self, matcher: &Matcher, drawn: u32, logits: &[f32], allowed: &Mask) -> Option<u32> {
        // Another token in the middle of a character would make another character.
        if self.tokenizer.is_special(drawn) || unfinished_bytes(&self.spell(&self.tail)) > 0 {
            return Some(drawn);
        }
        let mut visits = 0;
        let mut leads_on = |token| {
            let (tokens, limit) = ([&self.tail[..], &[token]].concat(), MOST_VISITS.min(visits + MOST_VISITS_EACH));
            let mut search = Search { canonical: self, tokens, visits: &mut visits, limit };
            search.after(matcher, token, Vec::new(), LOOK_AHEAD_CHOICES)
        };
        let is_near = |logit: f32, gap: f32| logit >= logits[drawn as usize] - gap;
        let others = || (0..).zip(logits).filter(|&(token, _)| token != drawn && allowed.has(token));
        // An escape such as `\u00fc` comes back as its character, so that is better written as itself.
        if self.tokenizer.token_bytes(drawn).starts_with(br"\u") && !self.spell(&self.tail).ends_with(br"\") {
            let is_unescaped = |token| self.tokenizer.token_bytes(token).first().is_some_and(|byte| !byte.is_ascii());
            let unescaped = others().filter(|&(token, &logit)| is_near(logit, MOST_ESCAPE_GAP) && is_unescaped(token));
            if let Some((token, _)) = unescaped.max_by(|a, b| a.1.total_cmp(b.1)).filter(|&(token, _)| leads_on(token))
            {
                return Some(token);
            }
        }
        if leads_on(drawn) {
            return Some(drawn);
        }
        // A token that is canonical until the grammar's text follows it has only cut that text in the wrong place.
        let is_miscut = self.holds(&[&self.tail[..], &[drawn]].concat(), &[]);
        let text = self.tokenizer.token_bytes(drawn);
        let is_recut = |token| {
            let other = self.tokenizer.token_bytes(token);
            is_miscut && (other.starts_with(text) || text.starts_with(other))
        };
        let mut others: Vec<_> = others()
            .map(|(token, &logit)| (is_recut(token), logit, token))
            .filter(|&(is_recut, logit, _)| is_recut || is_near(logit, MOST_LOGIT_GAP))
            .filter(|&(.., token)| !self.tokenizer.is_special(token))
            .collect();
        others.sort_by(|a, b| b.0.cmp(&a.0).then(b.1.total_cmp(&a.1)));
        others.into_iter().take(MOST_VISITS).map(|(.., token)| token).find(|&token| leads_on(token))
    }

    /// After a line end, since some tokenizers put a space before a text.
    fn spell(&self, tokens: &[u32]) -> Vec<u8> {
        let bytes = tokens.iter().flat_map(|&token| self.tokenizer.token_bytes(token).iter().copied());
        [b'\n'].into_iter().chain(bytes).collect()
    }

    /// Whether the tokenizer keeps the last of `tokens` when the text `after` follows them.
    fn holds(&self, tokens: &[u32], after: &[u8]) -> bool {
        let mut text = [&self.spell(tokens), after].concat();
        let unfinished = unfinished_bytes(&text);
        let Some(mut surplus) = after.len().checked_sub(unfinished) else { return true };
        text.truncate(text.len() - unfinished);
        let mut again = self.tokenizer.encode(&String::from_utf8_lossy(&text), false).unwrap_or_default();
        while surplus > 0 {
            let left = again.pop().and_then(|token| surplus.checked_sub(self.tokenizer.token_bytes(token).len()));
            let Some(left) = left else { return false };
            surplus = left;
        }
        again.ends_with(&tokens[tokens.len().saturating_sub(COMPARED_TOKENS)..])
    }
}

/// The bytes at the end of `text` that are no whole character.
fn unfinished_bytes(text: &[u8]) -> usize {
    text.utf8_chunks().last().map_or(0, |chunk| chunk.invalid().len())
}

/// Looks for text that the grammar allows after some tokens, and with which they are canonical.
struct Search<'a> {
    canonical: &'a Canonical,
    tokens: Vec<u32>,
    /// Those made so far, by this search and others, and the count at which this one gives up.
    visits: &'a mut usize,
    limit: usize,
}

impl Search<'_> {
    /// Goes on from `matcher` by `token`, which makes the text after the tokens `text`.
    fn after(&mut self, matcher: &Matcher, token: u32, mut text: Vec<u8>, choices: usize) -> bool {
        if *self.visits >= self.limit {
            return false;
        }
        *self.visits += 1;
        let mut matcher = matcher.clone();
        let (Ok(()), Ok(vocabulary)) = (matcher.consume_token(token), matcher.tok_env()) else { return false };
        let forced = if matcher.is_stopped() { Vec::new() } else { matcher.compute_ff_bytes() };
        if forced.len() > MOST_FORCED_BYTES {
            *self.visits = MOST_VISITS;
            return false;
        }
        // No token reaches across a special one.
        let special = forced.iter().position(|&byte| byte == TokTrie::SPECIAL_TOKEN_MARKER);
        text.extend(&forced[..special.unwrap_or(forced.len())]);
        let holds = self.canonical.holds(&self.tokens, &text);
        if special.is_some() || matcher.is_stopped() || text.len() >= LOOK_AHEAD_BYTES || choices == 0 {
            return holds;
        }
        // Only a run of white space is cut according to what follows it.
        let last = text.last().copied().or_else(|| self.canonical.spell(&self.tokens).pop());
        if !holds && !last.is_some_and(|byte| byte.is_ascii_whitespace()) {
            return false;
        }
        let trie = vocabulary.tok_trie();
        if !forced.is_empty() && matcher.consume_tokens(&trie.greedy_tokenize(&forced)).is_err() {
            return false;
        }
        if matcher.is_accepting().unwrap_or(false) && holds {
            return true;
        }
        let mut is_blind = true;
        for byte in FIRST_TRIES.into_iter().chain((b'!'..=b'~').filter(|byte| !FIRST_TRIES.contains(byte))) {
            let Some(next) = trie.token_id(&[byte]) else { continue };
            if matcher.validate_tokens(&[next]).is_ok_and(|valid| valid == 1) {
                is_blind = false;
                if self.after(&matcher, next, [&text[..], &[byte]].concat(), choices - 1) {
                    return true;
                }
            }
        }
        is_blind && holds
    }
}
