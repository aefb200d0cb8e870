//! All the unsafe code: buffers that Python lends, and the Linux calls that `std` lacks.

use std::ffi::CString;
use std::fs::File;
use std::io::{self, IoSliceMut};
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, Range};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::{ptr, slice};

use libc::c_int;
use pyo3::buffer::PyUntypedBuffer;
use pyo3::exceptions::PyValueError;
use pyo3::ffi;
use pyo3::prelude::*;

pub const PAGE: usize = 4096;
pub const HUGE_PAGE: usize = 2 << 20;

const SYS_CACHESTAT: libc::c_long = 451; // Linux 6.5, with the same number on every architecture
const AT_HANDLE_FID: c_int = 0x200;

/// Contiguous memory of a Python object. The object cannot free or resize it while this lives.
pub struct Buffer<const WRITABLE: bool>(PyUntypedBuffer);
pub type Input = Buffer<false>;
pub type Output = Buffer<true>;

impl<const WRITABLE: bool> FromPyObject<'_, '_> for Buffer<WRITABLE> {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let buffer = PyUntypedBuffer::get(&object)?;
        if !buffer.is_c_contiguous() || (WRITABLE && buffer.readonly()) {
            return Err(PyValueError::new_err("a buffer is strided, or read-only"));
        }
        Ok(Self(buffer))
    }
}

impl<const WRITABLE: bool> Deref for Buffer<WRITABLE> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self.0.len_bytes() {
            0 => &[],
            // SAFETY: the export keeps this range allocated. A program may write to an array while
            // it is being saved, so jobs copy such input once, and rely only on the copy.
            size => unsafe { slice::from_raw_parts(self.0.buf_ptr().cast(), size) },
        }
    }
}

impl DerefMut for Output {
    fn deref_mut(&mut self) -> &mut [u8] {
        match self.0.len_bytes() {
            0 => &mut [],
            // SAFETY: the range is allocated and writable. The planner gives it to one job only.
            size => unsafe { slice::from_raw_parts_mut(self.0.buf_ptr().cast(), size) },
        }
    }
}

impl AsRef<[u8]> for Input {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

/// Like `Output`, for the length of one call. It is quicker, and takes arrays of any dtype.
pub struct BriefOutput<'py>(Box<ffi::Py_buffer>, PhantomData<Python<'py>>);

impl<'py> BriefOutput<'py> {
    pub fn new(object: &Bound<'py, PyAny>) -> PyResult<Self> {
        let mut view = Box::new(ffi::Py_buffer::new());
        // SAFETY: the GIL is held. With no other flag, only contiguous memory is exported.
        match unsafe { ffi::PyObject_GetBuffer(object.as_ptr(), &mut *view, ffi::PyBUF_WRITABLE) } {
            0 => Ok(Self(view, PhantomData)),
            _ => Err(PyErr::fetch(object.py())),
        }
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        match self.0.len as usize {
            0 => &mut [],
            // SAFETY: the export keeps this range allocated, and the planner lends it only once.
            size => unsafe { slice::from_raw_parts_mut(self.0.buf.cast(), size) },
        }
    }
}

impl Drop for BriefOutput<'_> {
    fn drop(&mut self) {
        // SAFETY: the view was filled by `new`, and `'py` shows that the GIL is held.
        unsafe { ffi::PyBuffer_Release(&mut *self.0) };
    }
}

