//! Finds the first of many short words, which is most of the work of reading a large log.
//!
//! A regular expression's SIMD search raises many false candidates with this many words, and is not
//! used at all beyond 64. This looks up three bytes at every second position.

/// Each word of only three bytes takes 256 slots, which in a smaller table raise many false candidates.
const HASH_BITS: u32 = 16;

pub struct KeywordSearch {
    words: Vec<Vec<u8>>,
    /// By the hash of three bytes: 0, or one more than an index into `candidates`.
    table: Box<[u16; 1 << HASH_BITS]>,
    /// Each word that has those bytes, and how far into it they are.
    candidates: Vec<Vec<(usize, usize)>>,
}

/// Of the first three bytes. Four take one load, and the shift drops the last.
fn hash(bytes: [u8; 4]) -> usize {
    ((u32::from_le_bytes(bytes) << 8).wrapping_mul(0x9e37_79b1) >> (32 - HASH_BITS)) as usize
}

impl KeywordSearch {
    /// Each word has at least three bytes.
    pub fn new(words: &[String]) -> Self {
        let words: Vec<_> = words.iter().map(|word| word.as_bytes().to_vec()).collect();
        let (mut table, mut candidates) = (Box::new([0; 1 << HASH_BITS]), Vec::<Vec<_>>::new());
        for (index, word) in words.iter().enumerate() {
            let fourth = word.get(3).map_or(0..=u8::MAX, |byte| *byte..=*byte);
            let later = fourth.map(|byte| (1, [word[1], word[2], byte, 0]));
            for (offset, bytes) in later.chain([(0, [word[0], word[1], word[2], 0])]) {
                let slot = &mut table[hash(bytes)];
                if *slot == 0 {
                    candidates.push(Vec::new());
                    *slot = candidates.len() as u16;
                }
                candidates[usize::from(*slot) - 1].push((index, offset));
            }
        }
        Self { words, table, candidates }
    }

    /// Where the first word in `text` starts.
    pub fn find(&self, text: &[u8]) -> Option<usize> {
        let mut at = 0;
        while let Some(window) = text[at..].first_chunk::<10>() {
            let slot =
                |step: usize| self.table[hash(*window[step..].first_chunk().expect("it is in the window"))];
            let slots = [slot(0), slot(2), slot(4), slot(6)];
            // Nearly always all four slots are empty, which takes only one branch to tell.
            if slots[0] | slots[1] | slots[2] | slots[3] != 0
                && let Some(start) = (0..4).find_map(|step| self.confirm(slots[step], text, at + 2 * step))
            {
                return Some(start);
            }
            at += 8;
        }
        (at.saturating_sub(1)..text.len())
            .find(|start| self.words.iter().any(|word| text[*start..].starts_with(word)))
    }

    /// The start of the first of `slot`'s candidates that really occurs around `at`.
    fn confirm(&self, slot: u16, text: &[u8], at: usize) -> Option<usize> {
        let start = |(word, offset): &(usize, usize)| {
            at.checked_sub(*offset).filter(|start| text[*start..].starts_with(&self.words[*word]))
        };
        self.candidates[usize::from(slot.checked_sub(1)?)].iter().filter_map(start).min()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn it_agrees_with_a_plain_search(words in prop::collection::vec("[abc]{3,5}", 1..4), text in "[abc]{0,40}|[a-e]{0,60}") {
            prop_assert_eq!(KeywordSearch::new(&words).find(text.as_bytes()), words.iter().filter_map(|word| text.find(word)).min());
        }
    }
}
