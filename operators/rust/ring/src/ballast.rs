//! Memory that stands in for a real operator's caches, and shows whether swapping kept it intact.

use std::hint::black_box;

use xxhash_rust::xxh3::xxh3_64;

/// Random, incompressible bytes and their checksum.
pub struct Ballast {
    bytes: Vec<u8>,
    checksum: u64,
}

impl Ballast {
    /// Fills `size` bytes.
    pub fn new(size: usize) -> Self {
        let mut bytes = vec![0; size];
        fastrand::fill(&mut bytes);
        Self { checksum: xxh3_64(&bytes), bytes }
    }

    /// Reads every byte again.
    pub fn is_intact(&self) -> bool {
        xxh3_64(black_box(&self.bytes)) == self.checksum
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flipped_bit_a_zeroed_page_and_exchanged_pages_are_noticed() {
        let damages: [fn(&mut [u8]); 3] =
            [|bytes| bytes[70_000] ^= 1, |bytes| bytes[4096..8192].fill(0), |bytes| bytes[..8192].rotate_left(4096)];
        for damage in damages {
            let mut ballast = Ballast::new(1 << 20);
            assert!(ballast.is_intact());
            damage(&mut ballast.bytes);
            assert!(!ballast.is_intact());
        }
    }
}
