//! Byte planes: plane `k` holds byte `k` of every number.
//!
//! The loops are written over whole words, so that the compiler vectorises them. Each is compiled
//! for several instruction sets, and the CPU's own is chosen at run time.

use multiversion::multiversion;

pub const WIDTHS: [usize; 4] = [1, 2, 4, 8];

/// Writes the `width` planes of `numbers` to `planes`, back to back.
#[multiversion(targets("x86_64+avx2"))]
pub fn split(numbers: &[u8], width: usize, planes: &mut [u8]) {
    macro_rules! plane {
        ($word:ty, $plane:ident, $k:ident) => {
            for (byte, number) in $plane.iter_mut().zip(numbers.as_chunks().0) {
                *byte = (<$word>::from_le_bytes(*number) >> (8 * $k)) as u8;
            }
        };
    }
    for (k, plane) in planes.chunks_mut(1.max(numbers.len() / width)).enumerate() {
        match width {
            1 => plane.copy_from_slice(numbers),
            2 => plane!(u16, plane, k),
            4 => plane!(u32, plane, k),
            _ => plane!(u64, plane, k),
        }
    }
}

/// The reverse of `split`. There is one plane for each byte of a number.
#[multiversion(targets("x86_64+avx2"))]
pub fn join(planes: &[&[u8]], numbers: &mut [u8]) {
    macro_rules! join {
        ($word:ty, $($k:literal)*) => {{
            let numbers = numbers.as_chunks_mut().0;
            let planes = [$(&planes[$k][..numbers.len()]),*];
            for at in 0..numbers.len() {
                numbers[at] = ($(<$word>::from(planes[$k][at]) << (8 * $k))|*).to_le_bytes();
            }
        }};
    }
    match planes.len() {
        1 => numbers.copy_from_slice(planes[0]),
        2 => join!(u16, 0 1),
        4 => join!(u32, 0 1 2 3),
        _ => join!(u64, 0 1 2 3 4 5 6 7),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::noise;

    #[test]
    fn plane_k_holds_byte_k_and_joins_back() {
        for (width, count) in WIDTHS.into_iter().flat_map(|w| [(w, 1), (w, 67), (w, 1000)]) {
            let numbers = noise(width * count, 255);
            let (mut planes, mut joined) = (vec![0; numbers.len()], vec![0; numbers.len()]);
            split(&numbers, width, &mut planes);
            let rows: Vec<_> = planes.chunks(count).collect();
            assert!((0..numbers.len()).all(|at| rows[at % width][at / width] == numbers[at]));
            join(&rows, &mut joined);
            assert_eq!(joined, numbers);
        }
    }
}
