//! Accepts connections and drains them. `axum::serve` is not used, because it has no timeout for headers.

use std::time::Duration;

use axum::Router;
use axum::serve::Listener;
use futures_lite::future::or;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use socket2::SockRef;
use tokio::net::{TcpListener, TcpStream};
use tokio_io_timeout::TimeoutStream;

/// By default the kernel buffers megabytes for a connection. That is tens of thousands of tokens generated for
/// a client that does not read, before a write has to wait and the write timeout begins.
const SEND_BUFFER_BYTES: usize = 128 << 10;

/// How long a connection may wait for its client.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Timeouts {
    /// The time for the whole of the next request's headers.
    pub header: Duration,
    /// The time for the client to read any more of a response.
    pub write: Duration,
}

/// Serves until `stop` is ready, and returns when the requests that were open then have finished.
pub(crate) async fn serve(
    mut listener: TcpListener,
    router: Router,
    timeouts: Timeouts,
    stop: impl Future<Output = ()>,
) {
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(timeouts.header);
    let open = GracefulShutdown::new();
    let accept = async {
        loop {
            // Unlike the listener's own method, axum's retries after errors such as too many open files.
            let (stream, _) = Listener::accept(&mut listener).await;
            let stream = Box::pin(configure(stream, timeouts.write));
            let connection =
                http.serve_connection(TokioIo::new(stream), TowerToHyperService::new(router.clone()));
            // A connection's failure concerns only its client, so nothing waits for the result.
            tokio::spawn(open.watch(connection));
        }
    };
    or(stop, accept).await;
    drop(listener);
    open.shutdown().await;
}

/// A write that times out closes the connection, which cancels the replies that it was streaming.
fn configure(stream: TcpStream, write_timeout: Duration) -> TimeoutStream<TcpStream> {
    // A token must not wait for the next to fill a packet. Either option fails only if the client is gone.
    drop(stream.set_nodelay(true));
    drop(SockRef::from(&stream).set_send_buffer_size(SEND_BUFFER_BYTES));
    let mut stream = TimeoutStream::new(stream);
    stream.set_write_timeout(Some(write_timeout));
    stream
}
