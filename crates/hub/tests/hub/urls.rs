//! Models on a plain web server, where no hash is known.

use std::ops::ControlFlow;

use weftline_hub::Error;

use crate::mock::{Fault, Mock, assert_holds, content, reference, resolve};

#[test]
fn any_shard_fetches_all_and_then_needs_no_server() {
    let names = ["é m-00001-of-00002.gguf", "é m-00002-of-00002.gguf"];
    let mock = Mock::new(&names);
    let urls = names.map(|name| format!("{}/files/{name}?key=1", mock.url));
    let path = resolve(&mock.hub(), &urls[1]).unwrap();
    assert!(path.ends_with(names[0]));
    assert_holds(&path.with_file_name(names[1]), &content(names[1]));
    assert_eq!(resolve(&mock.hub().with_offline(true), &urls[0]).unwrap(), path);

    let listed = mock.hub().list().unwrap().remove(0);
    assert_eq!(reference(&listed.name), reference(&urls[1]));
    mock.hub().remove(&reference(&listed.name)).unwrap();
    assert!(!path.exists());
}

#[test]
fn two_versions_are_never_mixed() {
    for no_etag in [false, true] {
        let mock = Mock::new(&["m.gguf"]);
        mock.state().no_etag = no_etag;
        let model = mock.remote(&format!("{}/files/m.gguf", mock.url)).unwrap();
        mock.fail(&[Fault::DropAtHalf, Fault::Replace(content("new"))]);
        assert_holds(&model.download(|_| ControlFlow::Continue(())).unwrap(), &content("new"));
    }
}

#[test]
fn the_same_version_resumes_and_pull_sees_a_new_one() {
    let mock = Mock::new(&["mtp-head"]);
    let url = format!("{}/files/mtp-head", mock.url);
    mock.fail(&[Fault::IgnoreRange, Fault::DropAtHalf]);
    assert_holds(&resolve(&mock.hub(), &url).unwrap(), &content("mtp-head"));
    assert_eq!(mock.ranges(), ["bytes=0-0", "", "bytes=150000-"]);
    mock.fail(&[Fault::Replace(content("new"))]);
    assert_holds(&mock.hub().pull(&reference(&url), |_| ControlFlow::Continue(())).unwrap(), &content("new"));
}

#[test]
fn a_web_page_or_a_missing_file_is_refused_before_any_download() {
    let mock = Mock::new(&[]);
    let url = format!("{}/files/m.gguf?signature=secret", mock.url);
    let error = mock.remote(&url).unwrap_err();
    assert!(matches!(error, Error::Status { status: 404, .. }) && !error.to_string().contains("secret"));
    mock.state().outage = Some(200);
    assert!(mock.remote(&url).unwrap_err().to_string().contains("web page"));
}
