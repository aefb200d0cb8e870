//! Decodes any bytes as a compressed file. The only allowed failure is damage.
#![no_main]

use casstore_native::error::{Error, Result};
use casstore_native::format::codec::Codec;
use casstore_native::format::index::Index;

fn decode(mut file: Vec<u8>) -> Result<()> {
    let (size, length) = (file.len(), Index::length(&file, file.len())?);
    // The index is sealed again, or the fuzzer would never get past its checksum.
    let seal = blake3::hash(&file[size - length..size - 32]);
    file[size - 32..].copy_from_slice(seal.as_bytes());
    let (index, _) = Index::decode(&file[size - length..], size)?;
    let (mut codec, width) = (Codec::default(), index.width());
    for (block, start) in (0..index.size()).step_by(index.block_bytes()).enumerate() {
        let stored = &file[index.span(block * width..(block + 1) * width)?];
        let mut out = vec![0; index.block_bytes().min(index.size() - start)];
        codec.decode(&index, block, stored, &mut out, false)?;
    }
    Ok(())
}

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    assert!(matches!(decode(file.to_vec()), Ok(()) | Err(Error::Damaged(_))));
});
