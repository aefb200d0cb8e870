//! The two hashes of content: a BLAKE3 digest of all of it, and an XXH3-128 of each block.

use twox_hash::XxHash3_128;

use crate::error::{Error, Result};

pub const BLOCK_BYTES: usize = 512 << 10;
const CHECKSUM_BYTES: usize = 16;

pub type Digest = [u8; 32];

pub fn checksum(data: &[u8]) -> [u8; CHECKSUM_BYTES] {
    XxHash3_128::oneshot(data).to_be_bytes()
}

/// Hashes content that arrives in pieces of any size.
pub struct Hasher {
    digest: Option<blake3::Hasher>,
    checksums: Option<Vec<u8>>,
    /// The block that the last piece ended in, and how much of it has arrived.
    partial: Option<(XxHash3_128, usize)>,
}

/// A hash that was not asked for is empty.
#[derive(Default)]
pub struct Hashes {
    pub digest: Option<Digest>,
    pub checksums: Vec<u8>,
}

impl Hasher {
    pub fn new(digest: bool, checksums: bool) -> Self {
        Self {
            digest: digest.then(blake3::Hasher::new),
            checksums: checksums.then(Vec::new),
            partial: None,
        }
    }

    pub fn update(&mut self, mut piece: &[u8]) {
        if let Some(digest) = &mut self.digest {
            digest.update(piece);
        }
        let Some(checksums) = &mut self.checksums else {
            return;
        };
        while !piece.is_empty() {
            let (block, size) = self.partial.get_or_insert_with(|| (XxHash3_128::new(), 0));
            let (now, later) = piece.split_at(piece.len().min(BLOCK_BYTES - *size));
            block.write(now);
            *size += now.len();
            if *size == BLOCK_BYTES {
                checksums.extend(block.finish_128().to_be_bytes());
                self.partial = None;
            }
            piece = later;
        }
    }

    pub fn finish(self) -> Hashes {
        let mut checksums = self.checksums.unwrap_or_default();
        if let Some((block, _)) = self.partial {
            checksums.extend(block.finish_128().to_be_bytes());
        }
        let digest = self.digest.map(|digest| digest.finalize().into());
        Hashes { digest, checksums }
    }
}

/// The part of a chunk's checksums that covers the blocks from byte `start` to `stop`.
pub fn of_blocks(checksums: &[u8], start: usize, stop: usize) -> &[u8] {
    let blocks = start / BLOCK_BYTES..stop.div_ceil(BLOCK_BYTES);
    let own = checksums.get(blocks.start * CHECKSUM_BYTES..blocks.end * CHECKSUM_BYTES);
    own.unwrap_or_default()
}

/// The rule for every checked read: content is valid if it matches its checksums, and is damaged
/// only if it fails its digest too. `checksums` may be empty, and `digest` may be a prefix.
///
/// `hash` feeds the content to a hasher. Its flag says that it must feed all of it.
pub fn verify(
    checksums: &[u8],
    digest: &[u8],
    mut hash: impl FnMut(Hasher, bool) -> Result<Hashes>,
) -> Result<()> {
    if !checksums.is_empty() && hash(Hasher::new(false, true), false)?.checksums == checksums {
        return Ok(());
    }
    match hash(Hasher::new(true, false), true)?.digest {
        Some(found) if found.starts_with(digest) => Ok(()),
        _ => Err(Error::damaged("does not match its digest")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::noise;

    fn hash(mut hasher: Hasher, content: &[u8], step: usize) -> Hashes {
        content.chunks(step).for_each(|piece| hasher.update(piece));
        hasher.finish()
    }

    #[test]
    fn pieces_of_any_size_give_the_checksum_of_each_block() {
        for size in [1, BLOCK_BYTES, 2 * BLOCK_BYTES + 5] {
            let content = noise(size, 255);
            let expected: Vec<_> = content.chunks(BLOCK_BYTES).flat_map(checksum).collect();
            for step in [1000, BLOCK_BYTES, size] {
                let found = hash(Hasher::new(true, true), &content, step);
                assert_eq!(found.checksums, expected);
                assert_eq!(found.digest, Some(blake3::hash(&content).into()));
            }
        }
    }

    #[test]
    fn content_is_damaged_only_if_it_fails_both_hashes() {
        let (right, wrong) = (checksum(b"abc"), [7; 32]);
        let digest = *blake3::hash(b"abc").as_bytes();
        let passes = |checksums: &[u8], digest: &[u8]| {
            verify(checksums, digest, |hasher, _| Ok(hash(hasher, b"abc", 3))).is_ok()
        };
        assert!(passes(&right, &wrong) && passes(&wrong[..16], &digest) && passes(&[], &digest));
        assert!(!passes(&wrong[..16], &wrong) && !passes(&[], &wrong));
    }
}
