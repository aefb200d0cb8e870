//! Hashes and copies memory.

use crate::error::Result;
use crate::format::checksums::{Hasher, Hashes};
use crate::object::STEP_BYTES;
use crate::pool::Batch;
use crate::sys::{Input, Output};

pub fn run(batch: &Batch, jobs: &mut [Input], with_digest: bool) -> Vec<Result<Hashes>> {
    let threads = batch.threads_for(jobs.iter().map(|job| job.len()).sum());
    batch.map(jobs, [threads; 2], |content, _| {
        let mut hasher = Hasher::new(with_digest, true);
        for piece in content.chunks(STEP_BYTES) {
            batch.proceed()?;
            hasher.update(piece);
        }
        Ok(hasher.finish())
    })
}

/// Copies content that may be changing, and hashes each piece of the copy while it is in the cache.
pub fn copy_and_hash(batch: &Batch, content: &[u8], copy: &mut [u8]) -> Result<Hashes> {
    let mut hasher = Hasher::new(true, true);
    for (from, to) in content.chunks(STEP_BYTES).zip(copy.chunks_mut(STEP_BYTES)) {
        batch.proceed()?;
        to.copy_from_slice(from);
        hasher.update(to);
    }
    Ok(hasher.finish())
}

/// Each job is a run of copies to neighbouring places, so that no two threads clear the same page.
pub fn copy(batch: &Batch, jobs: &mut [Vec<(Input, Output)>]) -> Vec<Result<()>> {
    let threads = batch.threads_for(jobs.iter().flatten().map(|(from, _)| from.len()).sum());
    batch.map(jobs, [threads; 2], |copies, _| {
        copies
            .iter_mut()
            .try_for_each(|(from, to)| batch.proceed().map(|()| to.copy_from_slice(from)))
    })
}
