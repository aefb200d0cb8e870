//! Why a job failed. Python decides what that means.

use std::io;
use std::path::{Path, PathBuf};

#[derive(Debug, Clone)]
pub enum Error {
    /// Stored bytes are wrong. The text completes a sentence whose subject is the file.
    Damaged(String),
    /// A system call failed with this `errno`.
    System(i32, Option<PathBuf>),
    Cancelled,
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub fn damaged(problem: impl Into<String>) -> Self {
        Self::Damaged(problem.into())
    }

    /// Names the file that a system call failed on.
    pub fn at(self, path: &Path) -> Self {
        match self {
            Self::System(code, None) => Self::System(code, Some(path.into())),
            other => other,
        }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        let otherwise = match error.kind() {
            io::ErrorKind::InvalidInput => libc::EINVAL,
            _ => libc::EIO,
        };
        Self::System(error.raw_os_error().unwrap_or(otherwise), None)
    }
}

/// The first `size` bytes of a reusable buffer. A failed allocation is an error, not an abort.
pub fn room(buffer: &mut Vec<u8>, size: usize) -> Result<&mut [u8]> {
    if let Some(more) = size.checked_sub(buffer.len()) {
        let out_of_memory = |_| Error::System(libc::ENOMEM, None);
        buffer.try_reserve_exact(more).map_err(out_of_memory)?;
        buffer.resize(size, 0);
    }
    Ok(&mut buffer[..size])
}
