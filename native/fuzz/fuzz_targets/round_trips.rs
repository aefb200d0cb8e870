//! Encodes any content, as frames and as a patch, and requires that it decodes to the same.
#![no_main]

use casstore_native::format::codec::{self, Codec};
use casstore_native::format::index::{self, Index};
use casstore_native::format::patch::{self, Applier};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((choice, data)) = data.split_first() else { return };
    let width = 1 << (choice % 4);
    let size = (data.len() / 2).min(index::FRAME_BYTES) / width * width;
    if size == 0 {
        return;
    }
    let (old, new, mut codec) = (&data[..size], &data[size..2 * size], Codec::default());

    let patch = patch::encode(&mut codec, [old, new], width, usize::MAX, || Ok(()));
    let mut content = old.to_vec();
    Applier::new(&patch.unwrap().unwrap(), size).advance(&mut codec, &mut content).unwrap();
    assert_eq!(content, new);

    let mut frames = vec![0; codec::encoded_bound(size)];
    let (end, entries) = codec.encode(old, Some(width), &mut frames, || Ok(())).unwrap();
    let encoded = index::encode(&entries, &[0; 32], size, width);
    let (index, _) = Index::decode(&encoded, end + encoded.len()).unwrap();
    codec.decode(&index, 0, &frames[..end], &mut content, true).unwrap();
    assert_eq!(content, old);
});
