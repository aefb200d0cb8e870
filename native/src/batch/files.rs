//! System calls on files and folders, in stages.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::RawFd;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use crate::error::{Error, Result};
use crate::pool::{Batch, Worker};
use crate::sys::{self, Input, PAGE};

const CALLS_PER_THREAD: usize = 64;
/// A call that takes longer has waited for a disk or a server.
const SLOW_CALL: Duration = Duration::from_micros(300);

#[derive(Clone, Copy)]
pub struct FileOptions {
    pub sync: bool,
    pub direct_from_bytes: Option<usize>,
    pub shared: bool,
    pub stamp: bool,
}

impl FileOptions {
    fn is_direct(&self, size: usize) -> bool {
        self.direct_from_bytes.is_some_and(|least| size >= least)
    }
}

pub enum Call {
    Status(PathBuf),
    Identify(PathBuf),
    Create(PathBuf, Vec<Input>, FileOptions),
    MakeFolder(PathBuf, bool),
    Rename(PathBuf, PathBuf),
    Link(PathBuf, PathBuf),
    Unlink(PathBuf),
    Sync(PathBuf),
    SyncFileSystem(RawFd),
    Fetch(RawFd, usize),
}

/// Mode, device, inode, size, and the times of the last write and change in nanoseconds.
pub type Status = (u32, u64, u64, u64, i128, i128);

pub enum Answer {
    Nothing,
    Status(Status),
    Handle(Vec<u8>),
}

/// Runs the calls of each stage in parallel. A stage with a failed call is the last one to run.
pub fn run(batch: &Batch, stages: &mut [Vec<Call>]) -> Vec<Vec<Result<Answer>>> {
    let mut results = Vec::new();
    for calls in stages {
        let busy = (calls.len() / CALLS_PER_THREAD).clamp(1, batch.cores);
        let stage = batch.map(calls, [busy, batch.cores.clamp(8, 16)], |call, worker| {
            let (start, result) = (Instant::now(), call.run(worker));
            if start.elapsed() > SLOW_CALL {
                worker.expect_wait();
            }
            result
        });
        let has_failed = stage.iter().any(Result::is_err);
        results.push(stage);
        if has_failed {
            break;
        }
    }
    results
}

/// Treats these errors as success.
fn allowing(codes: &[i32], result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| match error.raw_os_error() {
        Some(code) if codes.contains(&code) => Ok(()),
        _ => Err(error),
    })
}

impl Call {
    fn run(&self, worker: &Worker) -> Result<Answer> {
        let (result, path) = match self {
            Self::Status(path) => return Ok(status(path)?.map_or(Answer::Nothing, Answer::Status)),
            Self::Identify(path) => {
                return Ok(match sys::handle_of(path) {
                    Ok(handle) => Answer::Handle(handle),
                    Err(error) if error.kind() == ErrorKind::NotFound => Answer::Handle(Vec::new()),
                    Err(_) => Answer::Nothing,
                });
            }
            Self::Create(path, pieces, options) => {
                worker.expect_wait();
                return create_from(worker, path, pieces, *options).map(|()| Answer::Nothing);
            }
            Self::SyncFileSystem(fd) => {
                worker.expect_wait();
                return Ok(sys::sync_file_system(*fd).map(|()| Answer::Nothing)?);
            }
            Self::Fetch(fd, size) => {
                sys::fetch(&sys::duplicate(*fd)?, 0, *size);
                return Ok(Answer::Nothing);
            }
            Self::MakeFolder(path, shared) => (make_folder(path, *shared), path),
            Self::Rename(from, to) => (fs::rename(from, to), to),
            Self::Link(from, to) => (allowing(&[libc::EEXIST], fs::hard_link(from, to)), to),
            Self::Unlink(path) => (allowing(&[libc::ENOENT], fs::remove_file(path)), path),
            Self::Sync(path) => {
                worker.expect_wait();
                (sync(path), path)
            }
        };
        result.map(|()| Answer::Nothing).map_err(|error| Error::from(error).at(path))
    }
}

