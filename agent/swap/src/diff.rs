//! The difference between two versions of a page.
//!
//! A wake touches many pages but few bytes of each. A difference is a series of steps, counted in
//! 4-byte words: `[words to skip: u8] [words to replace: u8] [the new words]`.

use crate::pages::PAGE;

const WORD: usize = 4;
const LONGEST_STEP: usize = u8::MAX as usize;

/// Appends to `out` what turns `old` into `new`.
pub(crate) fn encode(old: &[u8], new: &[u8; PAGE], out: &mut Vec<u8>) {
    let (old, new) = (old.as_chunks::<WORD>().0, new.as_chunks::<WORD>().0);
    let mut at = 0;
    while let Some(mut skip) = old[at..].iter().zip(&new[at..]).position(|(old, new)| old != new) {
        at += skip;
        while skip > LONGEST_STEP {
            out.extend([u8::MAX, 0]);
            skip -= LONGEST_STEP;
        }
        let count = old[at..].iter().zip(&new[at..]).take(LONGEST_STEP).take_while(|(old, new)| old != new).count();
        out.extend([skip as u8, count as u8]);
        out.extend(new[at..at + count].as_flattened());
        at += count;
    }
}

/// Applies a difference to the page that it was taken from. `None` if it is malformed.
pub(crate) fn apply(mut diff: &[u8], mut page: &mut [u8]) -> Option<()> {
    while let [skip, count, rest @ ..] = diff {
        let words;
        (words, diff) = rest.split_at_checked(usize::from(*count) * WORD)?;
        page.split_off_mut(..usize::from(*skip) * WORD)?;
        page.split_off_mut(..words.len())?.copy_from_slice(words);
    }
    diff.is_empty().then_some(())
}