fn checked(result: impl Into<i64>) -> io::Result<()> {
    if result.into() < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Opens a second descriptor of a file that Python has open.
pub fn duplicate(fd: RawFd) -> io::Result<File> {
    checked(fd).map_err(|_| io::Error::from_raw_os_error(libc::EBADF))?;
    // SAFETY: the descriptor is not -1, and is used for one call, which fails if it is closed.
    Ok(unsafe { BorrowedFd::borrow_raw(fd) }.try_clone_to_owned()?.into())
}

/// Advice that never changes what memory holds.
#[derive(Clone, Copy)]
pub enum Advice {
    Random = 1,
    WillNeed = 3,
    HugePage = 14,
    PopulateRead = 22,
    PopulateWrite = 23,
    Collapse = 25,
}

/// Advises the kernel on the pages that hold these addresses. Returns whether it took the advice.
pub fn advise(addresses: Range<usize>, advice: Advice) -> bool {
    let start = addresses.start / PAGE * PAGE;
    // SAFETY: no `Advice` changes the content of memory, and the kernel checks the range.
    unsafe { libc::madvise(start as *mut _, addresses.end - start, advice as c_int) == 0 }
}

/// Whether the page in the middle of some memory is mapped already.
pub fn is_resident(memory: &[u8]) -> bool {
    let (page, mut state) = ((memory.as_ptr() as usize + memory.len() / 2) / PAGE * PAGE, 0u8);
    // SAFETY: the kernel checks the address, and writes one byte for the one page.
    unsafe { libc::mincore(page as *mut _, 1, &mut state) == 0 && state & 1 == 1 }
}

pub fn addresses(memory: &[u8]) -> Range<usize> {
    memory.as_ptr() as usize..memory.as_ptr() as usize + memory.len()
}

/// A private mapping, which is removed when it is dropped.
struct Mapping(Range<usize>);

impl Mapping {
    fn new(size: usize, protection: c_int, file: Option<(&File, usize)>) -> io::Result<Self> {
        let (fd, offset) = file.map_or((-1, 0), |(file, at)| (file.as_raw_fd(), at as libc::off_t));
        let flags = libc::MAP_PRIVATE | if fd < 0 { libc::MAP_ANONYMOUS } else { 0 };
        // SAFETY: the kernel chooses the address, so no existing memory is affected.
        match unsafe { libc::mmap(ptr::null_mut(), size, protection, flags, fd, offset) } {
            libc::MAP_FAILED => Err(io::Error::last_os_error()),
            start => Ok(Self(start as usize..start as usize + size)),
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this value owns the range, and no slice of it outlives the value.
        unsafe { libc::munmap(self.0.start as *mut _, self.0.len()) };
    }
}

/// Reusable memory in huge pages, aligned as `O_DIRECT` needs.
#[derive(Default)]
pub struct Pages(Option<Mapping>, usize);

impl Pages {
    /// The most room that was ever asked of it.
    pub fn used(&self) -> usize {
        self.1
    }

    pub fn room(&mut self, size: usize) -> io::Result<&mut [u8]> {
        self.1 = self.1.max(size);
        let mapping = match self.0.take() {
            Some(mapping) if mapping.0.len() >= size => mapping,
            _ => {
                let length = size.max(8 << 20).next_multiple_of(HUGE_PAGE);
                let mapping = Mapping::new(length, libc::PROT_READ | libc::PROT_WRITE, None)?;
                advise(mapping.0.clone(), Advice::HugePage);
                mapping
            }
        };
        // SAFETY: anonymous pages are initialised, and the slice borrows their only owner.
        Ok(unsafe { slice::from_raw_parts_mut(self.0.insert(mapping).0.start as *mut u8, size) })
    }
}

/// Brings a range of a file into the page cache, in huge pages. `offset` is a multiple of those.
///
/// Readahead would start again with small pages in every file, and a chunk ends before it gains
/// speed. The mapping is populated and never touched, so it cannot raise `SIGBUS`.
pub fn fetch(file: &File, offset: usize, size: usize) {
    // One huge page at a time, because what is mapped counts as the process's memory.
    let _ = (offset..offset + size).step_by(HUGE_PAGE).all(|start| {
        let range = start..(start + HUGE_PAGE).min(offset + size);
        let part = Mapping::new(range.len(), libc::PROT_READ, Some((file, start)));
        let steps: &[_] = match cached_pages(file, range) {
            Some(0) => &[Advice::HugePage, Advice::Random, Advice::PopulateRead],
            // Around a cached page no huge one fits, and populating would read page by page.
            _ => &[Advice::WillNeed],
        };
        part.is_ok_and(|part| steps.iter().all(|advice| advise(part.0.clone(), *advice)))
    });
}

/// Maps a file, copy-on-write, in place of `pages`. Returns false if they are left as they were.
pub fn map_over(file: &File, pages: &mut Output) -> io::Result<bool> {
    let (start, size) = (pages.as_mut_ptr().cast(), pages.len());
    let (protection, flags) =
        (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_FIXED);
    // SAFETY: the planner asks for this only with whole pages of a mapping that it has reserved for
    // the purpose. They stay readable and writable, and are unmapped with that mapping.
    if unsafe { libc::mmap(start, size, protection, flags, file.as_raw_fd(), 0) } == start {
        return Ok(true);
    }
    let error = io::Error::last_os_error();
    // SAFETY: this changes nothing. It fails if the call above has left a hole.
    let has_hole = unsafe { libc::msync(start, size, libc::MS_ASYNC) } != 0;
    if has_hole { Err(error) } else { Ok(false) }
}

/// How many pages of a range are in the page cache, if the kernel will say.
pub fn cached_pages(file: &File, range: Range<usize>) -> Option<u64> {
    let (range, mut counts) = ([range.start as u64, range.len() as u64], [0u64; 5]);
    // SAFETY: both arrays have the layout of the kernel's structures, and outlive the call.
    let result = unsafe { libc::syscall(SYS_CACHESTAT, file.as_raw_fd(), &range, &mut counts, 0) };
    checked(result).ok().map(|()| counts[0])
}

/// Opens a file if the kernel can find it without waiting for the disk. It needs Linux 5.12.
pub fn open_if_cached(path: &Path) -> Option<File> {
    let path = CString::new(path.as_os_str().as_bytes()).ok()?;
    let how =
        [(libc::O_RDONLY | libc::O_CLOEXEC | libc::O_NONBLOCK) as u64, 0, libc::RESOLVE_CACHED];
    let (call, from) = (libc::SYS_openat2, libc::AT_FDCWD);
    // SAFETY: the array has the layout of `struct open_how`, and both pointers outlive the call.
    let fd = unsafe { libc::syscall(call, from, path.as_ptr(), &how, size_of_val(&how)) };
    // SAFETY: the descriptor is new, so nothing else owns it.
    (fd >= 0).then(|| unsafe { File::from_raw_fd(fd as RawFd) })
}

/// Fills `out` from a file, and says whether all of that was in the page cache.
pub fn read_if_cached(file: &File, out: &mut [u8], offset: usize) -> bool {
    read_parts(file.as_raw_fd(), &mut [IoSliceMut::new(out)], offset, false).is_ok()
}

/// Fills the parts from consecutive bytes of a file that Python has open. Unless `may_wait`, it
/// fails if they are not in the page cache, or if the file system cannot tell.
pub fn read_parts(
    fd: RawFd,
    parts: &mut [IoSliceMut],
    at: usize,
    may_wait: bool,
) -> io::Result<()> {
    let mut at = libc::off_t::try_from(at).map_err(|_| io::ErrorKind::InvalidInput)?;
    if !may_wait {
        for group in parts.chunks_mut(libc::UIO_MAXIOV as usize) {
            let (vectors, count) = (group.as_ptr().cast(), group.len() as c_int);
            // SAFETY: `IoSliceMut` has the layout of `iovec`, and the parts are borrowed.
            let done = unsafe { libc::preadv2(fd, vectors, count, at, libc::RWF_NOWAIT) };
            checked(done as i64)?;
            if done as usize != group.iter().map(|part| part.len()).sum::<usize>() {
                return Err(io::Error::from_raw_os_error(libc::EAGAIN));
            }
            at += done as libc::off_t;
        }
        return Ok(());
    }
    let mut left: Vec<_> = parts.iter_mut().map(|part| IoSliceMut::new(part)).collect();
    let mut left = &mut left[..];
    while !left.is_empty() {
        let count = left.len().min(libc::UIO_MAXIOV as usize) as c_int;
        // SAFETY: as above.
        let done = unsafe { libc::preadv(fd, left.as_ptr().cast(), count, at) };
        match checked(done as i64) {
            Ok(()) if done == 0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            result => result?,
        }
        IoSliceMut::advance_slices(&mut left, done as usize);
        at += done as libc::off_t;
    }
    Ok(())
}

/// Sets a file's times to the kernel's, which is allowed on another user's writable file too.
pub fn touch(file: &File) -> io::Result<()> {
    // SAFETY: a null pointer stands for the current time.
    checked(unsafe { libc::futimens(file.as_raw_fd(), ptr::null()) })
}

pub fn set_direct(file: &File, direct: bool) -> io::Result<()> {
    let flags = if direct { libc::O_DIRECT } else { 0 };
    // SAFETY: `F_SETFL` takes an integer, and touches no memory.
    checked(unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETFL, flags) })
}

