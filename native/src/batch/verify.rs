//! Checks all of a stored file, and keeps none of its content.

use std::path::PathBuf;

use crate::error::{Error, Result};
use crate::format::checksums::{self, Digest, Hasher};
use crate::object::{Object, OpenFile};
use crate::pool::{Batch, Tools, Worker};
use crate::sys::Input;

pub enum Place {
    Path(PathBuf),
    Open(OpenFile),
}

pub struct Verify {
    pub place: Place,
    pub digest: Digest,
    pub size: Option<usize>,
    /// The memory that the digest was made from, and the checksums that it had then.
    pub original: Option<(Input, Vec<u8>)>,
}

/// Returns the size of each file that is valid.
pub fn run(batch: &Batch, jobs: &mut [Verify], may_be_cold: bool) -> Vec<Result<usize>> {
    let bytes = jobs.iter().map(|job| job.size.unwrap_or(1 << 20)).sum();
    batch.map(jobs, batch.threads_to_read(bytes, may_be_cold), |job, worker| {
        let object = match &job.place {
            Place::Path(path) => Object::open(path, &job.digest, job.size, may_be_cold)?,
            Place::Open(file) => Object::lent(file, job.size.unwrap_or_default())?,
        };
        object.fetch(0..object.size, worker);
        let mut tools = worker.core()?;
        let is_same = |(memory, checksums): &(Input, Vec<u8>)| {
            object.is_raw() && equals(worker, &object, memory, checksums, &mut tools).is_ok()
        };
        if !job.original.as_ref().is_some_and(is_same) {
            check(worker, &object, &job.digest, &mut tools)?;
        }
        worker.advance(1);
        Ok(object.stored_bytes)
    })
}

/// Checks each frame against its hash, and the content against its digest.
pub fn check(worker: &Worker, object: &Object, digest: &Digest, tools: &mut Tools) -> Result<()> {
    checksums::verify(&[], digest, |mut hasher, _| {
        object.stream(0..object.size, (0, &mut []), true, tools, |block| {
            hasher.update(block);
            worker.batch.proceed()
        })?;
        Ok(hasher.finish())
    })
}

/// Compares, which is faster than the digest. The checksums show that `memory` has not changed.
fn equals(
    worker: &Worker,
    object: &Object,
    mut memory: &[u8],
    checksums: &[u8],
    tools: &mut Tools,
) -> Result<()> {
    let require = |holds: bool| holds.then_some(()).ok_or_else(|| Error::damaged("differs"));
    let mut hasher = Hasher::new(false, true);
    object.stream(0..object.size, (0, &mut []), false, tools, |block| {
        hasher.update(block);
        require(memory.split_off(..block.len()) == Some(block))?;
        worker.batch.proceed()
    })?;
    require(memory.is_empty() && hasher.finish().checksums == checksums)
}
