//! The text of a CSV file, from any store, compression and encoding.

use std::io::{self, Read};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use datafusion::common::runtime::SpawnedTask;
use datafusion::common::{Result, plan_err};
use encoding_rs::Encoding;
use encoding_rs_io::DecodeReaderBytesBuilder;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::{GetOptions, ObjectStoreExt};
use tokio::runtime::Handle;
use warpframe_kernels::csv::Source;
use warpframe_kernels::watch::{Activity, Watch};

use super::format::compression_of;
use super::listing::Listed;
use crate::joined;

/// A large remote file is fetched in parts of this size, several at a time.
const RANGE_BYTES: u64 = 8 << 20;
const CONCURRENT_RANGES: usize = 8;

/// While `watch` lasts, it hears how much of the files has been read.
pub(super) fn sources(files: &[Listed], encoding: Option<&'static Encoding>, watch: Watch) -> Vec<Box<dyn Source>> {
    let meter =
        Arc::new(Meter { bytes: AtomicU64::new(0), of: files.iter().map(|file| file.status.size).sum(), watch });
    let source = |file: &Listed| -> Box<dyn Source> {
        Box::new(File { file: file.clone(), encoding, runtime: Handle::current(), meter: meter.clone() })
    };
    files.iter().map(source).collect()
}

struct Meter {
    bytes: AtomicU64,
    of: u64,
    watch: Watch,
}

struct Metered<R>(R, Arc<Meter>);

impl<R: Read> Read for Metered<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (read, Meter { bytes, of, watch }) = (self.0.read(buffer)?, &*self.1);
        if watch.check().is_ok() {
            watch.report(Some(Activity::Surveying { bytes: bytes.fetch_add(read as u64, Relaxed), of: *of }));
        }
        Ok(read)
    }
}

struct File {
    file: Listed,
    encoding: Option<&'static Encoding>,
    runtime: Handle,
    meter: Arc<Meter>,
}

impl Source for File {
    fn name(&self) -> &str {
        &self.file.location.name
    }

    fn open(&self) -> io::Result<Box<dyn Read + Send>> {
        let stored: Box<dyn Read + Send> = match self.file.location.local_path() {
            Some(path) => Box::new(std::fs::File::open(path)?),
            None => {
                let parts = self.runtime.block_on(download(self.file.clone()))?;
                Box::new(Download { parts, part: Bytes::new(), runtime: self.runtime.clone() })
            }
        };
        let text = compression_of(self.name()).convert_read(Metered(stored, self.meter.clone()))?;
        let mut decoder = DecodeReaderBytesBuilder::new();
        Ok(Box::new(decoder.encoding(self.encoding).bom_override(true).utf8_passthru(true).strip_bom(true).build(text)))
    }
}

async fn download(Listed { location, status, .. }: Listed) -> Result<BoxStream<'static, Result<Bytes>>> {
    let (size, whole) = (status.size, location.clone());
    let fetch = move |start: u64| {
        let (location, version) = (location.clone(), status.e_tag.clone());
        async move {
            let range = GetOptions::new().with_range(Some(start..size.min(start + RANGE_BYTES)));
            let part = location.store.get_opts(&location.path, range).await?;
            match (part.meta.size, &part.meta.e_tag) == (size, &version) {
                true => Ok(part.bytes().await?),
                false => plan_err!("it changed while the statement ran"),
            }
        }
    };
    // Not every web server takes ranges.
    if size > RANGE_BYTES
        && let Ok(first) = fetch(0).await
    {
        let spawn = move |start| SpawnedTask::spawn(fetch(start));
        let rest =
            stream::iter((RANGE_BYTES..size).step_by(RANGE_BYTES as usize)).map(spawn).buffered(CONCURRENT_RANGES);
        let rest = rest.map(|part| joined(part)?);
        return Ok(stream::iter([Ok(first)]).chain(rest).boxed());
    }
    Ok(whole.store.get(&whole.path).await?.into_stream().err_into().boxed())
}

struct Download {
    parts: BoxStream<'static, Result<Bytes>>,
    part: Bytes,
    runtime: Handle,
}

impl Read for Download {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.part.is_empty()
            && let Some(part) = self.runtime.block_on(self.parts.try_next())?
        {
            self.part = part;
        }
        self.part.split_to(buffer.len().min(self.part.len())).as_ref().read(buffer)
    }
}
