//! Reads a request's body, selects the model that it names, and waits for that model to load.

use std::sync::Arc;

use serde_json::Value;
use weftline::protocol::{ApiError, ServedModel};

use crate::app::App;
use crate::body::{self, RequestBody};
use crate::pool::Lease;
use crate::request_log::RequestLog;

/// A parsed body that may name a model.
pub(crate) trait ModelRequest: Sized {
    fn parse(json: &str) -> Result<Self, ApiError>;

    /// The name that the client sent, which the server may replace with the model's full name.
    fn model_name(&mut self) -> Option<&mut String>;
}

impl ModelRequest for Value {
    fn parse(json: &str) -> Result<Self, ApiError> {
        body::parse(json)
    }

    fn model_name(&mut self) -> Option<&mut String> {
        if let Some(Value::String(name)) = self.get_mut("model") { Some(name) } else { None }
    }
}

/// A value that may hold a model, with the lease that keeps the model loaded. The lease is dropped last.
pub(crate) struct Leased<T> {
    pub value: T,
    pub lease: Arc<Lease>,
}

/// How far a request came in its first turn in the reading stage.
enum FirstTurn<T, F> {
    Done(T),
    /// The model is not loaded. The request waits as text, which takes far less memory than parsed JSON.
    NeedsLoad {
        json: String,
        work: F,
    },
}

/// Runs `work` in the reading stage, with the request in `body` and the model that it selects.
pub(crate) async fn with_model<R, T, F>(
    app: &Arc<App>,
    body: RequestBody,
    log: &RequestLog,
    work: F,
) -> Result<Leased<T>, ApiError>
where
    R: ModelRequest,
    T: Send + 'static,
    F: FnOnce(&ServedModel, R) -> Result<T, ApiError> + Send + 'static,
{
    let bytes = body.max_len();
    let first_turn = app.reading.run(bytes, {
        let app = app.clone();
        let log = log.clone();
        move || {
            let json = body.json_text()?;
            if app.logs_prompts {
                log.set_body(&json);
            }
            let mut request = R::parse(&json)?;
            let lease = lease_model(&app, request.model_name().map(|name| name.as_str()), &log)?;
            let value = match lease.served() {
                Some(served) => FirstTurn::Done(work(&served, with_full_name(request, &served))?),
                None => FirstTurn::NeedsLoad { json, work },
            };
            Ok(Leased { value, lease })
        }
    });
    let Leased { lease, value } = first_turn.await?;
    match value {
        FirstTurn::Done(value) => Ok(Leased { value, lease }),
        FirstTurn::NeedsLoad { json, work } => {
            let served = lease.loaded().await?;
            let second_turn = move || work(&served, with_full_name(R::parse(&json)?, &served));
            app.reading.run(bytes, holding(&lease, second_turn)).await
        }
    }
}

/// Takes a lease on the model `name`. A one-model server gives its model whatever the name. This reads the disk.
pub(crate) fn lease_model(app: &App, name: Option<&str>, log: &RequestLog) -> Result<Arc<Lease>, ApiError> {
    let name = name.filter(|name| !name.is_empty());
    if let Some(name) = name {
        log.set_model(name);
    }
    let entry = match app.pool.catalog.only() {
        Some(entry) => entry,
        None => app.pool.catalog.find(name)?,
    };
    log.set_model(entry.name());
    app.pool.lease(&entry)
}

/// Makes `work` keep a lease. Work on another thread goes on after its client has left, and still holds the model.
pub(crate) fn holding<T, F: FnOnce() -> Result<T, ApiError>>(
    lease: &Arc<Lease>,
    work: F,
) -> impl FnOnce() -> Result<Leased<T>, ApiError> + use<T, F> {
    let lease = lease.clone();
    move || Ok(Leased { value: work()?, lease })
}

/// Spells the model's name in `request` as [`ServedModel::check_name`] expects it. A wrong name stays as it is.
fn with_full_name<R: ModelRequest>(mut request: R, served: &ServedModel) -> R {
    if let Some(name) = request.model_name()
        && crate::catalog::is_name_for(name, served.name())
    {
        served.name().clone_into(name);
    }
    request
}
