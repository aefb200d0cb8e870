//! Patches: what to add to each number of a chunk, as an integer that wraps around.
//!
//! A patch is a run of segments. A dense one has a difference for each number in its range. A
//! sparse one has the differences that are not zero, and the gaps between their positions.

use std::ops::Range;

use multiversion::multiversion;

use super::codec::Codec;
use super::planes::{self, WIDTHS};
use super::{take, take_u32};
use crate::error::{Error, Result, room};

const HEADER_BYTES: usize = 18;
const GAP_BYTES: usize = 4;
const SCANNED_BYTES: usize = 512 << 10;
const SEGMENT_NUMBERS: usize = 1 << 15;
const SAMPLE_BYTES: usize = 16 << 10;
const LINE_BYTES: usize = 64;
const MOST_SEGMENT_NUMBERS: usize = 1 << 20;

/// An unsigned integer of `W` bytes.
trait Number<const W: usize> {
    /// The zigzag code of `new - old`: it maps 0, -1, 1, -2 to 0, 1, 2, 3.
    fn difference(old: [u8; W], new: [u8; W]) -> [u8; W];
    fn add(number: [u8; W], difference: [u8; W]) -> [u8; W];
    fn differs(old: [u8; W], new: [u8; W]) -> bool;
}

macro_rules! number {
    ($($word:ty, $signed:ty, $width:literal;)*) => {$(
        impl Number<$width> for $word {
            #[inline(always)]
            fn difference(old: [u8; $width], new: [u8; $width]) -> [u8; $width] {
                let change = <$signed>::from_le_bytes(new).wrapping_sub(<$signed>::from_le_bytes(old));
                (change << 1 ^ change >> (Self::BITS - 1)).to_le_bytes()
            }

            #[inline(always)]
            fn add(number: [u8; $width], difference: [u8; $width]) -> [u8; $width] {
                let zigzag = Self::from_le_bytes(difference);
                let change = zigzag >> 1 ^ (zigzag & 1).wrapping_neg();
                Self::from_le_bytes(number).wrapping_add(change).to_le_bytes()
            }

            #[inline(always)]
            fn differs(old: [u8; $width], new: [u8; $width]) -> bool {
                Self::from_le_bytes(old) != Self::from_le_bytes(new)
            }
        }
    )*};
}

number!(u8, i8, 1; u16, i16, 2; u32, i32, 4; u64, i64, 8;);

macro_rules! for_width {
    ($width:expr, $function:ident($($argument:expr),*)) => {
        match $width {
            1 => $function::<u8, 1>($($argument),*),
            2 => $function::<u16, 2>($($argument),*),
            4 => $function::<u32, 4>($($argument),*),
            _ => $function::<u64, 8>($($argument),*),
        }
    };
}

/// The numbers of a segment that is being encoded.
#[derive(Default)]
struct Changes {
    first: usize,
    last: usize,
    /// Empty in a dense segment.
    gaps: Vec<[u8; GAP_BYTES]>,
    differences: Vec<u8>,
}

/// The patch from `old` to `new`, or `None` if it would have more than `limit` bytes.
///
/// It is dense if most numbers differ in a sample from the middle. `proceed` is asked before each
/// block.
pub fn encode(
    codec: &mut Codec,
    [old, new]: [&[u8]; 2],
    width: usize,
    limit: usize,
    proceed: impl Fn() -> Result<()>,
) -> Result<Option<Vec<u8>>> {
    let middle = new.len() / 2 / SAMPLE_BYTES * SAMPLE_BYTES;
    let sample = middle..new.len().min(middle + SAMPLE_BYTES);
    let (old_sample, new_sample) = (&old[sample.clone()], &new[sample.clone()]);
    let is_dense =
        2 * for_width!(width, count_changes(old_sample, new_sample)) > sample.len() / width;

    let (mut patch, mut split, mut changes) = (Vec::new(), Vec::new(), Changes::default());
    for start in (0..new.len()).step_by(SCANNED_BYTES) {
        proceed()?;
        let stop = new.len().min(start + SCANNED_BYTES);
        let (old, scanned) = (&old[start..stop], &new[start..stop]);
        if is_dense {
            for_width!(width, scan_dense(old, scanned, start / width, &mut changes));
        } else {
            for_width!(width, scan_sparse(old, scanned, start / width, &mut changes));
        }
        let count = changes.differences.len() / width;
        if count > 0 && (is_dense || count >= SEGMENT_NUMBERS || stop == new.len()) {
            append_segment(codec, &mut changes, width, &mut split, &mut patch)?;
            if patch.len() > limit {
                return Ok(None);
            }
        }
    }
    Ok(Some(patch))
}

fn count_changes<N: Number<W>, const W: usize>(old: &[u8], new: &[u8]) -> usize {
    let pairs = old.as_chunks().0.iter().zip(new.as_chunks().0);
    pairs.filter(|(old, new)| N::differs(**old, **new)).count()
}

