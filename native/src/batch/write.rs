//! Turns content into the files of objects.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;

use super::files::{self, FileOptions};
use super::hash::copy_and_hash;
use crate::error::{Result, room};
use crate::format::checksums::{Digest, Hashes};
use crate::format::{codec, index};
use crate::object::{Folder, SUFFIXES, with_suffix};
use crate::pool::{Batch, Tools, Worker, lock};
use crate::sys::Input;

const WORTH_KEEPING: f64 = 0.99;
const SMALL_BYTES: usize = 1 << 20;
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
        let (mut workspace, size) = (worker.workspace()?, job.content.len());
        let ([first, second], core) = (&mut *workspace, worker.core()?);
        let copy = first.room(size)?;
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
        if self.compress {
            let (out, width) = (second.room(codec::encoded_bound(size))?, job.width.unwrap_or(1));
            let (end, entries) =
                worker.core()?.codec.encode(copy, job.width, out, || worker.batch.proceed())?;
            let index = index::encode(&entries, &digest, size, width);
            if ((end + index.len()) as f64) < WORTH_KEEPING * size as f64 {
                out[end..][..index.len()].copy_from_slice(&index);
                (data, suffix) = (&out[..end + index.len()], SUFFIXES[width.min(2)]);
            }
        }
        worker.expect_wait();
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

/// Compresses content that does not change. Returns the frames and their index entries.
pub fn encode(batch: &Batch, jobs: &mut [(Input, Option<usize>)]) -> Vec<Result<[Vec<u8>; 2]>> {
    let threads = batch.threads_for(4 * jobs.iter().map(|job| job.0.len()).sum::<usize>());
    batch.map(jobs, [threads; 2], |(content, width), worker| {
        let bound = codec::encoded_bound(content.len());
        let mut workspace = (bound > SMALL_BYTES).then(|| worker.workspace()).transpose()?;
        let Tools { codec, stored, .. } = &mut *worker.core()?;
        let out = match &mut workspace {
            Some(workspace) => workspace[0].room(bound)?,
            None => room(stored, bound)?,
        };
        let (end, entries) = codec.encode(content, *width, out, || batch.proceed())?;
        Ok([out[..end].to_vec(), entries])
    })
}
