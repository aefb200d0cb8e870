//! The index that ends a compressed file, and says where its frames are.

use std::ops::Range;

use super::checksums::Digest;
use super::planes::WIDTHS;
use super::{take, take_u32};
use crate::error::{Error, Result};

pub const FRAME_BYTES: usize = 128 << 10;
pub const VERBATIM_HEADER_BYTES: usize = 12;
pub const FIXED_BYTES: usize = HEADER_BYTES + 48 + TRAILER_BYTES;
pub const ENTRY_BYTES: usize = 4 + HASH_BYTES;

const HEADER_BYTES: usize = 8;
const TRAILER_BYTES: usize = 36;
const HASH_BYTES: usize = 16;
const SKIPPABLE_MAGIC: u32 = 0x184D_2A5C;
const ZSTD_CODEC: u16 = 1;
const MIN_FRAME_BYTES: usize = 16 << 10;
const MAX_CONTENT_BYTES: usize = 1 << 40;
const MAX_BYTES: usize = FIXED_BYTES + ENTRY_BYTES * (MAX_CONTENT_BYTES / FRAME_BYTES);

type Table = Box<dyn AsRef<[u8]> + Send + Sync>;

pub struct Index {
    size: usize,
    width: usize,
    frame_bytes: usize,
    entries: Table,
    /// Where each frame starts, and where the last one ends, as little-endian 64-bit numbers.
    offsets: Table,
}

fn malformed() -> Error {
    Error::damaged("has an index that does not describe it")
}

fn frame_hash(frame: &[u8]) -> [u8; HASH_BYTES] {
    take(&mut &blake3::hash(frame).as_bytes()[..])
}

fn frame_count(size: usize, width: usize, frame_bytes: usize) -> Result<usize> {
    let is_valid = WIDTHS.contains(&width)
        && size.is_multiple_of(width)
        && size <= MAX_CONTENT_BYTES
        && (MIN_FRAME_BYTES..=FRAME_BYTES).contains(&frame_bytes);
    let count = || size.div_ceil(width * frame_bytes) * width;
    is_valid.then(count).ok_or_else(malformed)
}

impl Index {
    /// An index that is decoded already. It takes constant time, however large the file is.
    pub fn new(shape: [usize; 3], entries: Table, offsets: Table) -> Result<Self> {
        let [size, width, frame_bytes] = shape;
        let count = frame_count(size, width, frame_bytes)?;
        let sizes = ((*entries).as_ref().len(), (*offsets).as_ref().len());
        if sizes != (count * ENTRY_BYTES, (count + 1) * 8) {
            return Err(malformed());
        }
        Ok(Self { size, width, frame_bytes, entries, offsets })
    }

    /// How many bytes the index has, given the last bytes of its file.
    pub fn length(end: &[u8], file_size: usize) -> Result<usize> {
        let trailer = end.last_chunk::<TRAILER_BYTES>();
        let length = trailer.map_or(0, |trailer| take_u32(&mut &trailer[..]));
        let is_valid = (FIXED_BYTES..=file_size.min(MAX_BYTES)).contains(&length);
        is_valid.then_some(length).ok_or_else(malformed)
    }

    /// Checks and decodes an index. Also returns the digest that it states for the content.
    pub fn decode(data: &[u8], file_size: usize) -> Result<(Self, Digest)> {
        let entry_bytes = data.len().checked_sub(FIXED_BYTES).ok_or_else(malformed)?;
        let (covered, seal) = data.split_at(data.len() - 32);
        if blake3::hash(covered) != *seal {
            return Err(Error::damaged("has an index that fails its checksum"));
        }
        let (entries, mut rest) = data[HEADER_BYTES..].split_at(entry_bytes);
        let digest = take(&mut rest);
        let size = u64::from_le_bytes(take(&mut rest)) as usize;
        let frame_bytes = take_u32(&mut rest);
        let width = u16::from_le_bytes(take(&mut rest)) as usize;
        let is_zstd = u16::from_le_bytes(take(&mut rest)) == ZSTD_CODEC;
        if !is_zstd || frame_count(size, width, frame_bytes)? * ENTRY_BYTES != entry_bytes {
            return Err(malformed());
        }
        let (mut offsets, mut end) = (0u64.to_le_bytes().to_vec(), 0);
        for (number, mut entry) in entries.chunks(ENTRY_BYTES).enumerate() {
            let stored = take_u32(&mut entry);
            let plain = frame_bytes.min(size / width - number / width * frame_bytes);
            if stored >= plain && stored != plain + VERBATIM_HEADER_BYTES {
                return Err(malformed());
            }
            end += stored;
            offsets.extend((end as u64).to_le_bytes());
        }
        if end + data.len() != file_size {
            return Err(malformed());
        }
        let shape = [size, width, frame_bytes];
        let index = Self::new(shape, Box::new(entries.to_vec()), Box::new(offsets))?;
        Ok((index, digest))
    }

    pub fn size(&self) -> usize {
        self.size
    }

    pub fn width(&self) -> usize {
        self.width
    }

    /// The content is cut into blocks of this size, and each block into `width` frames.
    pub fn block_bytes(&self) -> usize {
        self.width * self.frame_bytes
    }

    /// Where a run of frames lies in the file.
    pub fn span(&self, frames: Range<usize>) -> Result<Range<usize>> {
        let offsets = (*self.offsets).as_ref().as_chunks().0;
        let offset = |number: usize| u64::from_le_bytes(offsets[number]) as usize;
        let span = offset(frames.start)..offset(frames.end);
        let most = frames.len() * (self.frame_bytes + VERBATIM_HEADER_BYTES);
        let is_valid = span.start <= span.end && span.len() <= most;
        is_valid.then_some(span).ok_or_else(malformed)
    }

    pub fn check_frame(&self, number: usize, frame: &[u8]) -> Result<()> {
        let entry = &(*self.entries).as_ref()[number * ENTRY_BYTES..][..ENTRY_BYTES];
        if entry.ends_with(&frame_hash(frame)) {
            return Ok(());
        }
        Err(Error::damaged(format!("does not match the hash of its frame {number}")))
    }
}

pub fn add_entry(entries: &mut Vec<u8>, frame: &[u8]) {
    entries.extend((frame.len() as u32).to_le_bytes());
    entries.extend(frame_hash(frame));
}

pub fn encode(entries: &[u8], digest: &Digest, size: usize, width: usize) -> Vec<u8> {
    let length = (FIXED_BYTES + entries.len()) as u32;
    let mut index = [
        &SKIPPABLE_MAGIC.to_le_bytes()[..],
        &(length - HEADER_BYTES as u32).to_le_bytes(),
        entries,
        digest,
        &(size as u64).to_le_bytes(),
        &(FRAME_BYTES as u32).to_le_bytes(),
        &(width as u16).to_le_bytes(),
        &ZSTD_CODEC.to_le_bytes(),
        &length.to_le_bytes(),
    ]
    .concat();
    index.extend(blake3::hash(&index).as_bytes());
    index
}
