//! The byte layouts of `docs/format.md`: bytes in, bytes out, and no I/O.

pub mod checksums;
pub mod codec;
pub mod index;
pub mod patch;
pub mod planes;

/// Splits `N` bytes off the front of `data`, which the caller knows to be long enough.
fn take<const N: usize>(data: &mut &[u8]) -> [u8; N] {
    let (first, rest) = data.split_first_chunk().expect("the length was checked");
    *data = rest;
    *first
}

fn take_u32(data: &mut &[u8]) -> usize {
    u32::from_le_bytes(take(data)) as usize
}

/// Repeatable bytes for tests. A `mask` with few bits makes them compressible.
#[cfg(test)]
fn noise(size: usize, mask: u8) -> Vec<u8> {
    let mut bytes = vec![0; size];
    blake3::Hasher::new().finalize_xof().fill(&mut bytes);
    bytes.iter().map(|byte| byte & mask).collect()
}
