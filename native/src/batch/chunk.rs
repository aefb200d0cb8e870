//! The checked read of a chunk that is stored whole or as patches.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use crate::error::{Error, Result, room};
use crate::format::checksums::{self, BLOCK_BYTES, Digest, Hasher};
use crate::format::patch::Applier;
use crate::object::{Folder, Object, OpenData, OpenFile, STEP_BYTES};
use crate::pool::{Tools, Worker};

/// Patches are applied to this much at a time, which fits in the CPU's second-level cache.
const PATCHED_BYTES: usize = 256 << 10;
const MISSING: Error = Error::System(libc::ENOENT, None);

/// Where a batch finds its objects.
pub enum Files {
    Folder(Folder),
    Open(HashMap<Digest, OpenFile>),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Check {
    Nothing,
    Checksums,
    Digest,
    Frames,
}

/// The size and the hashes of some content.
#[derive(Clone)]
pub struct Content {
    pub digest: Digest,
    pub size: usize,
    pub checksums: Vec<u8>,
}

pub struct Chunk {
    pub content: Content,
    /// The stored object that it starts from.
    pub whole: Digest,
    /// `None` if that object is the chunk itself.
    pub patches: Option<Vec<(Arc<Pack>, Range<usize>)>>,
}

/// An object that holds patches. The first job that needs it reads it, and the last one frees it.
pub struct Pack(pub Content, pub OnceLock<Result<Vec<u8>>>);

pub struct Reader<'a> {
    pub files: &'a Files,
    pub check: Check,
    pub worker: &'a Worker<'a>,
}

impl<'a> Reader<'a> {
    /// Opens an object, and waits until the blocks that a read of `wanted` needs are in memory.
    pub fn open(&self, digest: &Digest, of: &Content, wanted: Range<usize>) -> Result<Object<'a>> {
        let object = match self.files {
            Files::Folder(folder) => Object::find(folder, digest, of.size)?,
            Files::Open(files) => Object::lent(files.get(digest).ok_or(MISSING)?, of.size)?,
        };
        object.fetch(wanted, self.worker);
        Ok(object)
    }

    /// Checks content by the rule of `checksums::verify`. `stream` shows a span of it to a visitor.
    fn verify(
        &self,
        content: &Content,
        wanted: Range<usize>,
        mut stream: impl FnMut(Range<usize>, &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()>,
    ) -> Result<()> {
        let start = wanted.start / BLOCK_BYTES * BLOCK_BYTES;
        let stop = wanted.end.next_multiple_of(BLOCK_BYTES).min(content.size);
        let expected = match self.check {
            Check::Checksums => checksums::of_blocks(&content.checksums, start, stop),
            Check::Digest => &[],
            Check::Nothing | Check::Frames => {
                return stream(wanted, &mut |_| self.worker.batch.proceed());
            }
        };
        checksums::verify(expected, &content.digest, |mut hasher: Hasher, needs_all| {
            stream(if needs_all { 0..content.size } else { start..stop }, &mut |block| {
                hasher.update(block);
                self.worker.batch.proceed()
            })?;
            Ok(hasher.finish())
        })
    }

    /// Fills `out` with the bytes of an object from `start` on, and checks them.
    pub fn read(
        &self,
        (object, content): (&Object, &Content),
        start: usize,
        out: &mut [u8],
        tools: &mut Tools,
    ) -> Result<()> {
        let check_frames = self.check == Check::Frames;
        self.verify(content, start..start + out.len(), |span, visit| {
            object.stream(span, (start, out), check_frames, tools, visit)
        })
    }

    /// Checks all of some content that is in memory.
    pub fn check_copy(&self, content: &Content, copy: &[u8]) -> Result<()> {
        self.verify(content, 0..copy.len(), |_, visit| copy.chunks(STEP_BYTES).try_for_each(visit))
    }

    /// Reads the patches of a chunk, from number `first` on.
    pub fn patches<'c>(&self, chunk: &'c Chunk, first: usize) -> Result<Vec<&'c [u8]>>
    where
        'a: 'c,
    {
        let read = |Pack(content, _): &Pack| {
            let (object, mut data) =
                (self.open(&content.digest, content, 0..content.size)?, vec![]);
            let out = room(&mut data, content.size)?;
            self.read((&object, content), 0, out, &mut *self.worker.core()?).map(|()| data)
        };
        let patches = chunk.patches.iter().flatten().skip(first);
        if let Files::Open(files) = self.files {
            // Python has read and checked these packs.
            let lent = |(pack, range): &(Arc<Pack>, Range<usize>)| match files.get(&pack.0.digest) {
                Some(OpenFile { data: OpenData::Memory(data, 0), .. }) => data.get(range.clone()),
                _ => None,
            };
            return patches.map(lent).collect::<Option<_>>().ok_or(MISSING);
        }
        patches
            .map(|(pack, range)| match pack.1.get_or_init(|| read(pack)) {
                Ok(data) => Ok(&data[range.clone()]),
                Err(error) => Err(error.clone()),
            })
            .collect()
    }

    /// Makes all of a patched chunk in `out`, from the object that it starts from. Without that,
    /// `out` holds an earlier version already. Only the result is checked.
    pub fn rebuild(
        &self,
        content: &Content,
        (whole, patches): (Option<&Object>, &[&[u8]]),
        out: &mut [u8],
        tools: &mut Tools,
    ) -> Result<()> {
        let mut appliers: Vec<_> = patches.iter().map(|at| Applier::new(at, out.len())).collect();
        let step = whole.map_or(0, Object::block_bytes).next_multiple_of(8).max(PATCHED_BYTES);
        let mut is_made = false;
        self.verify(content, 0..content.size, |_, visit| {
            for start in (0..out.len()).step_by(step) {
                let block = start..out.len().min(start + step);
                if let (Some(object), false) = (whole, is_made) {
                    let target = (start, &mut out[block.clone()]);
                    object.stream(block.clone(), target, false, tools, |_| Ok(()))?;
                }
                for applier in appliers.iter_mut().filter(|_| !is_made) {
                    applier.advance(&mut tools.codec, &mut out[..block.end])?;
                }
                visit(&out[block])?;
            }
            is_made = true; // if its checksums fail, it is only hashed again
            Ok(())
        })
    }
}