#[multiversion(targets("x86_64+avx2"))]
fn scan_dense<N: Number<W>, const W: usize>(old: &[u8], new: &[u8], at: usize, out: &mut Changes) {
    (out.first, out.last) = (at, at + new.len() / W - 1);
    out.differences.resize(new.len(), 0);
    let pairs = old.as_chunks().0.iter().zip(new.as_chunks().0);
    for (difference, (old, new)) in out.differences.as_chunks_mut().0.iter_mut().zip(pairs) {
        *difference = N::difference(*old, *new);
    }
}

#[multiversion(targets("x86_64+avx2+bmi1"))]
fn scan_sparse<N: Number<W>, const W: usize>(old: &[u8], new: &[u8], at: usize, out: &mut Changes) {
    let (old, new) = (old.as_chunks::<W>().0, new.as_chunks::<W>().0);
    let mut note = |number: usize| {
        let position = at + number;
        if out.gaps.is_empty() {
            (out.first, out.last) = (position, position);
        }
        out.gaps.push(((position - out.last) as u32).to_le_bytes());
        out.differences.extend(N::difference(old[number], new[number]));
        out.last = position;
    };
    // A cache line at a time. One that differs gets a bit for each number, which saves branches.
    let per_line = LINE_BYTES / W;
    let lines = old.chunks_exact(per_line).zip(new.chunks_exact(per_line));
    for (line, (old, new)) in lines.enumerate() {
        if old.as_flattened().first_chunk::<LINE_BYTES>() == new.as_flattened().first_chunk() {
            continue;
        }
        let mut changed = 0u64;
        for number in 0..per_line {
            changed |= u64::from(N::differs(old[number], new[number])) << number;
        }
        while changed != 0 {
            note(line * per_line + changed.trailing_zeros() as usize);
            changed &= changed - 1;
        }
    }
    let rest = new.len() / per_line * per_line..new.len();
    rest.filter(|&number| N::differs(old[number], new[number])).for_each(note);
}

fn append_segment(
    codec: &mut Codec,
    changes: &mut Changes,
    width: usize,
    split: &mut Vec<u8>,
    patch: &mut Vec<u8>,
) -> Result<()> {
    let (gaps, differences) = (changes.gaps.as_flattened(), &changes.differences);
    let (count, split) = (differences.len() / width, room(split, gaps.len() + differences.len())?);
    planes::split(gaps, GAP_BYTES, &mut split[..gaps.len()]);
    planes::split(differences, width, &mut split[gaps.len()..]);
    patch.extend([u8::from(!gaps.is_empty()), width as u8]);
    for field in [changes.first, changes.last, count, 0] {
        patch.extend((field as u32).to_le_bytes());
    }
    let frame_at = patch.len();
    codec.compress_planes(split, count, patch)?;
    let frame_bytes = (patch.len() - frame_at) as u32;
    patch[frame_at - 4..frame_at].copy_from_slice(&frame_bytes.to_le_bytes());
    changes.gaps.clear();
    changes.differences.clear();
    Ok(())
}

fn misfit() -> Error {
    Error::damaged("has a patch that does not fit it")
}

/// Applies one patch from front to back, a part of the content at a time. The patches of a recipe
/// can then all be applied to a block while it is in the CPU's cache.
pub struct Applier<'a> {
    /// The segments that have not been decoded yet.
    rest: &'a [u8],
    content_bytes: usize,
    /// The bytes of the content that the current segment covers.
    covered: Range<usize>,
    width: usize,
    /// Empty in a dense segment.
    gaps: Vec<[u8; GAP_BYTES]>,
    differences: Vec<u8>,
    /// How many differences have been applied, and the position of the last of them.
    done: usize,
    position: usize,
}

impl<'a> Applier<'a> {
    pub fn new(patch: &'a [u8], content_bytes: usize) -> Self {
        let (gaps, differences) = (Vec::new(), Vec::new());
        let (covered, width, done, position) = (0..0, 1, 0, 0);
        Self { rest: patch, content_bytes, covered, width, gaps, differences, done, position }
    }

    /// Applies what is left of the patch to `front`, the start of the content. Its length is a
    /// multiple of 8, or that of all the content.
    pub fn advance(&mut self, codec: &mut Codec, front: &mut [u8]) -> Result<()> {
        loop {
            let stop = front.len().min(self.covered.end);
            for_width!(self.width, add(self, &mut front[..stop]));
            if self.covered.end > front.len() {
                return Ok(());
            }
            if self.done * self.width < self.differences.len() {
                return Err(misfit());
            }
            if self.rest.is_empty() {
                return Ok(());
            }
            self.decode_segment(codec)?;
        }
    }

