//! Every authentication method and TLS mode, against a server that requires it.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use nkeys::KeyPair;
use serde_json::{Value, json};
use tagferry::net::ServerTls;
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Runtime;
use tokio_rustls::TlsAcceptor;

use super::{INPUT, OUTPUT, format_relay_config};
use crate::support::{Gateway, NatsServer, issue_certificates, reserve_port};

const LOGIN_ERROR: &str = "rejected the credentials";

fn format_config(server: &NatsServer, settings: &str) -> String {
    let input = format!("subjects = ['a']\n{settings}");
    format_relay_config(
        server.port,
        &input,
        server.port,
        &format!("jetstream = false\n{settings}"),
    )
}

/// `settings` refer to the file `secret`, which holds `wrong_secret` first and then
/// `correct_secret`.
fn check_login_after_secret_change(
    server: &NatsServer,
    settings: &str,
    wrong_secret: &str,
    correct_secret: &str,
) {
    let mut gateway = Gateway::prepare(&format_config(server, settings));
    let secret = gateway.directory().join("secret");
    fs::write(&secret, wrong_secret).unwrap();
    gateway.launch();
    gateway.wait_for_error(INPUT, LOGIN_ERROR);
    gateway.wait_for_error(OUTPUT, LOGIN_ERROR);
    let output = format!("{}{}", gateway.get_status(), gateway.read_log());
    assert!(!output.contains(wrong_secret.trim()));
    fs::write(&secret, correct_secret).unwrap();
    gateway.wait_until_connected();
}

#[test]
fn a_user_and_password_log_in_from_keys_or_from_the_address() {
    let server = NatsServer::start_with_config("authorization { user: box, password: 'p@ss' }");
    let settings = "username = 'box'\npassword.file = 'secret'";
    check_login_after_secret_change(&server, settings, "hunter2", "p@ss\r\n");
    Gateway::start_connected(
        &format_config(&server, "").replace("127.0.0.1", "nats://box:p%40ss@127.0.0.1"),
    );
    Gateway::start(&format_config(&server, "")).wait_for_error(INPUT, LOGIN_ERROR);
}

#[test]
fn a_token_logs_in_from_a_key_or_from_the_address() {
    let server = NatsServer::start_with_config("authorization { token: sesame }");
    check_login_after_secret_change(&server, "token.file = 'secret'", "hunter2", "sesame\n");
    Gateway::start_connected(&format_config(&server, "").replace("127.0.0.1", "sesame@127.0.0.1"));
}

#[test]
fn an_nkey_seed_logs_in() {
    let (user, unknown_user) = (KeyPair::new_user(), KeyPair::new_user());
    let public = user.public_key();
    let server = NatsServer::start_with_config(&format!(
        "authorization {{ users: [{{ nkey: {public} }}] }}"
    ));
    let saved = format!("{}\n{public}\n", user.seed().unwrap());
    check_login_after_secret_change(
        &server,
        "nkey_seed.file = 'secret'",
        &unknown_user.seed().unwrap(),
        &saved,
    );
    let misconfigured = Gateway::start(&format_config(&server, &format!("nkey_seed = '{public}'")));
    misconfigured.wait_for_error(INPUT, "holds no user seed");
}

fn sign_jwt(issuer: &KeyPair, subject: &KeyPair, mut claims: Value) -> String {
    let encode = |part: Value| BASE64_URL_SAFE_NO_PAD.encode(part.to_string());
    claims["version"] = 2.into();
    let body = json!({ "iss": issuer.public_key(), "sub": subject.public_key(), "iat": 1, "nats": claims });
    let signed = [json!({ "typ": "JWT", "alg": "ed25519-nkey" }), body]
        .map(encode)
        .join(".");
    let signature = BASE64_URL_SAFE_NO_PAD.encode(issuer.sign(signed.as_bytes()).unwrap());
    format!("{signed}.{signature}")
}

fn generate_creds(account: &KeyPair) -> String {
    let user = KeyPair::new_user();
    let claims = json!({ "type": "user", "subs": -1, "data": -1, "payload": -1 });
    let block = |name, text| format!("-----BEGIN {name}-----\n{text}\n------END {name}------\n");
    block("NATS USER JWT", sign_jwt(account, &user, claims))
        + &block("USER NKEY SEED", user.seed().unwrap())
}

#[test]
fn a_creds_file_logs_in() {
    let (operator, system, account) = (
        KeyPair::new_operator(),
        KeyPair::new_account(),
        KeyPair::new_account(),
    );
    let limits = json!({ "subs": -1, "conn": -1, "data": -1, "payload": -1, "imports": -1, "exports": -1, "wildcards": true });
    let preload = [&system, &account].map(|it| {
        let token = sign_jwt(
            &operator,
            it,
            json!({ "type": "account", "limits": limits }),
        );
        format!("{}: {token}", it.public_key())
    });
    let server = NatsServer::start_with_config(&format!(
        "operator: {}\nsystem_account: {}\nresolver: MEMORY\nresolver_preload {{ {} }}",
        sign_jwt(&operator, &operator, json!({ "type": "operator" })),
        system.public_key(),
        preload.join("\n"),
    ));
    let (wrong_secret, correct_secret) = (
        generate_creds(&KeyPair::new_account()),
        generate_creds(&account).replace('\n', "\r\n"),
    );
    check_login_after_secret_change(
        &server,
        "creds.file = 'secret'",
        &wrong_secret,
        &correct_secret,
    );
    let misconfigured = Gateway::start(&format_config(&server, "creds = 'user.creds'"));
    misconfigured.wait_for_error(INPUT, "name the file as");
}