/// Closes a file and reports the error, which dropping it would not. NFS reports failed writes here.
pub fn close(file: File) -> io::Result<()> {
    // SAFETY: the descriptor is taken from its only owner.
    checked(unsafe { libc::close(file.into_raw_fd()) })
}

pub fn sync_file_system(fd: RawFd) -> io::Result<()> {
    // SAFETY: the call takes an integer, and touches no memory.
    checked(unsafe { libc::syncfs(fd) })
}

/// The file handle of a path, which differs from that of any later file at the same path.
pub fn handle_of(path: &Path) -> io::Result<Vec<u8>> {
    #[repr(C)]
    struct Handle(u32, c_int, [u8; 128]);
    let path = CString::new(path.as_os_str().as_bytes())?;
    let attempt = |flags: c_int| {
        let (mut handle, mut mount) = (Handle(128, 0, [0; 128]), 0 as c_int);
        let (call, from) = (libc::SYS_name_to_handle_at, libc::AT_FDCWD);
        // SAFETY: `Handle` has the layout of `struct file_handle`, and states its own capacity.
        checked(unsafe {
            libc::syscall(call, from, path.as_ptr(), &mut handle, &mut mount, flags)
        })?;
        Ok(handle.2[..handle.0 as usize].to_vec())
    };
    attempt(libc::AT_SYMLINK_FOLLOW).or_else(|error: io::Error| match error.kind() {
        io::ErrorKind::NotFound => Err(error),
        _ => attempt(libc::AT_SYMLINK_FOLLOW | AT_HANDLE_FID), // overlayfs needs this flag
    })
}
