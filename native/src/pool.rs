//! Threads and buffers.
//!
//! Threads live for one batch, so there is none to lose in a fork or to stop at exit. A batch
//! starts one for each core, and more only while its jobs wait for the disk.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, Scope};
use std::time::Duration;

use crate::error::{Error, Result};
use crate::format::codec::Codec;
use crate::sys::Pages;

/// How many jobs of a process may hold chunk buffers at once.
const BUFFER_HOLDERS: usize = 12;
const POLL: Duration = Duration::from_millis(20);
/// Less work than this does not pay for starting a thread.
const BYTES_PER_THREAD: usize = 1 << 20;

/// Locks a mutex even if a job has panicked with it. The batch reports that panic.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

struct Semaphore(Mutex<usize>, Condvar);

impl Semaphore {
    fn new(permits: usize) -> Self {
        Self(Mutex::new(permits), Condvar::new())
    }

    fn acquire(&self, batch: &Batch) -> Result<()> {
        let mut permits = lock(&self.0);
        while *permits == 0 {
            batch.proceed()?;
            permits = self.1.wait_timeout(permits, POLL).unwrap_or_else(PoisonError::into_inner).0;
        }
        *permits -= 1;
        Ok(())
    }

    fn release(&self) {
        *lock(&self.0) += 1;
        self.1.notify_one();
    }
}

/// An item from a free list. Dropping it gives back the item, and the permit if it has one.
pub struct Loan<'a, T: Default>(T, &'a Mutex<Vec<T>>, Option<&'a Semaphore>);

impl<T: Default> Deref for Loan<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: Default> DerefMut for Loan<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

impl<T: Default> Drop for Loan<'_, T> {
    fn drop(&mut self) {
        lock(self.1).push(std::mem::take(&mut self.0));
        self.2.inspect(|permits| permits.release());
    }
}

/// What a thread needs to decode or encode one block.
#[derive(Default)]
pub struct Tools {
    pub codec: Codec,
    pub stored: Vec<u8>,
    pub block: Vec<u8>,
}

/// What all batches of one process share. A forked child makes its own.
pub struct Pool {
    most_helpers: usize,
    helpers: AtomicUsize,
    tools: Mutex<Vec<Tools>>,
    buffers: Mutex<Vec<Pages>>,
    buffer_permits: Semaphore,
}

impl Pool {
    pub fn new(most_helpers: usize) -> Self {
        Self {
            most_helpers,
            helpers: AtomicUsize::new(0),
            tools: Mutex::default(),
            buffers: Mutex::default(),
            buffer_permits: Semaphore::new(BUFFER_HOLDERS),
        }
    }
}

/// Adds one to a count, unless it has reached `most`.
fn reserve(count: &AtomicUsize, most: usize) -> bool {
    count.fetch_update(Relaxed, Relaxed, |count| (count < most).then_some(count + 1)).is_ok()
}

/// The state of one batch that its threads share with Python.
pub struct Batch {
    pool: Arc<Pool>,
    pub cores: usize,
    pub is_cancelled: AtomicBool,
    /// The bytes of the jobs that are done.
    pub progress: AtomicUsize,
}

impl Batch {
    pub fn new(pool: Arc<Pool>, cores: usize) -> Self {
        Self { pool, cores, is_cancelled: AtomicBool::new(false), progress: AtomicUsize::new(0) }
    }

    /// Fails once the batch is cancelled. Jobs ask before each block.
    pub fn proceed(&self) -> Result<()> {
        if self.is_cancelled.load(Relaxed) { Err(Error::Cancelled) } else { Ok(()) }
    }

    /// How many threads to keep busy with this many bytes.
    pub fn threads_for(&self, bytes: usize) -> usize {
        (bytes / BYTES_PER_THREAD).clamp(1, self.cores)
    }

    /// The threads of `map` for reading this many bytes. Where there is no telling when a read
    /// will wait, as on a network file system, a few more than cores run all the time.
    pub fn threads_to_read(&self, bytes: usize, can_tell_if_cold: bool) -> [usize; 2] {
        let busy = self.threads_for(bytes);
        match can_tell_if_cold || bytes <= BYTES_PER_THREAD {
            true => [busy, 12.max(self.cores + 8)],
            false => [busy.max(4); 2],
        }
    }

