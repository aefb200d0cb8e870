//! Turns content into zstd frames of byte planes, and back.

use zstd_safe::zstd_sys::ZSTD_EndDirective::{ZSTD_e_end, ZSTD_e_flush};
use zstd_safe::{CCtx, CParameter, DCtx, InBuffer, OutBuffer, ResetDirective, Strategy};

use super::index::{self, FRAME_BYTES, Index, VERBATIM_HEADER_BYTES};
use super::planes;
use crate::error::{Error, Result, room};

const TRIAL_BYTES: usize = 16 << 10;
const BLOCKS_PER_TRIAL: usize = 8;
const WORTH_COMPRESSING: f64 = 0.97;
const WORTH_MATCHING: f64 = 0.9;

#[derive(Clone, Copy)]
enum Method {
    /// Weights have skewed exponents but no repeats. With the match finder cut down, Huffman
    /// coding does all the work, which is both faster and smaller there.
    EntropyOnly,
    Fast,
    General,
}

/// One thread's zstd contexts and buffers. Each is allocated when it is first used.
#[derive(Default)]
pub struct Codec {
    compressors: [Option<CCtx<'static>>; 3],
    decompressor: Option<DCtx<'static>>,
    planes: Vec<u8>,
}

/// Only an allocation can fail in zstd's encoder, given room for the result.
fn out_of_memory<E>(_: E) -> Error {
    Error::System(libc::ENOMEM, None)
}

fn compressor<'a>(
    compressors: &'a mut [Option<CCtx<'static>>; 3],
    method: Method,
) -> Result<&'a mut CCtx<'static>> {
    let slot = &mut compressors[method as usize];
    if let Some(context) = slot {
        return Ok(context);
    }
    let parameters = match method {
        Method::EntropyOnly => vec![
            CParameter::Strategy(Strategy::ZSTD_fast),
            CParameter::MinMatch(7),
            CParameter::HashLog(6),
            CParameter::ChainLog(6),
            CParameter::SearchLog(1),
            CParameter::WindowLog(17),
        ],
        Method::Fast => vec![CParameter::CompressionLevel(1)],
        Method::General => vec![CParameter::CompressionLevel(3)],
    };
    let mut context = CCtx::try_create().ok_or(()).map_err(out_of_memory)?;
    for parameter in parameters {
        context.set_parameter(parameter).map_err(out_of_memory)?;
    }
    Ok(slot.insert(context))
}

/// The most that `Codec::encode` writes for this much content, plus room for the index.
pub fn encoded_bound(size: usize) -> usize {
    let frames = size / FRAME_BYTES + 8;
    let overhead = frames * (VERBATIM_HEADER_BYTES + index::ENTRY_BYTES) + index::FIXED_BYTES;
    size + overhead + zstd_safe::compress_bound(size.min(FRAME_BYTES))
}

fn write_verbatim(plane: &[u8], out: &mut [u8]) -> usize {
    let size = plane.len() as u32;
    out[..5].copy_from_slice(&[0x28, 0xB5, 0x2F, 0xFD, 0xA0]); // one segment, with a 4-byte size
    out[5..9].copy_from_slice(&size.to_le_bytes());
    out[9..12].copy_from_slice(&(size << 3 | 1).to_le_bytes()[..3]); // the last block, raw
    out[VERBATIM_HEADER_BYTES..][..plane.len()].copy_from_slice(plane);
    VERBATIM_HEADER_BYTES + plane.len()
}

impl Codec {
    /// Writes the frames of `content` to `out`. Returns their size and their index entries.
    ///
    /// `width` is the size of the numbers, or `None` for bytes of unknown kind. `proceed` is asked
    /// before each block.
    pub fn encode(
        &mut self,
        content: &[u8],
        width: Option<usize>,
        out: &mut [u8],
        proceed: impl Fn() -> Result<()>,
    ) -> Result<(usize, Vec<u8>)> {
        let (mut end, mut entries) = (0, Vec::new());
        let (count, mut methods) = (width.unwrap_or(1), [Some(Method::General); 8]);
        for (number, block) in content.chunks(count * FRAME_BYTES).enumerate() {
            proceed()?;
            let split = room(&mut self.planes, block.len())?;
            planes::split(block, count, split);
            for (plane, method) in split.chunks(block.len() / count).zip(&mut methods) {
                let out = &mut out[end..];
                let mut compress = |method, data: &[u8]| {
                    let context = compressor(&mut self.compressors, method)?;
                    context.compress2(out, data).map_err(out_of_memory)
                };
                if width.is_some() && number % BLOCKS_PER_TRIAL == 0 {
                    *method = choose(&plane[..plane.len().min(TRIAL_BYTES)], &mut compress)?;
                }
                let size = match method.map(|method| compress(method, plane)).transpose()? {
                    Some(size) if size < plane.len() => size,
                    _ => write_verbatim(plane, out),
                };
                index::add_entry(&mut entries, &out[..size]);
                end += size;
            }
        }
        Ok((end, entries))
    }