fn start_tls_server(directory: &Path, verify: bool) -> NatsServer {
    issue_certificates(directory);
    let path = directory.display();
    NatsServer::start_with_config(&format!(
        "tls {{ cert_file: '{path}/server.pem', key_file: '{path}/server.key', ca_file: '{path}/ca.pem', verify: {verify}, timeout: 30 }}"
    ))
}

#[test]
fn tls_trusts_a_named_authority_a_bundle_or_the_systems_and_no_other() {
    let (trusted_directory, untrusted_directory) =
        (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let server = start_tls_server(trusted_directory.path(), false);
    issue_certificates(untrusted_directory.path());
    let (ca, other) = (
        trusted_directory.path().join("ca.pem"),
        untrusted_directory.path().join("ca.pem"),
    );
    let start = |config: String, system_store: &Path| {
        let mut gateway = Gateway::prepare(&config);
        gateway
            .env
            .push(("SSL_CERT_FILE".into(), system_store.into()));
        gateway.launch();
        gateway
    };
    let broken_store = trusted_directory.path().join("missing.pem");
    for tls in [
        format!("ca = {ca:?}"),
        format!("ca = {other:?}, trust_bundle = {ca:?}"),
    ] {
        start(
            format_config(&server, &format!("tls = {{ {tls} }}")),
            &broken_store,
        )
        .wait_until_connected();
    }
    let by_scheme = format_config(&server, "").replace("127.0.0.1", "tls://127.0.0.1");
    start(by_scheme.clone(), &ca).wait_until_connected();
    start(by_scheme, &other).wait_for_error(INPUT, "check the certificates");
    let wrong_ca_config = format_config(&server, &format!("tls.ca = {other:?}"));
    start(wrong_ca_config, &ca).wait_for_error(INPUT, "check the certificates");
}

#[test]
fn tls_does_not_fall_back_to_plain_text() {
    let server = NatsServer::start();
    Gateway::start(&format_config(&server, "tls = {}")).wait_for_error(INPUT, "does not offer TLS");
}

#[test]
fn mutual_tls_works_from_files_or_from_a_directory_that_is_read_again() {
    let (trusted_directory, untrusted_directory) =
        (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let server = start_tls_server(trusted_directory.path(), true);
    issue_certificates(untrusted_directory.path());
    let path = trusted_directory.path().display();
    let files = format!(
        "tls = {{ ca = '{path}/ca.pem', cert = '{path}/client.pem', key = '{path}/client.key' }}"
    );
    Gateway::start_connected(&format_config(&server, &files));
    let anonymous = Gateway::start(&format_config(
        &server,
        &format!("tls.ca = '{path}/ca.pem'"),
    ));
    anonymous.wait_for_error(INPUT, "check the certificates");

    let mut gateway = Gateway::prepare(&format_config(&server, "tls.folder = 'mounted'"));
    let mounted = gateway.directory().join("mounted");
    fs::create_dir(&mounted).unwrap();
    let mount = |identity: &Path| {
        fs::copy(
            trusted_directory.path().join("ca.pem"),
            mounted.join("ca.crt"),
        )
        .unwrap();
        fs::copy(identity.join("client.pem"), mounted.join("tls.crt")).unwrap();
        fs::copy(identity.join("client.key"), mounted.join("tls.key")).unwrap();
    };
    mount(untrusted_directory.path());
    gateway.launch();
    gateway.wait_for_error(INPUT, "check the certificates");
    mount(trusted_directory.path());
    gateway.wait_until_connected();
}

/// Servers before 2.10 cannot start with the handshake, so this proxy does it for them.
fn start_tls_proxy(runtime: &Runtime, directory: &Path, server_port: u16) -> u16 {
    let tls = ServerTls {
        cert: directory.join("server.pem").into(),
        key: directory.join("server.key").into(),
        client_ca: None,
    };
    let (acceptor, port) = (
        TlsAcceptor::from(Arc::new(tls.build_config().unwrap())),
        reserve_port(),
    );
    let listener = runtime
        .block_on(TcpListener::bind(("127.0.0.1", port)))
        .unwrap();
    runtime.spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            let securing = acceptor.accept(client);
            tokio::spawn(async move {
                let mut client = securing.await?;
                let mut server = TcpStream::connect(("127.0.0.1", server_port)).await?;
                tokio::io::copy_bidirectional(&mut client, &mut server).await
            });
        }
    });
    port
}

#[test]
fn tls_first_connects_to_a_server_that_sends_info_after_the_handshake() {
    let (server, directory) = (NatsServer::start(), tempfile::tempdir().unwrap());
    issue_certificates(directory.path());
    let runtime = Runtime::new().unwrap();
    let port = start_tls_proxy(&runtime, directory.path(), server.port);
    let config = |extra_settings: &str| {
        let ca = directory.path().join("ca.pem");
        let input = format!("subjects = ['a']\ntls.ca = {ca:?}\n{extra_settings}");
        format_relay_config(port, &input, server.port, "jetstream = false")
    };
    Gateway::start(&config("timeout = '200ms'")).wait_for_error(INPUT, "timed out");

    let received = server.client().subscribe("out.a");
    let _gateway = Gateway::start_connected(&config("tls_first = true"));
    server.client().publish("a", "secured");
    assert_eq!(received.wait_for_count(1)[0].to_text(), "secured");
}
