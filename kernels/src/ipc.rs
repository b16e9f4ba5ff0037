//! arrow-rs allocates whatever an Arrow IPC message says that it needs, and an allocation that fails
//! ends the process. This checks those lengths first.

use std::io::{self, Read, Seek, SeekFrom};

use arrow::ipc::{Message, root_as_footer, root_as_message};

const FILE_MAGIC: &[u8; 6] = b"ARROW1";
const CONTINUATION: i32 = -1;
/// In the place of a buffer's length, where it is stored as it is.
const NOT_COMPRESSED: i64 = -1;

struct Input<R> {
    reader: R,
    length: i64,
}

fn damaged<T>(_: T) -> io::Error {
    io::Error::other("it is damaged")
}

impl<R: Read + Seek> Input<R> {
    /// The end of a range that lies inside the input.
    fn end_of(&self, start: i64, length: i64) -> io::Result<i64> {
        start
            .checked_add(length)
            .filter(|&end| start >= 0 && length >= 0 && end <= self.length)
            .ok_or(())
            .map_err(damaged)
    }

    fn bytes(&mut self, start: i64, length: i64) -> io::Result<Vec<u8>> {
        self.end_of(start, length)?;
        let mut bytes = vec![0; length as usize];
        self.reader.seek(SeekFrom::Start(start as u64))?;
        self.reader.read_exact(&mut bytes).map(|()| bytes)
    }

    fn array<const LENGTH: usize>(&mut self, start: i64) -> io::Result<[u8; LENGTH]> {
        self.bytes(start, LENGTH as i64)?.try_into().map_err(damaged)
    }

    /// Checks the message at `start`, whose body follows it unless a footer says where that is.
    /// Returns where the next one is, or `None` at the end of a stream.
    fn message(&mut self, mut start: i64, body: Option<i64>) -> io::Result<Option<i64>> {
        start += if i32::from_le_bytes(self.array(start)?) == CONTINUATION { 4 } else { 0 };
        let length = i32::from_le_bytes(self.array(start)?).into();
        if length == 0 {
            return Ok(None);
        }
        let bytes = self.bytes(start + 4, length)?;
        let (message, body) = (root_as_message(&bytes).map_err(damaged)?, body.unwrap_or(start + 4 + length));
        self.buffers(&message, body, usize::MAX)?;
        self.end_of(body, message.bodyLength()).map(Some)
    }

    /// Checks that the compressed buffers of a message can be allocated, and take at most `room` bytes.
    fn buffers(&mut self, message: &Message, body: i64, mut room: usize) -> io::Result<()> {
        let batch = message.header_as_record_batch().or_else(|| message.header_as_dictionary_batch()?.data());
        for buffer in
            batch.filter(|batch| batch.compression().is_some()).and_then(|batch| batch.buffers()).into_iter().flatten()
        {
            if buffer.length() > 0 {
                let claimed = i64::from_le_bytes(self.array(self.end_of(body, buffer.offset())?)?);
                let size = if claimed == NOT_COMPRESSED { 0 } else { claimed.try_into().map_err(damaged)? };
                room = room.checked_sub(size).ok_or(io::Error::other("it is too large once decompressed"))?;
                std::hint::black_box(&mut Vec::<u8>::new()).try_reserve_exact(size).map_err(damaged)?;
            }
        }
        Ok(())
    }
}

/// For one message that came by itself, and may decompress to `most_bytes`.
pub fn check_message(header: &[u8], body: &[u8], most_bytes: usize) -> io::Result<()> {
    let mut input = Input { length: body.len() as i64, reader: io::Cursor::new(body) };
    input.buffers(&root_as_message(header).map_err(damaged)?, 0, most_bytes)
}

/// For the file format and the stream format alike.
pub fn check_lengths(mut reader: impl Read + Seek) -> io::Result<()> {
    let mut input = Input { length: reader.seek(SeekFrom::End(0))? as i64, reader };
    if input.array(0)? != *FILE_MAGIC {
        let mut next = Some(0);
        while let Some(start) = next.filter(|&start| start < input.length) {
            next = input.message(start, None)?;
        }
        return Ok(());
    }
    let footer_end = input.length - FILE_MAGIC.len() as i64 - 4;
    let length = i32::from_le_bytes(input.array(footer_end)?).into();
    let bytes = input.bytes(footer_end - length, length)?;
    let footer = root_as_footer(&bytes).map_err(damaged)?;
    for block in footer.dictionaries().into_iter().chain(footer.recordBatches()).flatten() {
        let body = input.end_of(block.offset(), block.metaDataLength().into())?;
        input.end_of(body, block.bodyLength())?;
        input.message(block.offset(), Some(body))?;
    }
    Ok(())
}
