//! Fills memory with chunks, or with slices of them.

use super::chunk::{Check, Chunk, Files, Reader};
use crate::error::Result;
use crate::object::Object;
use crate::pages::FreshMemory;
use crate::pool::{Batch, Tools};
use crate::sys::{self, Advice, Output};

#[derive(Clone, Copy, PartialEq)]
pub enum Destination {
    Existing,
    Fresh,
    Reserved,
}

pub struct Read {
    pub chunk: Chunk,
    pub out: Output,
    pub start: usize,
    pub stop: usize,
    pub cuts: Option<Vec<Cut>>,
    /// How many of the chunk's patches `out` holds already, if it holds an earlier version.
    pub applied: Option<usize>,
}

/// A strided view of a chunk, whose elements go to the result back to back.
pub struct Cut {
    pub source: usize,
    /// The length and the stride of each axis.
    pub axes: Vec<(usize, isize)>,
    pub item_bytes: usize,
}

pub fn run(
    batch: &Batch,
    jobs: &mut [Read],
    files: &Files,
    check: Check,
    destination: Destination,
) -> Vec<Result<()>> {
    let fresh = match destination {
        Destination::Fresh => {
            FreshMemory::new(jobs.iter().map(|j| sys::addresses(&j.out)).collect())
        }
        _ => FreshMemory::default(),
    };
    let bytes = jobs.iter().map(|job| job.stop - job.start).sum();
    let can_tell_if_cold = !matches!(files, Files::Folder(folder) if !folder.may_be_cold);
    batch.map(jobs, batch.threads_to_read(bytes, can_tell_if_cold), |job, worker| {
        let reader = Reader { files, check, worker };
        let result = job.run(&reader, &fresh, destination == Destination::Reserved);
        job.chunk.patches = None; // frees the packs that no later job needs
        result.map(|()| worker.advance(job.out.len()))
    })
}

impl Read {
    fn run(&mut self, reader: &Reader, fresh: &FreshMemory, may_map: bool) -> Result<()> {
        let (content, worker) = (&self.chunk.content, reader.worker);
        let is_patched = self.chunk.patches.is_some() || self.applied.is_some();
        // Patches apply to all of a chunk.
        let span = if is_patched { 0..content.size } else { self.start..self.stop };
        let object = match self.applied {
            None => Some(reader.open(&self.chunk.whole, content, span.clone())?),
            Some(_) => None,
        };
        let patches = reader.patches(&self.chunk, self.applied.unwrap_or(0))?;
        let fill = |out: &mut [u8], tools: &mut Tools| match &object {
            Some(object) if !is_patched => reader.read((object, content), span.start, out, tools),
            whole => reader.rebuild(content, (whole.as_ref(), &patches), out, tools),
        };

        if self.cuts.is_some() || span.len() != self.out.len() {
            let mut buffer = worker.buffer()?;
            let (whole, mut tools) = (buffer.room(content.size)?, worker.core()?);
            fill(&mut whole[span.clone()], &mut tools)?;
            fresh.prepare(sys::addresses(&self.out));
            let mut out = &mut self.out[..];
            match &self.cuts {
                None => out.copy_from_slice(&whole[self.start..self.stop]),
                Some(cuts) => cuts.iter().for_each(|cut| cut.gather(whole, &mut out)),
            }
            return Ok(());
        }

        let mut tools = worker.core()?;
        if may_map {
            let raw = object.as_ref().filter(|_| !is_patched && span.len() == content.size);
            if let Some((object, file)) = raw.zip(raw.and_then(Object::raw_file))
                && sys::map_over(file, &mut self.out)?
            {
                // Once the pages are populated, touching them cannot raise SIGBUS for a bad read.
                return match reader.check {
                    Check::Nothing => Ok(()),
                    _ if sys::advise(sys::addresses(&self.out), Advice::PopulateRead) => {
                        reader.check_copy(content, &self.out)
                    }
                    _ => super::verify::check(reader.worker, object, &content.digest, &mut tools),
                };
            }
            sys::advise(sys::addresses(&self.out), Advice::HugePage);
        }
        fresh.prepare(sys::addresses(&self.out));
        fill(&mut self.out, &mut tools)
    }
}

impl Cut {
    /// The number of bytes that it selects, or `None` if it reaches outside a chunk of this size.
    pub fn size_within(&self, chunk_bytes: usize) -> Option<usize> {
        let (mut low, mut high, mut size) = (self.source, self.source, self.item_bytes);
        for &(length, stride) in &self.axes {
            let reach = length.checked_sub(1)?.checked_mul(stride.unsigned_abs())?;
            match stride < 0 {
                true => low = low.checked_sub(reach)?,
                false => high = high.checked_add(reach)?,
            }
            size = size.checked_mul(length)?;
        }
        (size > 0 && high.checked_add(self.item_bytes)? <= chunk_bytes).then_some(size)
    }

    /// Copies the elements to the front of `out`, and leaves `out` at the rest.
    fn gather(&self, chunk: &[u8], out: &mut &mut [u8]) {
        let (mut axes, mut run) = (&self.axes[..], self.item_bytes);
        while let [outer @ .., (length, stride)] = axes
            && (*length == 1 || *stride == run as isize)
        {
            (axes, run) = (outer, run * length);
        }
        let size = run * axes.iter().map(|axis| axis.0).product::<usize>();
        let own = out.split_off_mut(..size).expect("the cuts add up to the result");
        gather(chunk, self.source, axes, run, own);
    }
}

fn gather(chunk: &[u8], at: usize, axes: &[(usize, isize)], run: usize, out: &mut [u8]) {
    let [(length, stride), inner @ ..] = axes else {
        return out.copy_from_slice(&chunk[at..at + run]);
    };
    let starts = (0..*length as isize).map(|step| at.wrapping_add_signed(step * stride));
    // A copy of a known size is one instruction, where any other is a call.
    macro_rules! copy_items {
        ($size:literal) => {
            for (item, at) in out.as_chunks_mut::<$size>().0.iter_mut().zip(starts) {
                item.copy_from_slice(&chunk[at..at + $size]);
            }
        };
    }
    match (inner, run) {
        ([], 1) => copy_items!(1),
        ([], 2) => copy_items!(2),
        ([], 4) => copy_items!(4),
        ([], 8) => copy_items!(8),
        _ => {
            for (part, at) in out.chunks_mut(out.len() / length).zip(starts) {
                gather(chunk, at, inner, run, part);
            }
        }
    }
}
