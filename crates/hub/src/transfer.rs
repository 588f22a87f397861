//! Moving bytes: a whole file into a blob, resuming as far as is safe, or one range into memory.

use std::io::{self, Read};
use std::path::Path;
use std::time::Duration;

use crate::http::{self, Client, Extent, Response};
use crate::listing::Entry;
use crate::partial::{CHUNK, Partial};
use crate::{Error, Result, retry};

/// How often a download that is only waiting still gives the caller a chance to cancel.
pub(crate) const POLL: Duration = Duration::from_millis(50);

/// Told how many bytes of the file are there; fails to cancel.
pub(crate) type Report<'a> = &'a mut dyn FnMut(u64) -> Result<()>;

#[derive(Clone)]
pub(crate) struct Transfer {
    pub client: Client,
    pub url: String,
    pub entry: Entry,
}

impl Transfer {
    /// Downloads the file to `blob`, to which no other download may write.
    pub fn download(&self, blob: &Path, report: Report) -> Result<()> {
        match self.complete(blob, report) {
            // The fault may lie in what an earlier run left, which is gone now.
            Err(Error::Corrupt { .. }) => self.complete(blob, report),
            result => result,
        }
    }

    fn complete(&self, blob: &Path, report: Report) -> Result<()> {
        let mut partial = Partial::open(blob.into(), &self.entry, report)?;
        let mut backoff = retry::backoff();
        let mut furthest = partial.len;
        while partial.len < self.entry.size {
            let Err(error) = self.extend(&mut partial, report) else { continue };
            // A connection that keeps breaking is tried for as long as each try gains bytes.
            if partial.len > furthest {
                backoff = retry::backoff();
                furthest = partial.len;
            }
            let Some(pause) = backoff.next().filter(|_| retry::is_transient(&error)) else {
                return Err(error);
            };
            let pause = pause.max(retry::wait_asked_by(&error));
            for _ in 0..pause.as_millis().div_ceil(POLL.as_millis()) {
                report(partial.len)?;
                std::thread::sleep(POLL);
            }
        }
        partial.finish()
    }

    /// Appends the rest of the file, or as much as arrives before an error.
    fn extend(&self, partial: &mut Partial, report: Report) -> Result<()> {
        let mut body = self.request_rest(partial)?.into_body().into_reader();
        let mut buffer = vec![0; CHUNK];
        while partial.len < self.entry.size {
            let count = match body.read(&mut buffer) {
                Ok(0) => return Err(Error::unreachable(&self.url, "the connection closed early")),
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

    /// A response whose body continues `partial`, which is emptied if the server cannot continue it.
    fn request_rest(&self, partial: &mut Partial) -> Result<Response> {
        let mut whole = None;
        if partial.can_resume() {
            let range = format!("bytes={}-", partial.len);
            let mut headers = vec![("Range", range.as_str())];
            headers.extend(partial.version.as_deref().map(|version| ("If-Range", version)));
            let response = self.client.get(&self.url, &headers)?;
            let same_version =
                partial.version.as_deref().is_none_or(|old| http::version(&response) == Some(old));
            match self.start_of(&response) {
                Ok(start) if start == partial.len && same_version => return Ok(response),
                Ok(0) => whole = Some(response),
                _ => {}
            }
        }
        let response = whole.map_or_else(|| self.client.get(&self.url, &[]), Ok)?;
        if self.start_of(&response)? != 0 {
            return Err(Error::bad_response(&self.url, "it sent a part in place of the whole file"));
        }
        partial.restart(http::version(&response))?;
        Ok(response)
    }

    /// The offset of the body's first byte, provided that it comes from a file of the listed size.
    fn start_of(&self, response: &Response) -> Result<u64> {
        let listed = self.entry.size;
        match Extent::of(response) {
            Some(Extent { file_size: Some(size), .. }) if size != listed => Err(Error::bad_response(
                &self.url,
                format!("the file has {size} bytes, not the {listed} listed"),
            )),
            Some(extent) => Ok(extent.start),
            None => Err(Error::bad_response(&self.url, "it refused or mislabelled a byte range")),
        }
    }

    /// Fills `buffer`, which is not empty, from `offset` on.
    pub fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let range = format!("bytes={offset}-{}", offset + buffer.len() as u64 - 1);
        let response = self.client.get(&self.url, &[("Range", &range)])?;
        // A server without ranges sends the whole file, and what comes before the offset is dropped.
        let Some(early) = offset.checked_sub(self.start_of(&response)?) else {
            return Err(Error::bad_response(&self.url, "it sent another byte range than the one asked for"));
        };
        let mut body = response.into_body().into_reader();
        io::copy(&mut body.by_ref().take(early), &mut io::sink())
            .and_then(|_| body.read_exact(buffer))
            .map_err(|error| Error::unreachable(&self.url, error))?;
        // Seeing the end of the body returns the connection to the pool; failing to only costs a new one.
        drop(body.read(&mut [0]));
        Ok(())
    }
}