/// The status of whatever is at a path, even a dangling link.
pub fn status(path: &Path) -> Result<Option<Status>> {
    let nanoseconds = |whole: i64, part: i64| i128::from(whole) * 1_000_000_000 + i128::from(part);
    match fs::symlink_metadata(path) {
        Ok(found) => {
            let written = nanoseconds(found.mtime(), found.mtime_nsec());
            let changed = nanoseconds(found.ctime(), found.ctime_nsec());
            Ok(Some((found.mode(), found.dev(), found.ino(), found.size(), written, changed)))
        }
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Ok(None)
        }
        Err(error) => Err(Error::from(error).at(path)),
    }
}

fn make_folder(path: &Path, shared: bool) -> io::Result<()> {
    let made = fs::create_dir(path).and_then(|()| match shared {
        true => {
            fs::set_permissions(path, Permissions::from_mode(fs::metadata(path)?.mode() | 0o2070))
        }
        false => Ok(()),
    });
    allowing(&[libc::EEXIST], made)
}

fn sync(path: &Path) -> io::Result<()> {
    let file = File::open(path)?;
    file.sync_all().or_else(|error| match file.metadata() {
        // Some network file systems cannot sync a folder. Their renames are synchronous.
        Ok(found) if found.is_dir() => allowing(&[libc::EINVAL, libc::ENOTSUP], Err(error)),
        _ => Err(error),
    })
}

/// `create`, with the pieces first joined in aligned memory if `O_DIRECT` needs that.
fn create_from(worker: &Worker, path: &Path, pieces: &[Input], options: FileOptions) -> Result<()> {
    let pieces: Vec<&[u8]> = pieces.iter().map(|piece| &piece[..]).collect();
    let size = pieces.iter().map(|piece| piece.len()).sum();
    let is_aligned =
        pieces.first().is_some_and(|first| (first.as_ptr() as usize).is_multiple_of(PAGE));
    if is_aligned || !options.is_direct(size) {
        return create(path, &pieces, options);
    }
    let mut buffer = worker.buffer()?;
    let (joined, mut end) = (buffer.room(size)?, 0);
    for piece in pieces {
        joined[end..][..piece.len()].copy_from_slice(piece);
        end += piece.len();
    }
    create(path, &[joined], options)
}

/// Writes a new file. The caller removes what a failure leaves.
pub fn create(path: &Path, pieces: &[&[u8]], options: FileOptions) -> Result<()> {
    let write = || {
        let file = File::create_new(path)?;
        if options.shared {
            file.set_permissions(Permissions::from_mode(file.metadata()?.mode() | 0o060))?;
        }
        let mut end = 0;
        for piece in pieces {
            let is_direct = end == 0 && options.is_direct(piece.len());
            let done = if is_direct { write_direct(&file, piece)? } else { 0 };
            file.write_all_at(&piece[done..], (end + done) as u64)?;
            end += piece.len();
        }
        if options.stamp {
            let _ = file.set_modified(SystemTime::now()); // the kernel's own time also serves
        }
        if options.sync {
            file.sync_all()?;
        }
        sys::close(file)
    };
    write().map_err(|error| Error::from(error).at(path))
}

/// Writes the whole pages at the start of a file past the page cache, and returns how many bytes
/// that was. It is none where the file system refuses.
fn write_direct(file: &File, data: &[u8]) -> io::Result<usize> {
    let mut done = 0;
    let written = sys::set_direct(file, true)
        .and_then(|()| file.write_at(&data[..data.len() / PAGE * PAGE], 0))
        .map(|count| done = count);
    // EFAULT is for memory that a driver has mapped. None of these comes after any writing.
    allowing(&[libc::EINVAL, libc::EFAULT, libc::EINTR], written)?;
    sys::set_direct(file, false).map(|()| done)
}
