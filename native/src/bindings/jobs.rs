//! Converts the jobs of `casstore/_engine/jobs.py`, and refuses any that would reach out of bounds.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyInt, PyString};

use crate::batch::chunk::{Check, Chunk, Content, Files, Pack};
use crate::batch::diff::{Diff, Version};
use crate::batch::files::{Call, FileOptions};
use crate::batch::read::{Cut, Destination, Read};
use crate::batch::records::{self, Stack};
use crate::batch::verify::{Place, Verify};
use crate::batch::write::Write;
use crate::format::checksums::Digest;
use crate::format::index::Index;
use crate::format::planes::WIDTHS;
use crate::object::{Folder, OpenData, OpenFile};
use crate::sys::{Input, Output};

type Any<'py> = Bound<'py, PyAny>;

pub struct Reads(pub Vec<Read>);
pub struct Diffs(pub Vec<Diff>);

fn invalid() -> PyErr {
    PyValueError::new_err("a job for casstore's engine is not valid")
}

pub fn require(holds: bool) -> PyResult<()> {
    holds.then_some(()).ok_or_else(invalid)
}

pub fn require_width(size: usize, width: Option<usize>) -> PyResult<()> {
    require(width.is_none_or(|width| WIDTHS.contains(&width) && size.is_multiple_of(width)))
}

fn digest(hex: &Any) -> PyResult<Digest> {
    Ok(blake3::Hash::from_hex(hex.extract::<&str>()?).map_err(|_| invalid())?.into())
}

fn content(chunk: &Any) -> PyResult<Content> {
    let py = chunk.py();
    Ok(Content {
        digest: digest(&chunk.getattr(intern!(py, "digest"))?)?,
        size: chunk.getattr(intern!(py, "size"))?.extract()?,
        checksums: chunk.getattr(intern!(py, "checksums"))?.extract()?,
    })
}

/// The packs of a batch so far, by the addresses of their Python objects, which it keeps alive.
#[derive(Default)]
struct Packs<'py>(HashMap<usize, (Any<'py>, Arc<Pack>)>);

impl<'py> Packs<'py> {
    fn pack(&mut self, object: Any<'py>) -> PyResult<Arc<Pack>> {
        let address = object.as_ptr() as usize;
        if let Some((_, pack)) = self.0.get(&address) {
            return Ok(pack.clone());
        }
        let pack = Arc::new(Pack(content(&object)?, OnceLock::new()));
        self.0.insert(address, (object, pack.clone()));
        Ok(pack)
    }

    fn chunk(&mut self, chunk: &Any<'py>) -> PyResult<Chunk> {
        let (content, recipe) = (content(chunk)?, chunk.getattr(intern!(chunk.py(), "recipe"))?);
        let Some((whole, listed)) = recipe.extract::<Option<(Any, Any)>>()? else {
            return Ok(Chunk { whole: content.digest, content, patches: None });
        };
        let mut patches = Vec::new();
        for patch in listed.try_iter()? {
            let (pack, start, size, _): (Any, u32, u32, Any) = patch?.extract()?;
            let (pack, range) = (self.pack(pack)?, start as usize..start as usize + size as usize);
            require(range.end <= pack.0.size)?;
            patches.push((pack, range));
        }
        let whole = digest(&whole.getattr(intern!(chunk.py(), "digest"))?)?;
        Ok(Chunk { content, whole, patches: Some(patches) })
    }

    fn read(&mut self, job: Any<'py>) -> PyResult<Read> {
        let (chunk, out, start, stop, cuts, applied): (
            Any,
            Output,
            _,
            _,
            Option<Vec<Cut>>,
            Option<_>,
        ) = job.extract()?;
        let chunk = self.chunk(&chunk)?;
        let size = chunk.content.size;
        require(start <= stop && stop <= size)?;
        let selected = match &cuts {
            None => Some(stop - start),
            Some(cuts) => {
                cuts.iter().try_fold(0usize, |sum, cut| sum.checked_add(cut.size_within(size)?))
            }
        };
        require(selected == Some(out.len()))?;
        require(applied.is_none() || (cuts.is_none() && out.len() == size))?;
        Ok(Read { chunk, out, start, stop, cuts, applied })
    }

    fn version(&mut self, version: Any<'py>) -> PyResult<Version> {
        Ok(match version.hasattr(intern!(version.py(), "recipe"))? {
            true => Version::Stored(self.chunk(&version)?),
            false => Version::Memory(version.extract()?),
        })
    }

    fn diff(&mut self, job: Any<'py>) -> PyResult<Diff> {
        let (old, new, width, limit, is_live) = job.extract()?;
        let (old, new) = (self.version(old)?, self.version(new)?);
        require(old.size() == new.size() && new.size() <= u32::MAX as usize)?;
        require_width(new.size(), Some(width))?;
        Ok(Diff { old, new, width, limit, is_live })
    }
}

