//! Reads records straight into arrays: those of a dataset's packs, or a manifest's inline section.

use std::io::IoSliceMut;
use std::os::fd::RawFd;

use pyo3::pybacked::PyBackedBytes;
use twox_hash::XxHash3_128;

use crate::error::{Error, Result, room};
use crate::format::checksums::{self, Hashes};
use crate::pages::FreshMemory;
use crate::pool::Batch;
use crate::sys::{self, Advice, Output};

/// A thread takes rows until it has about this much, so that it rarely needs the queue's lock.
const SHARE_BYTES: usize = 256 << 10;
/// The system call for a record costs about as much as copying this many bytes.
const RECORD_COST: usize = 4 << 10;

/// One call that maps this many new pages is quicker than a fault for each.
const WORTH_POPULATING_BYTES: usize = 64 << 10;
const ENTRY_BYTES: usize = 28;
/// A large record is read in steps, so that each is hashed while it is in the CPU's cache.
const STEP_BYTES: usize = 256 << 10;

type Hash = [u8; 16];

/// An open, uncompressed pack, with the entries and checksums of its index.
pub struct Pack {
    pub fd: RawFd,
    pub size: usize,
    pub entries: PyBackedBytes,
    pub checksums: PyBackedBytes,
    pub verify: bool,
}

pub struct Record {
    fd: RawFd,
    offset: usize,
    pub size: usize,
    /// The checksum, and the start of the digest. They are copies, so that the CPU fetches both
    /// from the index at once.
    hashes: Option<(Option<Hash>, Hash)>,
}

impl Pack {
    /// Returns nothing if the index has no such entry, or if that points outside the file.
    pub fn record(&self, position: usize) -> Option<Record> {
        let entry = self.entries.as_chunks::<ENTRY_BYTES>().0.get(position)?;
        let number = |at: usize| u32::from_le_bytes(entry.as_chunks().0[at]) as usize;
        let (offset, size) = (number(0), number(1));
        let checksum = self.checksums.as_chunks().0.get(position).copied();
        let hashes = self.verify.then_some((checksum, *entry.last_chunk()?));
        (offset + size <= self.size).then_some(Record { fd: self.fd, offset, size, hashes })
    }
}

/// A pack and a position in it, or nothing for a row that is left alone.
pub type Row = (Option<Pack>, usize);

/// Where a part of a record starts, and the memory for it.
pub type Field<'a> = (usize, &'a mut [u8]);

/// Each field's memory has one row for each record.
pub struct Stack {
    pub records: Vec<Row>,
    pub fields: Vec<(usize, Output)>,
    pub rest_from: usize,
}

/// The end of a valid record, or nothing if the record could not be read.
pub type Rest = Option<Vec<u8>>;

impl Record {
    /// Fills the fields, and returns the bytes from `rest_from` on. Unless `may_wait`, it fails
    /// with `EAGAIN` if the record is not in the page cache. It calls `proceed` before each step.
    pub fn read(
        &self,
        fields: &mut [Field],
        rest_from: usize,
        may_wait: bool,
        proceed: impl Fn() -> Result<()>,
    ) -> Result<Vec<u8>> {
        let outside = || Error::damaged("does not match its layout");
        let taken: usize = fields.iter().map(|(_, out)| out.len()).sum();
        let gap_bytes = rest_from.checked_sub(taken).filter(|_| rest_from <= self.size);
        let gap_bytes = gap_bytes.ok_or_else(outside)?;
        let mut others = Vec::new();
        let (mut gaps, rest) = room(&mut others, self.size - taken)?.split_at_mut(gap_bytes);
        let (mut parts, mut end) = (Vec::with_capacity(2 * fields.len() + 2), 0);
        for (start, out) in fields {
            let gap = start.checked_sub(end).and_then(|size| gaps.split_off_mut(..size));
            parts.extend(pieces(gap.ok_or_else(outside)?));
            end = *start + out.len();
            parts.extend(pieces(out));
        }
        parts.extend(pieces(gaps).chain(pieces(rest)));
        let mut running = matches!(self.hashes, Some((Some(_), _))).then(XxHash3_128::new);
        let (mut left, mut offset) = (&mut parts[..], self.offset);
        while !left.is_empty() {
            proceed()?;
            let (start, mut count) = (offset, 0);
            while count < left.len() && offset - start < STEP_BYTES {
                (offset, count) = (offset + left[count].len(), count + 1);
            }
            let step = left.split_off_mut(..count).unwrap_or_default();
            sys::read_parts(self.fd, step, start, may_wait)?;
            if let Some(running) = &mut running {
                step.iter().for_each(|part| running.write(part));
            }
        }
        if let Some((checksum, digest)) = &self.hashes {
            // A record has a single checksum, whatever its size.
            let found = running.map(|running| running.finish_128().to_be_bytes());
            let checksum = checksum.as_ref().map_or(&[][..], |checksum| checksum);
            checksums::verify(checksum, digest, |_, needs_digest| {
                let checksums = found.map(Vec::from).unwrap_or_default();
                Ok(Hashes { digest: needs_digest.then(|| digest_of(&parts)), checksums })
            })?;
        }
        others.drain(..gap_bytes);
        Ok(others)
    }
}

