//! One stored object, raw or compressed: finding it, and streaming its content.

use std::fs::File;
use std::io::ErrorKind;
use std::ops::Range;
use std::os::fd::RawFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use crate::error::{Error, Result, room};
use crate::format::checksums::Digest;
use crate::format::index::Index;
use crate::pool::{Tools, Worker};
use crate::sys::{self, HUGE_PAGE, Input, PAGE};

pub const SUFFIXES: [&str; 3] = ["", ".zst", ".planes"];

/// Small enough to be hashed while it is still in the CPU's cache.
pub const STEP_BYTES: usize = 512 << 10;
/// For content that passes through a buffer, which must stay in the second-level cache.
const INDIRECT_STEP_BYTES: usize = 128 << 10;
const FETCHED_BYTES: usize = 8 << 20;
const WORTH_FETCHING_BYTES: usize = 128 << 10;
const INDEX_GUESS_BYTES: usize = 4096;

/// A tree of objects in a directory.
pub struct Folder {
    pub path: PathBuf,
    /// Whether to ask the page cache for a file before reading it, and to fetch what it lacks.
    pub may_be_cold: bool,
}

impl Folder {
    /// The path of an object, without its suffix.
    pub fn stem(&self, digest: &Digest) -> PathBuf {
        let hex = blake3::Hash::from(*digest).to_hex();
        self.path.join(format!("{}/{}/{hex}", &hex[..2], &hex[2..4]))
    }
}

pub fn with_suffix(stem: &Path, suffix: &str) -> PathBuf {
    let mut path = stem.as_os_str().to_owned();
    path.push(suffix);
    path.into()
}

/// An object that Python has opened, and whose size and index it has checked.
pub struct OpenFile {
    pub data: OpenData,
    pub index: Option<Index>,
    pub may_be_cold: bool,
}

pub enum OpenData {
    Descriptor(RawFd),
    /// The bytes of the file from an offset on.
    Memory(Input, usize),
}

enum Data<'a> {
    File(File),
    Memory(&'a [u8], usize),
}

enum IndexOf<'a> {
    Raw,
    Read(Index),
    Lent(&'a Index),
}

pub struct Object<'a> {
    data: Data<'a>,
    index: IndexOf<'a>,
    may_be_cold: bool,
    /// Of the content.
    pub size: usize,
    /// Of the file, if the engine has opened it.
    pub stored_bytes: usize,
}

fn cut_short() -> Error {
    Error::damaged("is cut short")
}

fn read_exactly(file: &File, out: &mut [u8], offset: usize) -> Result<()> {
    file.read_exact_at(out, offset as u64).map_err(|error| match error.kind() {
        ErrorKind::UnexpectedEof => cut_short(),
        _ => error.into(),
    })
}

fn read_index(file: &File, file_size: usize, digest: &Digest, path: &Path) -> Result<Index> {
    let mut end = vec![0; file_size.min(INDEX_GUESS_BYTES)];
    read_exactly(file, &mut end[..], file_size.saturating_sub(INDEX_GUESS_BYTES))?;
    let length = Index::length(&end, file_size)?;
    if length > end.len() {
        read_exactly(file, room(&mut end, length)?, file_size - length)?;
    }
    let (index, stated) = Index::decode(&end[end.len() - length..], file_size)?;
    if stated != *digest || (index.width() == 1) != (path.extension() == Some("zst".as_ref())) {
        return Err(Error::damaged("holds other content than its name says"));
    }
    Ok(index)
}

impl<'a> Object<'a> {
    /// Opens an object in whichever encoding it has.
    pub fn find(folder: &Folder, digest: &Digest, size: usize) -> Result<Self> {
        let stem = folder.stem(digest);
        for suffix in SUFFIXES {
            match Self::open(&with_suffix(&stem, suffix), digest, Some(size), folder.may_be_cold) {
                Err(Error::System(libc::ENOENT, _)) => {}
                found => return found,
            }
        }
        Err(Error::System(libc::ENOENT, Some(stem)))
    }

