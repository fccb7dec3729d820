//! Which parts of a file an archive stores: all of it, or what one of GNU tar's four kinds of sparse map says.

use std::io;

use tar::{GnuExtSparseHeader, GnuSparseHeader, Header};

use super::{Archive, BLOCK, Kind, Records, cut_short, decimal, malformed};

const MAX_EXTENTS: u64 = 1 << 20;

impl Archive<'_> {
    /// Reads the map of the file that has begun, if it has one.
    pub(super) fn file(&mut self, header: &Header, records: &Records) -> io::Result<Kind> {
        let (len, map) = if let Some(gnu) = header.as_gnu().filter(|_| header.entry_type().is_gnu_sparse()) {
            let (mut map, mut more, mut is_extended) = (Vec::new(), GnuExtSparseHeader::new(), gnu.is_extended());
            add_extents(&mut map, &gnu.sparse)?;
            while is_extended {
                self.input.read_exact(more.as_mut_bytes()).map_err(|_| cut_short())?;
                add_extents(&mut map, more.sparse())?;
                is_extended = more.is_extended();
            }
            (gnu.real_size()?, map)
        } else if let Some(len) = records.get("GNU.sparse.realsize") {
            (decimal(len)?, self.leading_map()?)
        } else if let Some(len) = records.get("GNU.sparse.size") {
            let is_map = |key: &[u8]| matches!(key, b"GNU.sparse.map" | b"GNU.sparse.offset" | b"GNU.sparse.numbytes");
            let values = records.0.iter().filter(|(key, _)| is_map(key));
            let numbers = values.flat_map(|(_, value)| value.split(|&byte| byte == b',')).map(decimal);
            (decimal(len)?, numbers.collect::<io::Result<_>>()?)
        } else {
            (self.unread, vec![0, self.unread])
        };
        let extents: Vec<_> = map.as_chunks().0.iter().map(|&[offset, count]| (offset, count)).collect();
        let in_order = extents.iter().try_fold((0, 0), |(end, sum), &(offset, count)| {
            offset.checked_add(count).filter(|&next| offset >= end && next <= len).map(|next| (next, sum + count))
        });
        match in_order {
            Some((_, sum)) if sum == self.unread => Ok(Kind::File(len, extents)),
            _ => Err(malformed("sparse file")),
        }
    }

    /// The map of PAX's sparse format 1.0: a count and that many pairs, a number to a line, in whole blocks.
    fn leading_map(&mut self) -> io::Result<Vec<u64>> {
        let (mut numbers, mut digits) = (Vec::new(), Vec::new());
        loop {
            for byte in self.read(BLOCK.min(self.unread).max(1))? {
                if byte != b'\n' && digits.len() < 20 {
                    digits.push(byte);
                    continue;
                }
                numbers.push(decimal(&std::mem::take(&mut digits))?);
                if numbers[0] > MAX_EXTENTS {
                    return Err(too_many_extents());
                }
                if numbers.len() as u64 > 2 * numbers[0] {
                    return Ok(numbers.split_off(1));
                }
            }
        }
    }
}

fn add_extents(map: &mut Vec<u64>, extents: &[GnuSparseHeader]) -> io::Result<()> {
    for extent in extents.iter().filter(|extent| !extent.is_empty()) {
        map.extend([extent.offset()?, extent.length()?]);
    }
    if map.len() as u64 > 2 * MAX_EXTENTS { Err(too_many_extents()) } else { Ok(()) }
}

fn too_many_extents() -> io::Error {
    io::Error::other(format!("a sparse file has over {MAX_EXTENTS} parts"))
}
