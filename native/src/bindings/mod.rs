//! The Python module: starts batches, and hands their results back.

mod jobs;

use std::fs::FileTimes;
use std::panic::{self, AssertUnwindSafe};
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, SystemTime};

use pyo3::IntoPyObjectExt;
use pyo3::exceptions::{PyOSError, PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyEllipsis, PyList, PyTuple};

use crate::batch::chunk::{Check, Files};
use crate::batch::files::{self, Answer, Call, FileOptions};
use crate::batch::read::{self, Destination};
use crate::batch::records::{self, Pack, Rest, Stack};
use crate::batch::verify::{self, Verify};
use crate::batch::write::{self, Write, Writer};
use crate::batch::{diff, hash};
use crate::error::{Error, Result};
use crate::format::checksums::{self, Hashes};
use crate::object::Folder;
use crate::pool::{self, Batch, Pool, lock};
use crate::sys::{self, BriefOutput, Input, Output};

type Object = Py<PyAny>;
/// Converts a batch's results. It owns the jobs, so that their buffers are released with the GIL.
type Finish = Box<dyn FnOnce(Python) -> PyResult<Object> + Send>;
type Work = Box<dyn FnOnce(&Batch) -> Finish + Send>;

/// Up to this size, hashing takes less time than handing the GIL over does.
const KEEP_GIL_BYTES: usize = 1 << 20;

struct Shared {
    batch: Batch,
    work: Mutex<Option<Work>>,
    finish: Mutex<Option<Finish>>,
    finished: Condvar,
}

impl Shared {
    fn run(&self) {
        let Some(work) = lock(&self.work).take() else {
            return;
        };
        let finish = panic::catch_unwind(AssertUnwindSafe(|| work(&self.batch)));
        let failed = |_: Python| Err(PyRuntimeError::new_err("casstore's native engine has a bug"));
        *lock(&self.finish) = Some(finish.unwrap_or_else(|_| Box::new(failed)));
        self.finished.notify_all();
    }
}

/// A batch that is ready to run.
#[pyclass(frozen)]
struct Task {
    shared: Arc<Shared>,
    process: u32,
}

#[pymethods]
impl Task {
    /// Runs it on the calling thread.
    fn run(&self, py: Python) {
        py.detach(|| self.shared.run());
    }

    /// Runs it on a new thread, or on this one if none can be started.
    fn start(&self, py: Python) {
        let shared = self.shared.clone();
        if pool::builder().spawn(move || shared.run()).is_err() {
            self.run(py);
        }
    }

    /// Waits at most this many seconds for it to end, and says whether it has.
    fn wait(&self, py: Python, seconds: f64) -> PyResult<bool> {
        if std::process::id() != self.process {
            return Err(PyRuntimeError::new_err("a forked child cannot finish its parent's call"));
        }
        let Shared { finish, finished, .. } = &*self.shared;
        let wait = || {
            let timeout = Duration::from_secs_f64(seconds);
            drop(finished.wait_timeout_while(lock(finish), timeout, |finish| finish.is_none()));
        };
        if lock(finish).is_none() {
            py.detach(wait);
        }
        Ok(lock(finish).is_some())
    }

    fn __enter__(&self) {}

    /// Cancels it, and waits until it touches no buffer and no file. No signal ends that wait.
    fn __exit__(&self, py: Python, _kind: Object, _error: Object, _traceback: Object) {
        let Shared { batch, work, finish, finished } = &*self.shared;
        batch.is_cancelled.store(true, Relaxed);
        if std::process::id() != self.process {
            return;
        }
        let unstarted = lock(work).take();
        if unstarted.is_none() && lock(finish).is_none() {
            py.detach(|| {
                let guard = finished.wait_while(lock(finish), |finish| finish.is_none());
                drop(guard.unwrap_or_else(PoisonError::into_inner));
            });
        }
        let _released = lock(finish).replace(Box::new(|py| Ok(py.None())));
    }

    #[getter]
    fn progress(&self) -> usize {
        self.shared.batch.progress.load(Relaxed)
    }

    /// The results of a batch that has ended. They can be taken once.
    fn results(&self, py: Python) -> PyResult<Object> {
        let finish = lock(&self.shared.finish).replace(Box::new(|py| Ok(py.None())));
        finish.ok_or_else(|| PyRuntimeError::new_err("the batch has not ended"))?(py)
    }
}

/// How a job's result appears in Python.
trait ToPython: Send + 'static {
    fn convert(self, py: Python) -> PyResult<Object>;
}

