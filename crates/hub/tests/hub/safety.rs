//! The token stays with the hub, and files stay in the cache.

use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ServerConfig, ServerConnection};
use weftline_hub::Error;

use crate::mock::{Fault, Mock, assert_holds, content, resolve};

#[test]
fn the_token_goes_to_the_hub_and_nowhere_else() {
    let hub = Mock::new(&["m.gguf"]);
    let storage = Mock::new(&["m.gguf"]);
    let client = hub.hub().with_token("hf_test\n");
    let elsewhere = format!("{}/files/m.gguf", storage.url);
    hub.fail(&[Fault::Redirect(elsewhere.clone()), Fault::Redirect(elsewhere.clone())]);
    storage.fail(&[Fault::DropAtHalf]);
    assert_holds(&resolve(&client, "o/r").unwrap(), &content("m.gguf"));
    assert_eq!(storage.ranges(), ["", "bytes=150000-"]);
    resolve(&client, &elsewhere).unwrap();

    assert!(hub.state().requests.iter().all(|request| request.headers["authorization"] == "Bearer hf_test"));
    assert!(storage.state().requests.iter().all(|request| !request.headers.contains_key("authorization")));
    assert!(!format!("{client:?}").contains("hf_test"));
}

#[test]
fn a_refusal_after_a_redirect_earns_the_token_only_on_the_hub() {
    let hub = Mock::new(&["m.gguf"]);
    let storage = Mock::new(&["m.gguf"]);
    let client = hub.hub().with_token("hf_test");
    hub.fail(&[Fault::Redirect(format!("{}/files/m.gguf", storage.url))]);
    storage.fail(&[Fault::Status(401)]);
    assert!(resolve(&client, "o/r").is_err());
    assert_eq!(storage.ranges(), [""]);

    hub.fail(&[Fault::Redirect("/files/m.gguf".into()), Fault::Status(401)]);
    assert_holds(&resolve(&client, "o/r").unwrap(), &content("m.gguf"));
    let last = hub.state().requests.pop().unwrap();
    assert_eq!((&*last.path, &*last.headers["authorization"]), ("/files/m.gguf", "Bearer hf_test"));
}

#[test]
fn names_that_would_leave_the_cache_are_refused() {
    let outside = tempfile::tempdir().unwrap();
    let absolute = format!("{}/m.gguf", outside.path().display());
    let long = "a/".repeat(600) + "m.gguf";
    let climbing = ["../../../../m.gguf", "a/../../m.gguf", ".. /m.gguf"];
    let on_windows = [r"..\..\m.gguf", "C:m.gguf", "nul.gguf", "COM1/m.gguf"];
    for name in climbing.into_iter().chain(on_windows).chain([&*absolute, &long]) {
        let mock = Mock::new(&[name]);
        assert!(matches!(resolve(&mock.hub(), "o/r"), Err(Error::UnsafeName { .. })), "{name}");
        assert_eq!(mock.home.path().read_dir().unwrap().count(), 0);
    }
    assert_eq!(outside.path().read_dir().unwrap().count(), 0);
}

#[test]
fn hashes_and_commits_are_names_too() {
    let mock = Mock::new(&["m.gguf"]);
    mock.state().hash = Some("../../../x".into());
    assert!(matches!(resolve(&mock.hub(), "o/r"), Err(Error::UnsafeName { .. })));
    mock.state().hash = Some("*".repeat(64));
    assert!(matches!(resolve(&mock.hub(), "o/r"), Err(Error::AccessDenied { .. })));
    mock.state().hash = None;
    mock.state().commit = Some("../../../x".into());
    assert!(matches!(resolve(&mock.hub(), "o/r"), Err(Error::UnsafeName { .. })));
}

#[test]
fn unusable_settings_are_named() {
    let mock = Mock::new(&["m.gguf"]);
    for (hub, setting) in
        [(mock.hub().with_token("a\nb"), "HF_TOKEN"), (mock.hub().with_endpoint(""), "HF_ENDPOINT")]
    {
        assert!(matches!(resolve(&hub, "o/r"), Err(Error::InvalidSetting { name, .. }) if name == setting));
    }
}

#[test]
fn an_expired_token_is_dropped_for_a_public_repository() {
    let mock = Mock::new(&["m.gguf"]);
    mock.state().expired = Some("Bearer hf_old");
    let hub = mock.hub().with_token("hf_old");
    mock.fail(&[Fault::Status(401)]);
    assert!(matches!(resolve(&hub, "o/r"), Err(Error::AccessDenied { .. })));

    mock.state().requests.clear();
    assert_holds(&resolve(&hub, "o/r").unwrap(), &content("m.gguf"));
    let state = mock.state();
    assert_eq!(
        state.requests.iter().filter(|request| request.headers.contains_key("authorization")).count(),
        1
    );
}

/// A TLS server whose certificate no client can verify.
fn untrusted_server() -> Arc<ServerConfig> {
    const ED25519_PKCS8_HEADER: [u8; 16] = [48, 46, 2, 1, 0, 48, 5, 6, 3, 43, 101, 112, 4, 34, 4, 32];
    #[allow(deprecated, reason = "ring is the provider that the client uses")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let key = PrivatePkcs8KeyDer::from([&ED25519_PKCS8_HEADER[..], &[7; 32]].concat());
    let key = provider.key_provider.load_private_key(key.into()).unwrap();
    let certificate = CertifiedKey::new(vec![b"not a certificate".to_vec().into()], key);
    let config = ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions().unwrap();
    Arc::new(config.with_no_client_auth().with_cert_resolver(Arc::new(SingleCertAndKey::from(certificate))))
}

#[test]
fn an_untrusted_certificate_is_explained_and_not_tried_again() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("https://{}", listener.local_addr().unwrap());
    let connections = Arc::new(AtomicUsize::new(0));
    let counter = connections.clone();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            counter.fetch_add(1, Ordering::SeqCst);
            drop(ServerConnection::new(untrusted_server()).unwrap().complete_io(&mut stream));
        }
    });
    let mock = Mock::new(&[]);
    let error = resolve(&mock.hub().with_endpoint(endpoint), "o/r").unwrap_err();
    assert!(
        matches!(error, Error::BadResponse { .. }) && error.to_string().contains("SSL_CERT_FILE"),
        "{error}"
    );
    assert!(connections.load(Ordering::SeqCst) <= 1);
}