    /// Runs the jobs in order, with the calling thread taking part, and returns their results.
    ///
    /// `busy` threads compute at a time. There are up to `most` while some wait for the disk.
    pub fn map<J: Send, R: Send>(
        &self,
        jobs: &mut [J],
        [busy, most]: [usize; 2],
        work: impl Fn(&mut J, &Worker) -> Result<R> + Sync,
    ) -> Vec<Result<R>> {
        let mut results: Vec<_> = jobs.iter().map(|_| Err(Error::Cancelled)).collect();
        let queue = Mutex::new(jobs.iter_mut().zip(&mut results));
        let team = Team {
            batch: self,
            cores: Semaphore::new(busy),
            most: most.max(busy),
            threads: AtomicUsize::new(1),
            jobs_left: &|| lock(&queue).len(),
            run_next: &|worker| {
                let next = lock(&queue).next();
                next.map(|(job, result)| *result = work(job, worker)).is_some()
            },
        };
        thread::scope(|scope| {
            for _ in 1..busy.min((team.jobs_left)()) {
                team.add_thread(scope);
            }
            team.serve(scope);
        });
        results
    }
}

/// The threads of one call of `Batch::map`.
struct Team<'a> {
    batch: &'a Batch,
    cores: Semaphore,
    most: usize,
    threads: AtomicUsize,
    jobs_left: &'a (dyn Fn() -> usize + Sync),
    run_next: &'a (dyn Fn(&Worker) -> bool + Sync),
}

impl Team<'_> {
    fn serve<'scope>(&'scope self, scope: &'scope Scope<'scope, '_>) {
        let add_thread = || self.add_thread(scope);
        let worker = Worker { batch: self.batch, cores: &self.cores, add_thread: &add_thread };
        while self.batch.proceed().is_ok() && (self.run_next)(&worker) {}
    }

    /// Starts another thread if the limits allow. The batch finishes without it too.
    fn add_thread<'scope>(&'scope self, scope: &'scope Scope<'scope, '_>) {
        let Pool { helpers, most_helpers, .. } = &*self.batch.pool;
        let is_wanted = self.threads.load(Relaxed) < self.most && (self.jobs_left)() > 0;
        if !is_wanted || !reserve(helpers, *most_helpers) {
            return;
        }
        let serve = move || {
            self.serve(scope);
            helpers.fetch_sub(1, Relaxed);
        };
        if !reserve(&self.threads, self.most) || builder().spawn_scoped(scope, serve).is_err() {
            helpers.fetch_sub(1, Relaxed);
        }
    }
}

pub fn builder() -> thread::Builder {
    thread::Builder::new().name("casstore-engine".into())
}

/// A job's view of its batch. All jobs of a batch take a buffer and a core in the same order.
pub struct Worker<'a> {
    pub batch: &'a Batch,
    cores: &'a Semaphore,
    add_thread: &'a dyn Fn(),
}

impl<'a> Worker<'a> {
    /// Waits for a turn to compute. More at once than cores would only crowd the CPU's caches.
    pub fn core(&self) -> Result<Loan<'a, Tools>> {
        self.cores.acquire(self.batch)?;
        let free = &self.batch.pool.tools;
        Ok(Loan(lock(free).pop().unwrap_or_default(), free, Some(self.cores)))
    }

    /// Waits for a buffer that can hold a chunk.
    pub fn buffer(&self) -> Result<Loan<'a, Pages>> {
        let permits = &self.batch.pool.buffer_permits;
        permits.acquire(self.batch)?;
        let mut buffer = self.second_buffer();
        buffer.2 = Some(permits);
        Ok(buffer)
    }

    /// Another buffer for a job that holds one. It never waits.
    pub fn second_buffer(&self) -> Loan<'a, Pages> {
        let mut free = lock(&self.batch.pool.buffers);
        // Only the part that was ever used takes memory, so the most used one adds the least.
        free.sort_by_key(Pages::used);
        Loan(free.pop().unwrap_or_default(), &self.batch.pool.buffers, None)
    }

    /// Says that the job is about to wait for the disk, so that another thread can use the core.
    pub fn expect_wait(&self) {
        (self.add_thread)();
    }

    pub fn advance(&self, bytes: usize) {
        self.batch.progress.fetch_add(bytes, Relaxed);
    }
}
