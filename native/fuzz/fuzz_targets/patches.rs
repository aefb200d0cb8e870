//! Applies any bytes as a patch, at once and in parts. Both must give the same content, or damage.
#![no_main]

use casstore_native::error::Error;
use casstore_native::format::codec::Codec;
use casstore_native::format::patch::Applier;

const CONTENT_BYTES: usize = 4096;

fn apply(patch: &[u8], step: usize) -> Option<Vec<u8>> {
    let (mut content, mut codec) = (vec![0; CONTENT_BYTES], Codec::default());
    let mut applier = Applier::new(patch, CONTENT_BYTES);
    for stop in (step..CONTENT_BYTES).step_by(step).chain([CONTENT_BYTES]) {
        if let Err(error) = applier.advance(&mut codec, &mut content[..stop]) {
            assert!(matches!(error, Error::Damaged(_)));
            return None;
        }
    }
    Some(content)
}

libfuzzer_sys::fuzz_target!(|patch: &[u8]| {
    assert_eq!(apply(patch, CONTENT_BYTES), apply(patch, 200));
});
