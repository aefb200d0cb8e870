//! Encodes patches between two versions of a chunk.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::chunk::{Check, Chunk, Content, Files, Reader};
use super::hash::copy_and_hash;
use crate::error::{Error, Result};
use crate::format::checksums::{self, BLOCK_BYTES, Hashes};
use crate::format::patch;
use crate::object::Object;
use crate::pool::{Batch, Tools, Worker};
use crate::sys::{Input, Pages};

/// Each busy thread holds two versions of a chunk.
const MOST_BUSY: usize = 8;
const MOST_WAITING: usize = 2;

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
    let (busy, held) = (busy.min(MOST_BUSY), AtomicUsize::new(0));
    batch.map(jobs, [busy, busy + MOST_WAITING], |job, worker| {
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
        let worker = reader.worker;
        if let (Version::Stored(old), Version::Memory(new), true) =
            (&self.old, &self.new, self.is_live)
            && is_unchanged(worker, &old.content, new)?
        {
            let Content { digest, checksums, .. } = old.content.clone();
            return Ok((Hashes { digest: Some(digest), checksums }, Some(Vec::new())));
        }
        // Jobs that wait for the disk hold no buffer yet.
        let (old, new) = (self.old.open(reader)?, self.new.open(reader)?);
        let (mut tools, mut first) = (worker.core()?, worker.buffer()?);
        let (mut second, mut hashes) = (worker.second_buffer(), Hashes::default());
        let new = match new {
            Opened::Memory(content) if self.is_live => {
                let copy = first.room(content.len())?;
                hashes = copy_and_hash(worker.batch, content, copy)?;
                copy
            }
            version => version.read(reader, &mut first, &mut tools)?,
        };
        let versions = [old.read(reader, &mut second, &mut tools)?, new];
        let proceed = || worker.batch.proceed();
        Ok((hashes, patch::encode(&mut tools.codec, versions, self.width, self.limit, proceed)?))
    }
}

/// Whether memory has the digest of stored content. The checksums rule most changes out early.
fn is_unchanged(worker: &Worker, old: &Content, new: &[u8]) -> Result<bool> {
    let _core = worker.core()?;
    for (start, block) in (0..).step_by(BLOCK_BYTES).zip(new.chunks(BLOCK_BYTES)) {
        if checksums::of_blocks(&old.checksums, start, start + 1) != checksums::checksum(block) {
            return Ok(false);
        }
    }
    let mut hasher = blake3::Hasher::new();
    for block in new.chunks(BLOCK_BYTES) {
        worker.batch.proceed()?;
        hasher.update(block);
    }
    Ok(hasher.finalize() == old.digest)
}

enum Opened<'a> {
    Memory(&'a [u8]),
    Stored(&'a Content, Object<'a>, Vec<&'a [u8]>),
}

impl Version {
    pub fn size(&self) -> usize {
        match self {
            Self::Memory(content) => content.len(),
            Self::Stored(chunk) => chunk.content.size,
        }
    }

    fn open<'a>(&'a self, reader: &Reader<'a>) -> Result<Opened<'a>> {
        Ok(match self {
            Self::Memory(content) => Opened::Memory(content),
            Self::Stored(chunk @ Chunk { content, whole, .. }) => {
                let object = reader.open(whole, content, 0..content.size)?;
                Opened::Stored(content, object, reader.patches(chunk, 0)?)
            }
        })
    }
}

impl<'a> Opened<'a> {
    fn read(self, reader: &Reader, spare: &'a mut Pages, tools: &mut Tools) -> Result<&'a [u8]> {
        match self {
            Self::Memory(content) => Ok(content),
            Self::Stored(content, object, patches) => {
                let out = spare.room(content.size)?;
                reader.rebuild(content, (Some(&object), &patches), out, tools).map(|()| &*out)
            }
        }
    }
}