    /// Decodes one block of a compressed file into `out`. `stored` holds its frames.
    pub fn decode(
        &mut self,
        index: &Index,
        block: usize,
        mut stored: &[u8],
        out: &mut [u8],
        check_frames: bool,
    ) -> Result<()> {
        let (width, size) = (index.width(), out.len() / index.width());
        let mut found: [&[u8]; 8] = Default::default();
        let spare = room(&mut self.planes, out.len())?.chunks_mut(size);
        for ((number, plane), spare) in (block * width..).zip(&mut found).zip(spare) {
            let frame = stored.split_off(..index.span(number..number + 1)?.len());
            let frame = frame.ok_or_else(undecodable)?;
            if check_frames {
                index.check_frame(number, frame)?;
            }
            *plane = if frame.len() == size + VERBATIM_HEADER_BYTES {
                &frame[VERBATIM_HEADER_BYTES..]
            } else {
                decompress(&mut self.decompressor, frame, spare)?;
                spare
            };
        }
        planes::join(&found[..width], out);
        Ok(())
    }

    /// Appends one frame of all the planes, with each plane coded by its own statistics.
    pub fn compress_planes(&mut self, all: &[u8], count: usize, out: &mut Vec<u8>) -> Result<()> {
        let context = compressor(&mut self.compressors, Method::EntropyOnly)?;
        let (frame, size) = (&mut self.planes, all.len());
        let mut frame = OutBuffer::around(room(frame, zstd_safe::compress_bound(size) + 64)?);
        context.reset(ResetDirective::SessionOnly).map_err(out_of_memory)?;
        context.set_pledged_src_size(Some(size as u64)).map_err(out_of_memory)?;
        for (number, plane) in (1..).zip(all.chunks(count)) {
            let then = if number * count == size { ZSTD_e_end } else { ZSTD_e_flush };
            let left = context.compress_stream2(&mut frame, &mut InBuffer::around(plane), then);
            assert_eq!(left.map_err(out_of_memory)?, 0, "the frame has room");
        }
        out.extend(frame.as_slice());
        Ok(())
    }

    /// Decodes a frame that must hold exactly `size` bytes.
    pub fn decompress(&mut self, frame: &[u8], size: usize) -> Result<&[u8]> {
        require_frame_of(frame, size)?; // before anything is allocated for it
        let out = room(&mut self.planes, size)?;
        decompress(&mut self.decompressor, frame, out)?;
        Ok(out)
    }
}

/// Picks the method for a plane from a sample of it. `None` means that it is stored verbatim.
fn choose(
    sample: &[u8],
    compress: &mut impl FnMut(Method, &[u8]) -> Result<usize>,
) -> Result<Option<Method>> {
    let entropy_only = compress(Method::EntropyOnly, sample)?;
    if (compress(Method::Fast, sample)? as f64) < WORTH_MATCHING * entropy_only as f64 {
        return Ok(Some(Method::Fast));
    }
    if entropy_only as f64 >= WORTH_COMPRESSING * sample.len() as f64 {
        return Ok(None);
    }
    // A nearly constant sample says little about the rest, and matching is fast on such data.
    Ok(Some(if entropy_only > sample.len() / 8 { Method::EntropyOnly } else { Method::Fast }))
}

fn undecodable() -> Error {
    Error::damaged("has a frame that does not decode")
}

fn require_frame_of(frame: &[u8], size: usize) -> Result<()> {
    let stated = zstd_safe::get_frame_content_size(frame);
    let is_valid = stated.is_ok_and(|stated| stated == Some(size as u64))
        && zstd_safe::find_frame_compressed_size(frame) == Ok(frame.len());
    is_valid.then_some(()).ok_or_else(undecodable)
}

fn decompress(context: &mut Option<DCtx<'static>>, frame: &[u8], out: &mut [u8]) -> Result<()> {
    require_frame_of(frame, out.len())?;
    let context = match context {
        Some(context) => context,
        None => context.insert(DCtx::try_create().ok_or(()).map_err(out_of_memory)?),
    };
    let is_whole = context.decompress(out, frame) == Ok(out.len());
    is_whole.then_some(()).ok_or_else(undecodable)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::noise;

    fn encode_file(content: &[u8], width: Option<usize>) -> Vec<u8> {
        let mut file = vec![0; encoded_bound(content.len())];
        let (end, entries) = Codec::default().encode(content, width, &mut file, || Ok(())).unwrap();
        let index = index::encode(&entries, &[0; 32], content.len(), width.unwrap_or(1));
        [&file[..end], &index].concat()
    }

    fn decode_file(file: &[u8]) -> Result<Vec<u8>> {
        let length = Index::length(file, file.len())?;
        let (index, _) = Index::decode(&file[file.len() - length..], file.len())?;
        let (mut content, width) = (vec![0; index.size()], index.width());
        for (block, out) in content.chunks_mut(index.block_bytes()).enumerate() {
            let stored = &file[index.span(block * width..(block + 1) * width)?];
            Codec::default().decode(&index, block, stored, out, true)?;
        }
        Ok(content)
    }

    #[test]
    fn content_round_trips() {
        for width in [None, Some(1), Some(2), Some(4), Some(8)] {
            for (count, mask) in [(1, 255), (13, 0), (FRAME_BYTES + 1, 15), (FRAME_BYTES, 255)] {
                let content = noise(count * width.unwrap_or(1), mask);
                assert_eq!(decode_file(&encode_file(&content, width)).unwrap(), content);
            }
        }
    }

    #[test]
    fn every_flip_and_truncation_is_damage() {
        let file = encode_file(&noise(600, 0x11), Some(2));
        for at in 0..file.len() {
            let mut flipped = file.clone();
            flipped[at] ^= 1;
            assert!(matches!(decode_file(&flipped), Err(Error::Damaged(_))));
            assert!(matches!(decode_file(&file[..at]), Err(Error::Damaged(_))));
        }
    }
}
