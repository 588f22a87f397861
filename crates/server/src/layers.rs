//! The middleware in front of the handlers: access control, CORS, the body's limits and zstd.

use axum::Router;
use axum::extract::{Request, State};
use axum::http::{Method, StatusCode};
use axum::middleware::{self, Next};
use axum::response::Response;
use axum::routing::MethodRouter;
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};
use tower_http::decompression::RequestDecompressionLayer;
use tower_http::limit::RequestBodyLimitLayer;

use crate::app::RouteState;
use crate::{body, metrics};

/// Puts the metrics, the guard and CORS in front of every route of `router`, and of its fallbacks.
pub(crate) fn guarded(router: Router<RouteState>, state: &RouteState) -> Router<RouteState> {
    let app = state.app.clone();
    let cors = CorsLayer::new()
        .allow_origin(AllowOrigin::predicate(move |origin, _| app.guard.allows_origin(origin)))
        .allow_methods([Method::GET, Method::POST])
        .allow_headers(AllowHeaders::mirror_request());
    // A request passes these layers from first to last. A CORS preflight has no key, so it is answered first.
    router.layer((
        middleware::map_response_with_state(state.app.metrics.clone(), metrics::count_response),
        middleware::from_fn_with_state(state.clone(), check_host_and_origin),
        cors,
        middleware::from_fn_with_state(state.clone(), check_key),
    ))
}

/// Receives the body of each request to `route`, which can then read it as a [`body::RequestBody`].
pub(crate) fn with_body(route: MethodRouter<RouteState>, state: &RouteState) -> MethodRouter<RouteState> {
    // A request passes these layers from first to last, so the last one limits the decompressed size.
    route.route_layer((
        middleware::from_fn_with_state(state.clone(), receive_body),
        RequestDecompressionLayer::new().pass_through_unaccepted(true),
        RequestBodyLimitLayer::new(state.app.body_limit),
    ))
}

async fn check_host_and_origin(State(state): State<RouteState>, request: Request, next: Next) -> Response {
    if let Err(error) = state.app.guard.check_host_and_origin(request.headers()) {
        return state.refuse(error);
    }
    let is_preflight = request.method() == Method::OPTIONS;
    let mut response = next.run(request).await;
    if is_preflight {
        // The CORS layer answers every preflight itself, with 200 and an empty body.
        *response.status_mut() = StatusCode::NO_CONTENT;
    }
    response
}

async fn check_key(State(state): State<RouteState>, request: Request, next: Next) -> Response {
    if let Err(error) = state.app.guard.check_key(state.protocol, request.uri().path(), request.headers()) {
        return state.refuse(error);
    }
    next.run(request).await
}

async fn receive_body(State(state): State<RouteState>, request: Request, next: Next) -> Response {
    match body::receive(request, state.app.body_limit).await {
        Ok(request) => next.run(request).await,
        Err(error) => state.refuse(error),
    }
}
