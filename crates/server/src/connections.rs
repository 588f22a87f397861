//! Accepting connections and draining them. `axum::serve` would wait for a request's headers for ever.

use std::time::Duration;

use axum::Router;
use axum::serve::Listener;
use futures_lite::future::or;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::sync::watch;

/// Serves until `stop` is ready, and ends when the requests that are then open have.
pub(crate) async fn serve(
    mut listener: TcpListener,
    router: Router,
    header_timeout: Duration,
    stop: impl Future<Output = ()>,
) {
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(header_timeout);
    // Each connection holds a receiver.
    let drain = watch::Sender::new(());
    let accept = async {
        loop {
            // Unlike the listener's own method, this one outlasts errors such as too many open files.
            let (stream, _) = Listener::accept(&mut listener).await;
            // A token must not wait for the next to fill a packet.
            drop(stream.set_nodelay(true));
            let connection =
                http.serve_connection(TokioIo::new(stream), TowerToHyperService::new(router.clone()));
            let mut draining = drain.subscribe();
            tokio::spawn(async move {
                let mut connection = std::pin::pin!(connection);
                tokio::select! {
                    _ = connection.as_mut() => return,
                    _ = draining.changed() => connection.as_mut().graceful_shutdown(),
                }
                // A connection's failure concerns only its client.
                drop(connection.await);
            });
        }
    };
    or(stop, accept).await;
    drop(listener);
    drain.send_replace(());
    drain.closed().await;
}
