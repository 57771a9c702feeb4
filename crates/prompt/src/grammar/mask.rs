//! A set of tokens, with a bit for each.

const BITS: u32 = u32::BITS;

#[derive(Default)]
pub(crate) struct Mask(pub(super) Vec<u32>);

impl Mask {
    pub(crate) fn has(&self, token: u32) -> bool {
        self.0.get((token / BITS) as usize).is_some_and(|word| word >> (token % BITS) & 1 == 1)
    }

    pub(crate) fn add(&mut self, token: u32) {
        let word = (token / BITS) as usize;
        self.0.resize(self.0.len().max(word + 1), 0);
        self.0[word] |= 1 << (token % BITS);
    }

    pub(crate) fn add_all(&mut self, other: &Mask) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        self.0.iter_mut().zip(&other.0).for_each(|(word, other)| *word |= other);
    }

    /// Sets the logits of all other tokens to −∞.
    pub(crate) fn apply(&self, logits: &mut [f32]) {
        let words = self.0.iter().copied().chain(std::iter::repeat(0));
        for (logits, word) in logits.chunks_mut(BITS as usize).zip(words) {
            match word {
                u32::MAX => {}
                0 => logits.fill(f32::NEG_INFINITY),
                _ => {
                    (0..).zip(logits).filter(|(bit, _)| word >> bit & 1 == 0).for_each(|(_, x)| *x = f32::NEG_INFINITY)
                }
            }
        }
    }
}