macro_rules! from_python {
    ($($kind:ty, |$object:ident| $converted:expr;)*) => {$(
        impl FromPyObject<'_, '_> for $kind {
            type Error = PyErr;

            fn extract($object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
                $converted
            }
        }
    )*};
}

from_python! {
    Reads, |jobs| {
        let mut packs = Packs::default();
        jobs.try_iter()?.map(|job| packs.read(job?)).collect::<PyResult<_>>().map(Self)
    };
    Diffs, |jobs| {
        let mut packs = Packs::default();
        jobs.try_iter()?.map(|job| packs.diff(job?)).collect::<PyResult<_>>().map(Self)
    };
    Check, |number| {
        let all = [Self::Nothing, Self::Checksums, Self::Digest, Self::Frames];
        all.get(number.extract::<usize>()?).copied().ok_or_else(invalid)
    };
    Destination, |number| {
        let all = [Self::Existing, Self::Fresh, Self::Reserved];
        all.get(number.extract::<usize>()?).copied().ok_or_else(invalid)
    };
    Cut, |cut| {
        let (source, shape, strides, item_bytes, _, _): (_, Vec<_>, Vec<_>, _, Any, Any) = cut.extract()?;
        Ok(Self { source, axes: shape.into_iter().zip(strides).collect(), item_bytes })
    };
    Folder, |folder| folder.extract().map(|(path, may_be_cold)| Self { path, may_be_cold });
    FileOptions, |options| {
        options.extract().map(|(sync, direct_from_bytes, shared, stamp)| {
            Self { sync, direct_from_bytes, shared, stamp }
        })
    };
    Index, |index| {
        let size = |name: &str| index.getattr(name)?.extract::<usize>();
        let table = |name: &str| index.getattr(name)?.extract::<Input>().map(Box::new);
        let shape = [size("size")?, size("width")?, size("frame_bytes")?];
        Self::new(shape, table("entries")?, table("offsets")?).map_err(|_| invalid())
    };
    OpenFile, |file| {
        let (data, index, offset, may_be_cold): (Any, _, _, _) = file.extract()?;
        let data = match data.is_instance_of::<PyInt>() {
            true => OpenData::Descriptor(data.extract()?),
            false => OpenData::Memory(data.extract()?, offset),
        };
        Ok(Self { data, index, may_be_cold })
    };
    Files, |files| match files.cast::<PyDict>() {
        Ok(open) => {
            let pairs = open.iter().map(|(hex, file)| Ok((digest(&hex)?, file.extract()?)));
            pairs.collect::<PyResult<_>>().map(Self::Open)
        }
        Err(_) => files.extract().map(Self::Folder),
    };
    records::Pack, |pack| {
        let (fd, size, entries, checksums, verify) = pack.extract()?;
        Ok(Self { fd, size, entries, checksums, verify })
    };
    Stack, |job| {
        let (packs, positions, starts, outs, rest_from): (Vec<_>, Vec<_>, Vec<usize>, Vec<Output>, _) = job.extract()?;
        require(packs.len() == positions.len())?;
        let records: Vec<_> = packs.into_iter().zip(positions).collect();
        require(starts.len() == outs.len())?;
        require(outs.iter().all(|out| out.len().is_multiple_of(records.len())))?;
        Ok(Self { records, fields: starts.into_iter().zip(outs).collect(), rest_from })
    };
    Verify, |job| {
        let (file, hex, size, original): (Any, Any, _, _) = job.extract()?;
        let place = match file.is_instance_of::<PyString>() {
            true => Place::Path(file.extract()?),
            false => Place::Open(file.extract()?),
        };
        Ok(Self { place, digest: digest(&hex)?, size, original })
    };
    Write, |job| {
        let (content, width, location, unless): (Input, _, _, Option<Any>) = job.extract()?;
        require_width(content.len(), width)?;
        Ok(Self { content, width, location, unless: unless.as_ref().map(digest).transpose()? })
    };
    Call, |call| {
        let path = |at: usize| call.get_item(at)?.extract::<PathBuf>();
        Ok(match call.get_item(0)?.extract::<&str>()? {
            "status" => Self::Status(path(1)?),
            "identify" => Self::Identify(path(1)?),
            "create" => Self::Create(path(1)?, call.get_item(2)?.extract()?, call.get_item(3)?.extract()?),
            "make_folder" => Self::MakeFolder(path(1)?, call.get_item(2)?.extract()?),
            "rename" => Self::Rename(path(1)?, path(2)?),
            "link" => Self::Link(path(1)?, path(2)?),
            "unlink" => Self::Unlink(path(1)?),
            "sync" => Self::Sync(path(1)?),
            "sync_file_system" => Self::SyncFileSystem(call.get_item(1)?.extract()?),
            "fetch" => Self::Fetch(call.get_item(1)?.extract()?, call.get_item(2)?.extract()?),
            _ => return Err(invalid()),
        })
    };
}