fn pieces(part: &mut [u8]) -> impl Iterator<Item = IoSliceMut<'_>> {
    part.chunks_mut(STEP_BYTES).map(IoSliceMut::new)
}

fn digest_of(parts: &[IoSliceMut]) -> [u8; 32] {
    let mut hasher = blake3::Hasher::new();
    parts.iter().fold(&mut hasher, |hasher, part| hasher.update(part)).finalize().into()
}

/// Consecutive rows of a stack.
struct Share<'a> {
    records: &'a [Row],
    fields: Vec<Field<'a>>,
    rest_from: usize,
    rests: &'a mut [Rest],
}

/// Takes the first `rows` rows off each field, which has `of` rows.
fn take<'a>(fields: &mut [Field<'a>], rows: usize, of: usize) -> Vec<Field<'a>> {
    let first = |(start, out): &mut Field<'a>| {
        (*start, out.split_off_mut(..out.len() / of * rows).unwrap_or_default())
    };
    fields.iter_mut().map(first).collect()
}

pub fn run(batch: &Batch, stacks: &mut [Stack]) -> Vec<Vec<Rest>> {
    let mut results: Vec<_> = stacks.iter().map(|stack| vec![None; stack.records.len()]).collect();
    let arrays = stacks.iter().flat_map(|stack| &stack.fields).map(|(_, out)| sys::addresses(out));
    let fresh = FreshMemory::new(arrays.collect());
    let (mut shares, mut cost) = (Vec::new(), 0);
    for (Stack { records, fields, rest_from }, rests) in stacks.iter_mut().zip(&mut results) {
        let mut fields: Vec<_> = fields.iter_mut().map(|(at, out)| (*at, &mut out[..])).collect();
        let row_cost = rest_from.saturating_add(RECORD_COST);
        let (step, mut left) = (SHARE_BYTES.div_ceil(row_cost), records.len());
        for (records, rests) in records.chunks(step).zip(rests.chunks_mut(step)) {
            let fields = take(&mut fields, records.len(), left);
            shares.push(Share { records, fields, rest_from: *rest_from, rests });
            left -= records.len();
        }
        cost = row_cost.saturating_mul(records.len()).saturating_add(cost);
    }
    batch.map(&mut shares, batch.threads_to_read(cost, true), |share, worker| {
        for (_, out) in share.fields.iter().filter(|(_, out)| out.len() >= WORTH_POPULATING_BYTES) {
            if !sys::is_resident(out) {
                fresh.prepare(sys::addresses(out));
                sys::advise(sys::addresses(out), Advice::PopulateWrite);
            }
        }
        let find = |(pack, position): &Row| pack.as_ref()?.record(*position);
        let records: Vec<_> = share.records.iter().map(find).collect();
        for (row, record) in records.iter().enumerate() {
            batch.proceed()?;
            let mut fields = take(&mut share.fields, 1, share.records.len() - row);
            let Some(record) = record else { continue };
            let mut read =
                |may_wait| record.read(&mut fields, share.rest_from, may_wait, || batch.proceed());
            let read = match read(false) {
                Err(Error::System(code, _)) => {
                    if code == libc::EAGAIN {
                        worker.expect_wait();
                    }
                    read(true)
                }
                other => other,
            };
            share.rests[row] = read.ok();
        }
        Ok(())
    });
    results
}