impl<T: ToPython> ToPython for Result<T> {
    fn convert(self, py: Python) -> PyResult<Object> {
        match self {
            Ok(value) => value.convert(py),
            Err(Error::Damaged(problem)) => problem.into_py_any(py),
            Err(Error::Cancelled) => PyEllipsis::get(py).into_py_any(py),
            Err(Error::System(code, path)) => {
                let text = py.import("os")?.call_method1("strerror", (code,))?;
                let path = path.map(|path| path.into_os_string());
                py.get_type::<PyOSError>().call1((code, text, path))?.into_py_any(py)
            }
        }
    }
}

impl<T: ToPython> ToPython for Vec<Result<T>> {
    fn convert(self, py: Python) -> PyResult<Object> {
        let all: PyResult<Vec<_>> = self.into_iter().map(|each| each.convert(py)).collect();
        all?.into_py_any(py)
    }
}

macro_rules! to_python {
    ($($kind:ty, |$value:pat_param, $py:ident| $converted:expr;)*) => {$(
        impl ToPython for $kind {
            fn convert(self, $py: Python) -> PyResult<Object> {
                let $value = self;
                $converted.into_py_any($py)
            }
        }
    )*};
}

to_python! {
    (), |(), py| py.None();
    usize, |size, py| size;
    (usize, Vec<u8>), |encoded, py| encoded;
    Hashes, |Hashes { digest, checksums }, py| {
        let hex = |digest| blake3::Hash::from(digest).to_hex().to_string();
        (digest.map(hex).unwrap_or_default(), PyBytes::new(py, &checksums))
    };
    Vec<Vec<Rest>>, |stacks, py| stacks;
    write::Written, |(hashes, suffix), py| (hashes.convert(py)?, suffix);
    diff::Diffed, |(hashes, patch), py| (hashes.convert(py)?, patch);
    Answer, |answer, py| match answer {
        Answer::Nothing => py.None(),
        Answer::Status(status) => status.into_py_any(py)?,
        Answer::Handle(handle) => handle.into_py_any(py)?,
    };
    Vec<Vec<Result<Answer>>>, |stages, py| {
        stages.into_iter().map(|stage| stage.convert(py)).collect::<PyResult<Vec<_>>>()?
    };
}

/// The engine of one process. Each method prepares one kind of batch.
#[pyclass(frozen)]
struct Engine {
    pool: Arc<Pool>,
    cores: usize,
}

impl Engine {
    fn task<J: Send + 'static, R: ToPython>(
        &self,
        mut jobs: J,
        run: impl FnOnce(&Batch, &mut J) -> R + Send + 'static,
    ) -> Task {
        let work: Work = Box::new(move |batch| {
            let results = run(batch, &mut jobs);
            Box::new(move |py| {
                drop(jobs);
                results.convert(py)
            })
        });
        let shared = Shared {
            batch: Batch::new(self.pool.clone(), self.cores),
            work: Mutex::new(Some(work)),
            finish: Mutex::default(),
            finished: Condvar::new(),
        };
        Task { shared: Arc::new(shared), process: std::process::id() }
    }
}

#[pymethods]
impl Engine {
    #[new]
    fn new(cores: usize, most_threads: usize) -> Self {
        Self { pool: Arc::new(Pool::new(most_threads)), cores: cores.max(1) }
    }

    fn read(&self, jobs: jobs::Reads, files: Files, check: Check, to: Destination) -> Task {
        self.task((jobs.0, files), move |batch, (jobs, files)| {
            read::run(batch, jobs, files, check, to)
        })
    }

    fn stack(&self, jobs: Vec<Stack>) -> Task {
        self.task(jobs, |batch, jobs| records::run(batch, jobs))
    }

    fn verify(&self, jobs: Vec<Verify>, may_be_cold: bool) -> Task {
        self.task(jobs, move |batch, jobs| verify::run(batch, jobs, may_be_cold))
    }

    fn hash(&self, jobs: Vec<Input>, with_digest: bool) -> Task {
        self.task(jobs, move |batch, jobs| hash::run(batch, jobs, with_digest))
    }

    fn copy(&self, jobs: Vec<Vec<(Input, Output)>>) -> PyResult<Task> {
        jobs::require(jobs.iter().flatten().all(|(from, to)| from.len() == to.len()))?;
        Ok(self.task(jobs, |batch, jobs| hash::copy(batch, jobs)))
    }

