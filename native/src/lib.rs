//! The native engine of casstore. Python plans a batch of jobs, and this crate executes it with
//! the GIL released. `casstore/_engine/interface.py` documents each batch.

pub mod error;
pub mod format;

#[cfg(feature = "python")]
mod batch;
#[cfg(feature = "python")]
mod bindings;
#[cfg(feature = "python")]
mod object;
#[cfg(feature = "python")]
mod pages;
#[cfg(feature = "python")]
mod pool;
#[cfg(feature = "python")]
#[allow(unsafe_code)]
mod sys;
