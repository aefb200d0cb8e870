//! One module for each kind of batch.

pub mod chunk;
pub mod diff;
pub mod files;
pub mod hash;
pub mod read;
pub mod records;
pub mod verify;
pub mod write;
