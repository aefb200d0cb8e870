//! Encodes patches between two versions of a chunk.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::chunk::{Check, Chunk, Files, Reader};
use super::hash::copy_and_hash;
use crate::error::{Error, Result};
use crate::format::checksums::Hashes;
use crate::format::patch;
use crate::pool::Batch;
use crate::sys::{Input, Pages};

pub enum Version {
    Memory(Input),
    Stored(Chunk),
}

pub struct Diff {
    pub old: Version,
    pub new: Version,
    pub width: usize,
    pub limit: usize,
    /// Whether `new` is memory that may change, and so must be copied and hashed first.
    pub is_live: bool,
}

/// The hashes of live content, and the patch if it is within the limit.
pub type Diffed = (Hashes, Option<Vec<u8>>);

/// Once the patches so far have more than `budget` bytes, the remaining jobs are left undone.
pub fn run(
    batch: &Batch,
    jobs: &mut [Diff],
    files: &Files,
    check: Check,
    budget: usize,
) -> Vec<Result<Diffed>> {
    let busy = batch.threads_for(jobs.iter().map(|job| 4 * job.new.size()).sum());
    let held = AtomicUsize::new(0);
    batch.map(jobs, [busy, busy + 2], |job, worker| {
        if held.load(Relaxed) > budget {
            return Err(Error::Cancelled);
        }
        let result = job.run(&Reader { files, check, worker });
        for version in [&mut job.old, &mut job.new] {
            if let Version::Stored(chunk) = version {
                chunk.patches = None; // frees the packs that no later job needs
            }
        }
        if let Ok((_, Some(patch))) = &result {
            held.fetch_add(patch.len(), Relaxed);
        }
        result
    })
}

impl Diff {
    fn run(&self, reader: &Reader) -> Result<Diffed> {
        let (worker, mut hashes) = (reader.worker, Hashes::default());
        let mut workspace = worker.workspace()?;
        let [first, second] = &mut *workspace;
        let new = match &self.new {
            Version::Memory(content) if self.is_live => {
                let (copy, _core) = (first.room(content.len())?, worker.core()?);
                hashes = copy_and_hash(worker.batch, content, copy)?;
                copy
            }
            version => version.read(reader, first)?,
        };
        if matches!(&self.old, Version::Stored(old) if Some(old.content.digest) == hashes.digest) {
            return Ok((hashes, Some(Vec::new())));
        }
        let versions = [self.old.read(reader, second)?, new];
        let (codec, proceed) = (&mut worker.core()?.codec, || worker.batch.proceed());
        Ok((hashes, patch::encode(codec, versions, self.width, self.limit, proceed)?))
    }
}

impl Version {
    pub fn size(&self) -> usize {
        match self {
            Self::Memory(content) => content.len(),
            Self::Stored(chunk) => chunk.content.size,
        }
    }

    fn read<'a>(&'a self, reader: &Reader, spare: &'a mut Pages) -> Result<&'a [u8]> {
        let chunk = match self {
            Self::Memory(content) => return Ok(content),
            Self::Stored(chunk) => chunk,
        };
        let (content, out) = (&chunk.content, spare.room(self.size())?);
        let object = reader.open(&chunk.whole, content, 0..content.size)?;
        let (patches, mut tools) = (reader.patches(chunk, 0)?, reader.worker.core()?);
        match chunk.patches {
            None => reader.read((&object, content), 0, out, &mut tools)?,
            Some(_) => reader.rebuild(content, (Some(&object), &patches), out, &mut tools)?,
        }
        Ok(out)
    }
}
