//! Mounts the routes of each wire protocol, and the server's own.

use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::routing::{get, post};
use weftline::protocol::{Handler, Protocol, Route};

use crate::app::App;
use crate::{decisions, handlers, layers};

/// The wire protocols that the server speaks. The first one also gives its error shape to the server's own routes,
/// and to unknown paths that are no closer to another protocol's.
pub(crate) static PROTOCOLS: &[&Protocol] = &[
    &weftline::openai::PROTOCOL,
    &weftline::openai::INFILL_PROTOCOL,
    &weftline::responses::PROTOCOL,
    &weftline::anthropic::PROTOCOL,
    &weftline::ollama::PROTOCOL,
    &crate::page::PROTOCOL,
];

pub(crate) fn router(app: Arc<App>) -> Router {
    let mut router = Router::new()
        .route("/v1/systemone", layers::with_body(post(decisions::ask), &app))
        .route("/health", get(handlers::health))
        .route("/metrics", get(handlers::report_metrics));
    for &protocol in app.protocols {
        for route in protocol.routes {
            router = mount(router, &app, protocol, route);
        }
    }
    let router = router.fallback(handlers::not_found).method_not_allowed_fallback(handlers::wrong_method);
    layers::guarded(router, &app).with_state(app)
}

fn mount(
    router: Router<Arc<App>>,
    app: &Arc<App>,
    protocol: &'static Protocol,
    route: &Route,
) -> Router<Arc<App>> {
    let handler = route.handler;
    let run =
        move |State(app): State<Arc<App>>, request: Request| handlers::run(app, protocol, handler, request);
    match handler {
        Handler::Get(_) | Handler::GetFromModel(_) | Handler::Static { .. } => {
            router.route(route.path, get(run))
        }
        Handler::GetNamedModel(_) => router.route(&format!("{}/{{*name}}", route.path), get(run)),
        Handler::Post(_) | Handler::CheckedPost(..) | Handler::PostAboutModel(_) => {
            router.route(route.path, layers::with_body(post(run), app))
        }
    }
}