    /// Opens one file. Its suffix gives the encoding.
    pub fn open(path: &Path, digest: &Digest, size: Option<usize>, cold: bool) -> Result<Self> {
        // Opening a pipe that someone has put in its place must not wait for ever.
        let opened = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path);
        let file = opened.map_err(|error| Error::from(error).at(path))?;
        let stored_bytes = file.metadata()?.len() as usize;
        let (found, index) = match path.extension() {
            None => (stored_bytes, IndexOf::Raw),
            Some(_) => {
                let index = read_index(&file, stored_bytes, digest, path)?;
                (index.size(), IndexOf::Read(index))
            }
        };
        if size.is_some_and(|size| size != found) {
            return Err(Error::damaged("has the wrong size"));
        }
        Ok(Self { data: Data::File(file), index, may_be_cold: cold, size: found, stored_bytes })
    }

    pub fn lent(open: &'a OpenFile, size: usize) -> Result<Self> {
        let data = match &open.data {
            OpenData::Descriptor(fd) => Data::File(sys::duplicate(*fd)?),
            OpenData::Memory(bytes, offset) => Data::Memory(bytes, *offset),
        };
        if open.index.as_ref().is_some_and(|index| index.size() != size) {
            return Err(Error::damaged("has the wrong size"));
        }
        let index = open.index.as_ref().map_or(IndexOf::Raw, IndexOf::Lent);
        Ok(Self { data, index, may_be_cold: open.may_be_cold, size, stored_bytes: 0 })
    }

    fn index(&self) -> Option<&Index> {
        match &self.index {
            IndexOf::Raw => None,
            IndexOf::Read(index) => Some(index),
            IndexOf::Lent(index) => Some(index),
        }
    }

    /// The least that can be read of the content.
    pub fn block_bytes(&self) -> usize {
        self.index().map_or(1, Index::block_bytes)
    }

    pub fn is_raw(&self) -> bool {
        self.index().is_none()
    }

    /// The file, if it holds the bare content.
    pub fn raw_file(&self) -> Option<&File> {
        match &self.data {
            Data::File(file) if self.is_raw() => Some(file),
            _ => None,
        }
    }

    /// Waits until the start of a span is in the page cache. A job does this before it takes a
    /// core, so that many jobs can wait for the disk at once. The read that follows meets any error.
    pub fn fetch(&self, span: Range<usize>, worker: &Worker) {
        let stored = match self.index() {
            None => Ok(span),
            Some(index) => {
                let (block, width) = (index.block_bytes(), index.width());
                index.span(span.start / block * width..span.end.div_ceil(block) * width)
            }
        };
        let (Data::File(file), Ok(stored), true) = (&self.data, stored, self.may_be_cold) else {
            return;
        };
        let size = stored.len().min(FETCHED_BYTES);
        // Only its first half is asked for, because reading an index caches the end of a file.
        let is_cold = match sys::cached_pages(file, stored.start..stored.start + size.div_ceil(2)) {
            Some(pages) => pages == 0,
            None => !sys::read_if_cached(file, &mut [0], stored.start), // before Linux 6.5
        };
        if is_cold {
            worker.expect_wait();
            if size >= WORTH_FETCHING_BYTES && stored.start.is_multiple_of(HUGE_PAGE) {
                sys::fetch(file, stored.start, size);
            }
        }
    }

    /// A range of the file. It is read into `spare` unless it is in memory already.
    fn stored<'b>(&'b self, range: Range<usize>, spare: &'b mut Vec<u8>) -> Result<&'b [u8]> {
        match &self.data {
            Data::File(file) => {
                let out = room(spare, range.len())?;
                read_exactly(file, out, range.start).map(|()| &*out)
            }
            Data::Memory(bytes, offset) => {
                let start = range.start.checked_sub(*offset).ok_or_else(cut_short)?;
                bytes.get(start..start + range.len()).ok_or_else(cut_short)
            }
        }
    }

    /// Reads a span of the content block by block, and shows each block to `visit`.
    ///
    /// `out` receives the part of the span that starts at byte `start` of the content.
    pub fn stream(
        &self,
        span: Range<usize>,
        (start, out): (usize, &mut [u8]),
        check_frames: bool,
        tools: &mut Tools,
        mut visit: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let is_indirect = self.is_raw() && copies_slowly(out, start);
        let raw_step = if is_indirect { INDIRECT_STEP_BYTES } else { STEP_BYTES };
        let step = self.index().map_or(raw_step, Index::block_bytes);
        let wanted = start..start + out.len();
        for number in span.start / step..span.end.div_ceil(step) {
            let mut block = number * step..self.size.min((number + 1) * step);
            if self.is_raw() {
                block = overlap(&block, &span);
            }
            let kept = overlap(&block, &wanted);
            let is_kept_whole = kept == block && !is_indirect;
            let (target, copy) = if is_kept_whole {
                (&mut out[shifted(&block, start)], None)
            } else {
                // Half a page on from its place in the file, so that neither copy is a slow one.
                let spare = room(&mut tools.block, block.len() + PAGE)?;
                let lead = (block.start + PAGE / 2).wrapping_sub(spare.as_ptr() as usize) % PAGE;
                let copy = (!kept.is_empty()).then(|| &mut out[shifted(&kept, start)]);
                (&mut spare[lead..lead + block.len()], copy)
            };
            match (self.index(), &self.data) {
                (None, Data::File(file)) => read_exactly(file, target, block.start)?,
                (None, _) => target.copy_from_slice(self.stored(block.clone(), &mut tools.stored)?),
                (Some(index), _) => {
                    let frames =
                        index.span(number * index.width()..(number + 1) * index.width())?;
                    let stored = self.stored(frames, &mut tools.stored)?;
                    tools.codec.decode(index, number, stored, target, check_frames)?;
                }
            }
            visit(&target[shifted(&overlap(&block, &span), block.start)])?;
            if let Some(copy) = copy {
                copy.copy_from_slice(&target[shifted(&kept, block.start)]);
            }
        }
        Ok(())
    }
}

/// Whether the kernel would copy slowly from this offset of a file to `out`.
///
/// AMD's string copy is several times slower when its target is a few bytes further into a page
/// than its source, and large NumPy arrays start 16 bytes into a page.
fn copies_slowly(out: &[u8], offset: usize) -> bool {
    #[cfg(target_arch = "x86_64")]
    let is_amd = is_x86_feature_detected!("sse4a"); // no other maker has it
    #[cfg(not(target_arch = "x86_64"))]
    let is_amd = false;
    is_amd && (1..32).contains(&((out.as_ptr() as usize).wrapping_sub(offset) % PAGE))
}

fn overlap(one: &Range<usize>, other: &Range<usize>) -> Range<usize> {
    let start = one.start.max(other.start);
    start..one.end.min(other.end).max(start)
}

fn shifted(range: &Range<usize>, origin: usize) -> Range<usize> {
    range.start - origin..range.end - origin
}
