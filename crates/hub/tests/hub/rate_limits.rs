//! Servers that ask for a wait. A request that comes too early is refused again, so the requests are counted.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use weftline_hub::Error;

use crate::mock::{Mock, RateLimit, assert_holds, content, resolve};

const FILE: &str = "m.gguf";

/// Refuses all requests for the next `seconds`, and forgets the earlier requests.
fn limit(mock: &Mock, seconds: u64, status: u16, headers: &'static str) {
    let mut state = mock.state();
    state.requests.clear();
    state.rate_limit =
        Some(RateLimit { until: Instant::now() + Duration::from_secs(seconds), status, headers });
}

#[test]
fn each_kind_of_request_waits_as_long_as_it_is_told() {
    let ways_to_ask = [
        (429, "Retry-After: 1\r\n"),
        (503, "Retry-After: 1\r\n"),
        (429, "Date: Sun, 06 Nov 1994 08:49:37 GMT\r\nRetry-After: Sun, 06 Nov 1994 08:49:38 GMT\r\n"),
        (429, "RateLimit: \"api\";r=0;t=1\r\n"),
    ];
    for (status, headers) in ways_to_ask {
        let mock = Mock::new(&[FILE]);
        limit(&mock, 1, status, headers);
        let model = mock.remote("o/r").unwrap();
        assert!(mock.state().requests.len() <= 3, "the listing, under {headers}");

        limit(&mock, 1, status, headers);
        model.files()[0].read_at(0, &mut [0; 8]).unwrap();
        assert!(mock.state().requests.len() <= 2, "a range, under {headers}");

        limit(&mock, 1, status, headers);
        assert_holds(&model.download(|_| ControlFlow::Continue(())).unwrap(), &content(FILE));
        assert!(mock.state().requests.len() <= 2, "the download, under {headers}");
    }
}

#[test]
fn a_very_long_wait_is_reported_at_once() {
    let mock = Mock::new(&[FILE]);
    limit(&mock, 3600, 429, "Retry-After: 3600\r\n");
    let error = resolve(&mock.hub(), "o/r").unwrap_err();
    assert!(
        matches!(error, Error::RateLimited { .. }) && error.to_string().contains("in 3600 seconds"),
        "{error}"
    );
    assert_eq!(mock.state().requests.len(), 1);
}

#[test]
fn a_download_can_be_cancelled_while_it_waits() {
    let mock = Mock::new(&[FILE]);
    let model = mock.remote("o/r").unwrap();
    limit(&mock, 300, 429, "Retry-After: 300\r\n");
    let result = model.download(|_| match mock.state().requests.len() {
        0 => ControlFlow::Continue(()),
        _ => ControlFlow::Break(()),
    });
    assert!(matches!(result, Err(Error::Cancelled)));
    assert_eq!(mock.state().requests.len(), 1);
}
