//! Parses page headers, which the parquet crate keeps to itself. They are Thrift structs in the
//! compact protocol.

const MOST_DEPTH: usize = 16;

// Thrift's type numbers.
const STOP: u8 = 0;
const TRUE: u8 = 1;
const FALSE: u8 = 2;
const BYTE: u8 = 3;
const I16: u8 = 4;
const I32: u8 = 5;
const I64: u8 = 6;
const DOUBLE: u8 = 7;
const BINARY: u8 = 8;
const LIST: u8 = 9;
const SET: u8 = 10;
const STRUCT: u8 = 12;

// Parquet's encoding numbers.
pub(super) const PLAIN: usize = 0;
pub(super) const PLAIN_DICTIONARY: usize = 2;
pub(super) const RLE: usize = 3;
pub(super) const RLE_DICTIONARY: usize = 8;

#[derive(Debug, PartialEq)]
pub(super) enum PageKind {
    Dictionary,
    /// Levels and values are compressed together.
    DataV1 {
        level_encoding: usize,
    },
    /// The levels come first, uncompressed.
    DataV2 {
        repetition_bytes: usize,
        definition_bytes: usize,
        compressed: bool,
    },
    Other,
}

#[derive(Debug, PartialEq)]
pub(super) struct PageHeader {
    pub kind: PageKind,
    pub header_bytes: usize,
    pub stored_bytes: usize,
    pub plain_bytes: usize,
    /// NULLs included.
    pub values: usize,
    pub encoding: usize,
}

/// Reads a ULEB128 number.
pub(super) fn varint(bytes: &mut &[u8]) -> Option<u64> {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let byte = *bytes.split_off_first()?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}

/// The numbers and booleans of a struct, by field id. Negative numbers count as absent.
#[derive(Default)]
struct Fields([Option<usize>; 9]);

/// Reads a struct. `nested` gets the fields of each struct directly inside it.
fn read_struct(bytes: &mut &[u8], depth: usize, nested: &mut dyn FnMut(u64, Fields)) -> Option<Fields> {
    let (mut fields, mut id) = (Fields::default(), 0u64);
    loop {
        let byte = *bytes.split_off_first()?;
        let kind = byte & 0xf;
        id = match byte >> 4 {
            _ if kind == STOP => return Some(fields),
            0 => varint(bytes)? >> 1,
            step => id.checked_add(step.into())?,
        };
        let value = match kind {
            TRUE | FALSE => Some(usize::from(kind == TRUE)),
            I32 => Some(varint(bytes)?).filter(|n| n % 2 == 0 && *n < 1 << 32).map(|n| n as usize / 2),
            STRUCT => {
                nested(id, read_struct(bytes, depth.checked_sub(1)?, &mut |_, _| {})?);
                None
            }
            _ => skip(bytes, kind, depth).map(|()| None)?,
        };
        if let Some(field) = fields.0.get_mut(id as usize) {
            *field = value;
        }
    }
}

fn skip(bytes: &mut &[u8], kind: u8, depth: usize) -> Option<()> {
    let length = match kind {
        TRUE | FALSE | BYTE => 1,
        DOUBLE => 8,
        I16 | I32 | I64 => varint(bytes).map(|_| 0)?,
        BINARY => varint(bytes)? as usize,
        STRUCT => read_struct(bytes, depth.checked_sub(1)?, &mut |_, _| {}).map(|_| 0)?,
        LIST | SET => {
            let byte = *bytes.split_off_first()?;
            let count = if byte >> 4 == 0xf { varint(bytes)? } else { (byte >> 4).into() };
            (0..count).try_for_each(|_| skip(bytes, byte & 0xf, depth.checked_sub(1)?))?;
            0
        }
        _ => return None,
    };
    bytes.split_off(..length).map(drop)
}

impl PageHeader {
    /// `None` if the header is damaged, or goes on past `bytes`.
    /// How many bytes are never compressed, and whether the others may be.
    pub fn plain_start(&self) -> (usize, bool) {
        match self.kind {
            PageKind::DataV2 { repetition_bytes, definition_bytes, compressed } => {
                (repetition_bytes + definition_bytes, compressed)
            }
            _ => (0, true),
        }
    }

    pub fn parse(bytes: &[u8]) -> Option<PageHeader> {
        let (mut rest, mut details) = (bytes, None);
        let Fields(page) = read_struct(&mut rest, MOST_DEPTH, &mut |id, fields| details = Some((id, fields)))?;
        let (kind, values, encoding) = match (page[1]?, details) {
            (0, Some((5, Fields(data)))) => (PageKind::DataV1 { level_encoding: data[3]? }, data[1]?, data[2]?),
            (2, Some((7, Fields(dictionary)))) => (PageKind::Dictionary, dictionary[1]?, dictionary[2]?),
            (3, Some((8, Fields(data)))) => {
                let kind = PageKind::DataV2 {
                    definition_bytes: data[5]?,
                    repetition_bytes: data[6]?,
                    compressed: data[7] != Some(0),
                };
                (kind, data[1]?, data[4]?)
            }
            (0 | 2 | 3, _) => return None,
            _ => (PageKind::Other, 0, PLAIN),
        };
        Some(PageHeader {
            kind,
            header_bytes: bytes.len() - rest.len(),
            plain_bytes: page[2]?,
            stored_bytes: page[3]?,
            values,
            encoding,
        })
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};

    use super::*;

    /// A V1 page of 100 PLAIN values, 400 bytes stored in 300, with statistics.
    const HEADER: &[u8] = &[
        0x15, 0, 0x15, 0xa0, 6, 0x15, 0xd8, 4, 0x2c, 0x15, 0xc8, 1, 0x15, 0, 0x15, 6, 0x15, 6, 0x1c, 0x18, 2, 7, 7,
        0x26, 0, 0, 0, 0,
    ];

    #[test]
    fn reads_a_data_page_header_and_no_part_of_one() {
        let expected = PageHeader {
            kind: PageKind::DataV1 { level_encoding: RLE },
            header_bytes: HEADER.len(),
            stored_bytes: 300,
            plain_bytes: 400,
            values: 100,
            encoding: PLAIN,
        };
        assert_eq!(PageHeader::parse(&[HEADER, &[9, 9]].concat()), Some(expected));
        for cut in 0..HEADER.len() {
            assert_eq!(PageHeader::parse(&HEADER[..cut]), None);
        }
    }

    #[test]
    fn damaged_headers_stay_within_their_bytes() {
        let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(0);
        for _ in 0..50_000 {
            let mut bytes = HEADER.to_vec();
            for _ in 0..random.random_range(1..4) {
                bytes[random.random_range(0..HEADER.len())] = random.random();
            }
            if let Some(header) = PageHeader::parse(&bytes) {
                assert!(header.header_bytes <= bytes.len() && header.stored_bytes < 1 << 31);
            }
        }
        assert_eq!(PageHeader::parse(&[0x1c; 100_000]), None);
    }
}
