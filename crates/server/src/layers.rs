//! The middleware in front of the handlers: the log, access control, CORS, the body's limits and zstd.

use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::{Method, StatusCode};
use axum::middleware::{self, Next};
use axum::response::Response;
use axum::routing::MethodRouter;
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};
use tower_http::decompression::RequestDecompressionLayer;
use tower_http::limit::RequestBodyLimitLayer;
use weftline::protocol::Handler;

use crate::app::App;
use crate::{body, metrics, request_log};

/// The paths that need no key, because health probes and metrics scrapers have none.
const OPEN_PATHS: [&str; 2] = ["/health", "/metrics"];

/// Puts the log, the metrics, the guard and CORS in front of every route of `router`, and of its fallbacks.
pub(crate) fn guarded(router: Router<Arc<App>>, app: &Arc<App>) -> Router<Arc<App>> {
    let cors_app = app.clone();
    let cors = CorsLayer::new()
        .allow_origin(AllowOrigin::predicate(move |origin, _| cors_app.guard.allows_origin(origin)))
        .allow_methods([Method::GET, Method::POST])
        .allow_headers(AllowHeaders::mirror_request());
    // A request passes these layers from first to last. A CORS preflight has no key, so it is answered first.
    router.layer((
        middleware::from_fn(request_log::log_request),
        middleware::map_response_with_state(app.metrics.clone(), metrics::count_response),
        middleware::from_fn_with_state(app.clone(), check_host_and_origin),
        cors,
        middleware::from_fn_with_state(app.clone(), check_key),
    ))
}

/// Receives the body of each request to `route`, which can then read it as a [`body::RequestBody`].
pub(crate) fn with_body(route: MethodRouter<Arc<App>>, app: &Arc<App>) -> MethodRouter<Arc<App>> {
    // A request passes these layers from first to last, so the last one limits the decompressed size.
    route.route_layer((
        middleware::from_fn_with_state(app.clone(), receive_body),
        RequestDecompressionLayer::new().pass_through_unaccepted(true),
        RequestBodyLimitLayer::new(app.body_limit),
    ))
}

async fn check_host_and_origin(State(app): State<Arc<App>>, request: Request, next: Next) -> Response {
    if let Err(error) = app.guard.check_host_and_origin(request.headers()) {
        return app.refuse(request.uri(), error);
    }
    let is_preflight = request.method() == Method::OPTIONS;
    let mut response = next.run(request).await;
    if is_preflight {
        // The CORS layer answers every preflight itself, with 200 and an empty body.
        *response.status_mut() = StatusCode::NO_CONTENT;
    }
    response
}

async fn check_key(State(app): State<Arc<App>>, request: Request, next: Next) -> Response {
    let uri = request.uri();
    let protocol = app.protocol_of(uri);
    // A browser cannot send a key when it opens a page.
    let mut static_routes =
        protocol.routes.iter().filter(|route| matches!(route.handler, Handler::Static { .. }));
    let is_open = OPEN_PATHS.contains(&uri.path()) || static_routes.any(|route| route.path == uri.path());
    if !is_open && let Err(error) = app.guard.check_key(protocol, app.protocols, request.headers()) {
        return app.refuse(uri, error);
    }
    next.run(request).await
}

async fn receive_body(State(app): State<Arc<App>>, request: Request, next: Next) -> Response {
    let uri = request.uri().clone();
    match body::receive(request, app.body_limit).await {
        Ok(request) => next.run(request).await,
        Err(error) => app.refuse(&uri, error),
    }
}