    fn decode_segment(&mut self, codec: &mut Codec) -> Result<()> {
        let mut header = self.rest.split_off(..HEADER_BYTES).ok_or_else(misfit)?;
        let [kind, width] = take(&mut header).map(usize::from);
        let [first, last, count, frame_bytes] = [(); 4].map(|()| take_u32(&mut header));
        let frame = self.rest.split_off(..frame_bytes).ok_or_else(misfit)?;
        let (span, covered) = ((last + 1).saturating_sub(first), first * width..(last + 1) * width);
        // Segments come in order and are small, which bounds what a forged patch can ask for.
        let fits = WIDTHS.contains(&width)
            && self.content_bytes.is_multiple_of(width)
            && (self.covered.end <= covered.start && covered.end <= self.content_bytes)
            && (1..=span.min(MOST_SEGMENT_NUMBERS)).contains(&count)
            && (kind == 1 || (kind, count) == (0, span));
        if !fits {
            return Err(misfit());
        }
        let all = codec.decompress(frame, (kind * GAP_BYTES + width) * count)?;
        let planes: Vec<_> = all.chunks(count).collect();
        let (gaps, differences) = planes.split_at(kind * GAP_BYTES);
        self.gaps.resize(kind * count, [0; GAP_BYTES]);
        self.differences.resize(width * count, 0);
        if kind == 1 {
            planes::join(gaps, self.gaps.as_flattened_mut());
        }
        planes::join(differences, &mut self.differences);
        (self.covered, self.width, self.done, self.position) = (covered, width, 0, first);
        Ok(())
    }
}

/// Adds the remaining differences of the current segment that lie within `front`.
#[multiversion(targets("x86_64+avx2"))]
fn add<N: Number<W>, const W: usize>(at: &mut Applier, front: &mut [u8]) {
    let numbers = front.as_chunks_mut::<W>().0;
    let differences = &at.differences.as_chunks::<W>().0[at.done..];
    let (mut position, mut count) = (at.position, 0);
    if at.gaps.is_empty() {
        let numbers = numbers.get_mut(position + at.done..).unwrap_or_default();
        count = numbers.len().min(differences.len());
        for (number, difference) in numbers.iter_mut().zip(differences) {
            *number = N::add(*number, *difference);
        }
    } else {
        for (gap, difference) in at.gaps[at.done..].iter().zip(differences) {
            let next = position + u32::from_le_bytes(*gap) as usize;
            let Some(number) = numbers.get_mut(next) else { break };
            *number = N::add(*number, *difference);
            (position, count) = (next, count + 1);
        }
    }
    (at.position, at.done) = (position, at.done + count);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::noise;

    fn between(old: &[u8], new: &[u8], width: usize, limit: usize) -> Option<Vec<u8>> {
        encode(&mut Codec::default(), [old, new], width, limit, || Ok(())).unwrap()
    }

    fn applied(patch: &[u8], old: &[u8]) -> Result<Vec<u8>> {
        let mut content = old.to_vec();
        let (mut codec, mut applier) = (Codec::default(), Applier::new(patch, old.len()));
        for stop in (0..old.len()).step_by(1000).chain([old.len()]) {
            applier.advance(&mut codec, &mut content[..stop])?;
        }
        Ok(content)
    }

    fn changed(old: &[u8], every: usize) -> Vec<u8> {
        let mut new = old.to_vec();
        new.iter_mut().rev().step_by(every).for_each(|byte| *byte ^= 0x81);
        new
    }

    #[test]
    fn a_patch_turns_old_content_into_new() {
        for width in WIDTHS {
            for (count, every) in [(1, 1), (37, 9), (200_003, 1), (200_003, 19), (200_003, 9999)] {
                let old = noise(count * width, 255);
                let new = changed(&old, every);
                let patch = between(&old, &new, width, usize::MAX).unwrap();
                assert_eq!(
                    patch[0] == 0,
                    every < 2 * width,
                    "most numbers differ in a dense patch"
                );
                assert_eq!(applied(&patch, &old).unwrap(), new);
                assert_eq!(between(&old, &new, width, patch.len() - 1), None);
                assert_eq!(between(&old, &old, width, 0), Some(vec![]));
            }
        }
    }

    #[test]
    fn a_patch_cannot_ask_for_more_work_than_its_chunk_has() {
        let old = noise(4000, 255);
        let patch = between(&old, &changed(&old, 1), 4, usize::MAX).unwrap();
        assert!(matches!(applied(&patch.repeat(2), &old), Err(Error::Damaged(_))));
    }

    #[test]
    fn a_patch_that_is_cut_short_or_reaches_outside_is_damage() {
        let old = noise(4000, 255);
        let patch = between(&old, &changed(&old, 100), 4, usize::MAX).unwrap();
        for at in 1..patch.len() {
            assert!(matches!(applied(&patch[..at], &old), Err(Error::Damaged(_))));
        }
        assert!(matches!(applied(&patch, &old[..2000]), Err(Error::Damaged(_))));
    }
}
