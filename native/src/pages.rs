//! Huge pages under new arrays that are smaller than one, or that straddle them.
//!
//! A page fault for every 4 KiB costs about as much as the read and the hash together.
//! `MADV_HUGEPAGE` avoids them only in untouched 2 MiB frames, and the allocator writes a header
//! before each array. So frames with a header are collapsed just before they are filled.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Once;

use crate::sys::{Advice, HUGE_PAGE, advise};

const WORTHWHILE_BYTES: usize = 8 << 20;
const GAP_BYTES: usize = 128 << 10;

/// The frames under new arrays that are to be collapsed, by their numbers. Nothing here changes
/// what memory holds.
#[derive(Default)]
pub struct FreshMemory(HashMap<usize, Once>);

impl FreshMemory {
    pub fn new(arrays: Vec<Range<usize>>) -> Self {
        let mut frames = HashMap::new();
        if arrays.iter().map(Range::len).sum::<usize>() >= WORTHWHILE_BYTES {
            let shared = covered_frames(arrays.clone(), GAP_BYTES).flatten();
            frames.extend(shared.map(|frame| (frame, Once::new())));
        }
        // In the heap, this advice outlasts the arrays. So it is given only where it is enough.
        for inner in covered_frames(arrays, 0) {
            advise(inner.start * HUGE_PAGE..inner.end * HUGE_PAGE, Advice::HugePage);
            for frame in inner {
                frames.remove(&frame);
            }
        }
        Self(frames)
    }

    /// Puts huge pages under both ends of an array. No header lies between those.
    pub fn prepare(&self, array: Range<usize>) {
        for frame in [array.start / HUGE_PAGE, array.end / HUGE_PAGE] {
            if let Some(once) = self.0.get(&frame) {
                once.call_once(|| {
                    advise(frame * HUGE_PAGE..(frame + 1) * HUGE_PAGE, Advice::Collapse);
                });
            }
        }
    }
}

/// The runs of whole frames that arrays fill, if a gap of this size between two counts as filled.
fn covered_frames(mut arrays: Vec<Range<usize>>, gap: usize) -> impl Iterator<Item = Range<usize>> {
    arrays.sort_by_key(|array| array.start);
    arrays.dedup_by(|next, run| {
        let is_neighbour = next.start <= run.end + gap;
        if is_neighbour {
            run.end = run.end.max(next.end);
        }
        is_neighbour
    });
    let frames = arrays.into_iter().map(|run| run.start.div_ceil(HUGE_PAGE)..run.end / HUGE_PAGE);
    frames.filter(|frames| !frames.is_empty())
}