    fn encode(&self, jobs: Vec<write::Encode>) -> PyResult<Task> {
        for (content, width, out) in &jobs {
            jobs::require_width(content.len(), *width)?;
            jobs::require(out.len() >= encoded_bound(content.len()))?;
        }
        Ok(self.task(jobs, |batch, jobs| write::encode(batch, jobs)))
    }

    fn write(
        &self,
        jobs: Vec<Write>,
        folder: Folder,
        compress: bool,
        options: FileOptions,
    ) -> Task {
        self.task(jobs, move |batch, jobs| Writer { folder, compress, options }.run(batch, jobs))
    }

    fn diff(&self, jobs: jobs::Diffs, files: Files, check: Check, budget: usize) -> Task {
        self.task((jobs.0, files), move |batch, (jobs, files)| {
            diff::run(batch, jobs, files, check, budget)
        })
    }

    fn call(&self, stages: Vec<Vec<Call>>) -> Task {
        self.task(stages, |batch, stages| files::run(batch, stages))
    }
}

/// The room that `Engine::encode` needs for this much content.
#[pyfunction]
fn encoded_bound(size: usize) -> usize {
    crate::format::codec::encoded_bound(size)
}

/// Whether content matches its one checksum, or else its digest.
#[pyfunction]
fn matches(py: Python, content: Bound<PyAny>, checksum: &[u8], digest: &[u8]) -> PyResult<bool> {
    let exported: Input;
    let content: &[u8] = match content.cast::<PyBytes>() {
        Ok(bytes) => bytes.as_bytes(), // quicker than the buffer protocol
        Err(_) => {
            exported = content.extract()?;
            &exported
        }
    };
    if digest.len() < 16 {
        return Err(PyValueError::new_err("a digest has at least 16 bytes"));
    }
    let hash = |_, needs_digest: bool| {
        Ok(match needs_digest {
            true => Hashes { digest: Some(blake3::hash(content).into()), checksums: Vec::new() },
            false => Hashes { digest: None, checksums: checksums::checksum(content).to_vec() },
        })
    };
    let verify = || checksums::verify(checksum, digest, hash).is_ok();
    Ok(if content.len() <= KEEP_GIL_BYTES { verify() } else { py.detach(verify) })
}

/// Reads one record into `outs`, and returns its rest. It keeps the GIL if that takes no waiting.
#[pyfunction]
fn read_record<'py>(
    pack: Pack,
    position: usize,
    starts: &Bound<'py, PyTuple>,
    outs: &Bound<'py, PyList>,
    rest_from: usize,
) -> PyResult<Option<Bound<'py, PyBytes>>> {
    jobs::require(starts.len() == outs.len())?;
    let Some(record) = pack.record(position) else {
        return Ok(None);
    };
    let py = outs.py();
    let mut outs = outs.iter().map(|out| BriefOutput::new(&out)).collect::<PyResult<Vec<_>>>()?;
    let fields =
        starts.iter().zip(&mut outs).map(|(start, out)| Ok((start.extract()?, out.bytes())));
    let mut fields = fields.collect::<PyResult<Vec<_>>>()?;
    let is_short = record.size <= KEEP_GIL_BYTES;
    let mut read = |may_wait| record.read(&mut fields, rest_from, may_wait, || Ok(()));
    let rest = match is_short.then(|| read(false)) {
        None | Some(Err(Error::System(..))) => py.detach(|| read(true)),
        Some(result) => result,
    };
    Ok(rest.ok().map(|rest| PyBytes::new(py, &rest)))
}

/// The content of a small file, if that takes no waiting. So the read can keep the GIL.
#[pyfunction]
fn read_if_cached(
    py: Python<'_>,
    path: PathBuf,
    max_bytes: u64,
    mark_used: bool,
) -> Option<Bound<'_, PyBytes>> {
    let file = sys::open_if_cached(&path)?;
    let size =
        file.metadata().ok().filter(|found| found.is_file() && found.len() <= max_bytes)?.len();
    let mut is_whole = false;
    let content = PyBytes::new_with(py, size as usize, |out| {
        is_whole = sys::read_if_cached(&file, out, 0);
        Ok(())
    });
    if is_whole && mark_used {
        // As in `files.mark_used`. This may wait for the file system's journal.
        let now = SystemTime::now();
        let times = FileTimes::new().set_modified(now).set_accessed(now + Duration::from_secs(1));
        let _ = py.detach(|| file.set_times(times).or_else(|_| sys::touch(&file)));
    }
    content.ok().filter(|_| is_whole)
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{Engine, Task, encoded_bound, matches, read_if_cached, read_record};
}
