//! Turns content into the files of objects.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;

use super::files::{self, FileOptions};
use super::hash::copy_and_hash;
use crate::error::Result;
use crate::format::checksums::{Digest, Hashes};
use crate::format::{codec, index};
use crate::object::{Folder, SUFFIXES, with_suffix};
use crate::pool::{Batch, Worker, lock};
use crate::sys::{Input, Output};

const WORTH_KEEPING: f64 = 0.99;
const SMALL_FILE_BYTES: usize = 64 << 10;
const EARLY_SYNC_BYTES: usize = 32 << 20;

pub struct Write {
    pub content: Input,
    pub width: Option<usize>,
    pub location: PathBuf,
    pub unless: Option<Digest>,
}

/// The hashes of a job's content, and the suffix of its file if the job wrote one.
pub type Written = (Hashes, Option<&'static str>);

pub struct Writer {
    pub folder: Folder,
    pub compress: bool,
    pub options: FileOptions,
}

/// What the jobs of one batch share.
struct Shared {
    seen: Mutex<HashSet<Digest>>,
    /// If the files are to be synced together afterwards, one job at a time syncs its own anyway.
    /// The disk then empties its cache while the other jobs compute, and not all at the end.
    early_sync: Option<Mutex<()>>,
}

impl Writer {
    /// The first failure cancels the other jobs.
    pub fn run(&self, batch: &Batch, jobs: &mut [Write]) -> Vec<Result<Written>> {
        let bytes = jobs.iter().map(|job| job.content.len()).sum();
        let syncs_early = self.options.direct_from_bytes.is_some() && bytes >= EARLY_SYNC_BYTES;
        let shared =
            Shared { seen: Mutex::default(), early_sync: syncs_early.then(Mutex::default) };
        batch.map(jobs, [batch.threads_for(bytes), batch.cores.clamp(8, 16)], |job, worker| {
            let result = self.write(job, worker, &shared);
            batch.is_cancelled.fetch_or(result.is_err(), Relaxed);
            result.inspect(|_| worker.advance(job.content.len()))
        })
    }

    fn write(&self, job: &Write, worker: &Worker, shared: &Shared) -> Result<Written> {
        let (mut first, size) = (worker.buffer()?, job.content.len());
        let (copy, core) = (first.room(size)?, worker.core()?);
        let hashes = copy_and_hash(worker.batch, &job.content, copy)?;
        drop(core);
        let digest = hashes.digest.expect("it was asked for");
        if job.unless == Some(digest)
            || !lock(&shared.seen).insert(digest)
            || self.has_file(&digest)?
        {
            return Ok((hashes, None));
        }
        let (mut data, mut suffix) = (&*copy, SUFFIXES[0]);
        let mut second = self.compress.then(|| worker.second_buffer());
        if let Some(second) = &mut second {
            let (out, width) = (second.room(codec::encoded_bound(size))?, job.width.unwrap_or(1));
            let (end, entries) =
                worker.core()?.codec.encode(copy, job.width, out, || worker.batch.proceed())?;
            let index = index::encode(&entries, &digest, size, width);
            if ((end + index.len()) as f64) < WORTH_KEEPING * size as f64 {
                out[end..][..index.len()].copy_from_slice(&index);
                (data, suffix) = (&out[..end + index.len()], SUFFIXES[width.min(2)]);
            }
        }
        // Threads that create small files in one folder would only contend for its lock.
        if self.options.sync || data.len() > SMALL_FILE_BYTES {
            worker.expect_wait();
        }
        let turn = shared.early_sync.as_ref().and_then(|turn| turn.try_lock().ok());
        let sync = self.options.sync || turn.is_some();
        files::create(&job.location, &[data], FileOptions { sync, ..self.options })?;
        Ok((hashes, Some(suffix)))
    }

    /// Whether anything is at one of the object's paths. Python checks what it is.
    fn has_file(&self, digest: &Digest) -> Result<bool> {
        let stem = self.folder.stem(digest);
        // Until a store has tens of thousands of objects, a new one's folder is mostly new too.
        if files::status(stem.parent().expect("it has a fan-out folder"))?.is_none() {
            return Ok(false);
        }
        for suffix in SUFFIXES {
            if files::status(&with_suffix(&stem, suffix))?.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// Content that does not change, the size of its numbers, and room for its frames.
pub type Encode = (Input, Option<usize>, Output);

/// Returns the size of each job's frames, and their index entries.
pub fn encode(batch: &Batch, jobs: &mut [Encode]) -> Vec<Result<(usize, Vec<u8>)>> {
    let threads = batch.threads_for(4 * jobs.iter().map(|job| job.0.len()).sum::<usize>());
    batch.map(jobs, [threads; 2], |(content, width, out), worker| {
        worker.core()?.codec.encode(content, *width, out, || batch.proceed())
    })
}
