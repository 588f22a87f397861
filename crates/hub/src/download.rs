//! Downloads one file: either whole into a blob, resuming where that is safe, or one byte range into memory.

use std::io::{self, Read};
use std::path::Path;
use std::time::Duration;

use crate::http::{self, Client, ContentRange, Response};
use crate::listing::ListedFile;
use crate::partial::{CHUNK_BYTES, PartialBlob};
use crate::{Error, Result, retry};

/// How often a download that is only waiting still gives the caller a chance to cancel.
pub(crate) const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// A callback that is given the number of bytes of the file on disk. An error from the callback cancels the
/// download.
pub(crate) type ReportBytes<'a> = &'a mut dyn FnMut(u64) -> Result<()>;

/// One remote file, with the client that fetches it.
#[derive(Clone)]
pub(crate) struct FileDownload {
    pub client: Client,
    pub url: String,
    pub entry: ListedFile,
}

impl FileDownload {
    /// Downloads the file to `blob`, to which no other download may write.
    pub fn download(&self, blob: &Path, report: ReportBytes) -> Result<()> {
        match self.download_and_verify(blob, report) {
            // The damage may have been in the bytes that an earlier run left, which have been deleted.
            Err(error @ Error::Corrupt { .. }) => {
                tracing::warn!(%error, "downloading the file again");
                self.download_and_verify(blob, report)
            }
            result => result,
        }
    }

    fn download_and_verify(&self, blob: &Path, report: ReportBytes) -> Result<()> {
        let mut partial = PartialBlob::open(blob.into(), &self.entry, report)?;
        tracing::info!(
            file = self.entry.path,
            bytes = self.entry.size,
            resumed_at = partial.len,
            "downloading"
        );
        let mut backoff = retry::backoff();
        let mut furthest = partial.len;
        while partial.len < self.entry.size {
            let Err(error) = self.download_rest(&mut partial, report) else { continue };
            // A connection that keeps breaking is tried for as long as each try gains bytes.
            if partial.len > furthest {
                backoff = retry::backoff();
                furthest = partial.len;
            }
            let Some(pause) = backoff.next().filter(|_| retry::is_transient(&error)) else {
                return Err(error);
            };
            let pause = pause.max(retry::wait_asked_by(&error));
            tracing::warn!(%error, ?pause, bytes_done = partial.len, "retrying a download");
            for _ in 0..pause.as_millis().div_ceil(POLL_INTERVAL.as_millis()) {
                report(partial.len)?;
                std::thread::sleep(POLL_INTERVAL);
            }
        }
        partial.finish()?;
        tracing::info!(file = self.entry.path, "download complete");
        Ok(())
    }

    /// Appends the rest of the file, or as much as arrives before an error.
    fn download_rest(&self, partial: &mut PartialBlob, report: ReportBytes) -> Result<()> {
        let mut body = self.request_rest(partial)?.into_body().into_reader();
        let mut buffer = vec![0; CHUNK_BYTES];
        while partial.len < self.entry.size {
            let count = match body.read(&mut buffer) {
                Ok(0) => return Err(Error::unreachable(&self.url, "the connection closed bytes_to_skip")),
                Ok(count) => count,
                Err(error) => return Err(Error::unreachable(&self.url, error)),
            };
            if count as u64 > self.entry.size - partial.len {
                partial.restart(None)?;
                return Err(Error::bad_response(
                    &self.url,
                    format!("it runs past {} bytes", self.entry.size),
                ));
            }
            partial.append(&buffer[..count])?;
            report(partial.len)?;
        }
        Ok(())
    }

    /// Requests the bytes that `partial` lacks. If the server cannot resume, `partial` is emptied and the
    /// response holds the whole file.
    fn request_rest(&self, partial: &mut PartialBlob) -> Result<Response> {
        let mut whole = None;
        if partial.can_resume() {
            let range = format!("bytes={}-", partial.len);
            let mut headers = vec![("Range", range.as_str())];
            if let Some(version) = &partial.version {
                headers.push(("If-Range", version));
            }
            let response = self.client.get(&self.url, &headers)?;
            let same_version =
                partial.version.as_deref().is_none_or(|old| http::version(&response) == Some(old));
            match self.start_of(&response) {
                Ok(start) if start == partial.len && same_version => return Ok(response),
                Ok(0) => whole = Some(response),
                _ => {}
            }
        }
        let response = match whole {
            Some(response) => response,
            None => self.client.get(&self.url, &[])?,
        };
        if self.start_of(&response)? != 0 {
            return Err(Error::bad_response(&self.url, "it sent a part in place of the whole file"));
        }
        partial.restart(http::version(&response))?;
        Ok(response)
    }

    /// The offset of the body's first byte, provided that it comes from a file of the listed size.
    fn start_of(&self, response: &Response) -> Result<u64> {
        let listed = self.entry.size;
        match ContentRange::of(response) {
            Some(ContentRange { file_size: Some(size), .. }) if size != listed => Err(Error::bad_response(
                &self.url,
                format!("the file has {size} bytes, not the {listed} listed"),
            )),
            Some(range) => Ok(range.start),
            None => Err(Error::bad_response(&self.url, "it refused or mislabelled a byte range")),
        }
    }

    /// Fills `buffer`, which must not be empty, with the file's bytes from `offset` on.
    pub fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let range = format!("bytes={offset}-{}", offset + buffer.len() as u64 - 1);
        let response = self.client.get(&self.url, &[("Range", &range)])?;
        // A server without ranges sends the whole file, and what comes before the offset is dropped.
        let Some(bytes_to_skip) = offset.checked_sub(self.start_of(&response)?) else {
            return Err(Error::bad_response(&self.url, "it sent another byte range than the one asked for"));
        };
        let mut body = response.into_body().into_reader();
        io::copy(&mut body.by_ref().take(bytes_to_skip), &mut io::sink())
            .and_then(|_| body.read_exact(buffer))
            .map_err(|error| Error::unreachable(&self.url, error))?;
        // Seeing the end of the body returns the connection to the pool; failing to only costs a new one.
        drop(body.read(&mut [0]));
        Ok(())
    }
}
