//! Mounts the routes of each wire protocol, and the server's own.

use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::Uri;
use axum::routing::{get, post};
use weftline::protocol::{Handler, Protocol};

use crate::app::{App, RouteState};
use crate::{decisions, handlers, layers, response};

/// The wire protocols that the server speaks. The first one also gives its error shape and its API key header
/// to the server's own routes and to unknown paths.
static PROTOCOLS: &[&Protocol] = &[&weftline::openai::PROTOCOL];

pub(crate) fn router(app: Arc<App>) -> Router {
    let own_state = RouteState { app: app.clone(), protocol: PROTOCOLS[0] };
    let mut router = finish(own_routes(&own_state), own_state);
    for &protocol in PROTOCOLS {
        let state = RouteState { app: app.clone(), protocol };
        router = router.merge(finish(protocol_routes(&state), state));
    }
    router
}

fn own_routes(state: &RouteState) -> Router<RouteState> {
    Router::new()
        .route("/v1/systemone", layers::with_body(post(decisions::ask), state))
        .route("/health", get(handlers::health))
        .route("/metrics", get(handlers::report_metrics))
        .fallback(handlers::not_found)
}

fn protocol_routes(state: &RouteState) -> Router<RouteState> {
    let mut router = Router::new();
    for route in state.protocol.routes {
        router = match route.handler {
            Handler::Get(describe) => {
                let handler = move |State(state): State<RouteState>| async move {
                    response::json(&describe(&state.app.served))
                };
                router.route(route.path, get(handler))
            }
            Handler::GetNamedModel(describe) => {
                let handler = move |State(state): State<RouteState>, uri: Uri, name: handlers::PathName| {
                    handlers::get_named_model(state, describe, uri, name)
                };
                router.route(&format!("{}/{{*name}}", route.path), get(handler))
            }
            Handler::Post(read) => {
                let handler = move |State(state): State<RouteState>, request: Request| {
                    handlers::post(state, read, request)
                };
                router.route(route.path, layers::with_body(post(handler), state))
            }
        };
    }
    router
}

/// Adds what all routes have in common, with errors in the shape of the protocol in `state`.
fn finish(routes: Router<RouteState>, state: RouteState) -> Router {
    let routes = routes.method_not_allowed_fallback(handlers::wrong_method);
    layers::guarded(routes, &state).with_state(state)
}
