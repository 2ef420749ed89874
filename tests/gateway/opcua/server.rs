//! The two OPC UA servers, which have the same nodes.

use std::fs;
use std::path::Path;
use std::process::Command;

use ring::digest::{SHA256, digest};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{Process, find_faketime_library, reserve_port};

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Stack {
    Asyncua,
    NodeOpcua,
}

pub(crate) struct Server {
    process: Option<Process>,
    stack: Stack,
    pub port: u16,
    pub directory: TempDir,
}

impl Server {
    pub(crate) fn start(stack: Stack) -> Self {
        Self::start_with(stack, &json!({}))
    }

    /// `options` go to the server's script. `clock_offset`, such as `-3h`, shifts its wall clock.
    pub(super) fn start_with(stack: Stack, options: &Value) -> Self {
        let mut server = Self {
            process: None,
            stack,
            port: reserve_port(),
            directory: TempDir::new().unwrap(),
        };
        create_certificate(server.directory.path(), "server", 2048);
        server.restart(options);
        server
    }

    /// Kills the server if it is running, and starts it with the same certificate.
    pub(super) fn restart(&mut self, options: &Value) {
        self.process = None;
        let (program, script) = match self.stack {
            Stack::Asyncua => (
                concat!(
                    env!("CARGO_MANIFEST_DIR"),
                    "/target/tools/asyncua/bin/python"
                ),
                "asyncua_server.py",
            ),
            Stack::NodeOpcua => ("node", "node/server.js"),
        };
        let mut command = Command::new(program);
        command
            .arg(format!(
                "{}/tests/gateway/opcua/{script}",
                env!("CARGO_MANIFEST_DIR")
            ))
            .arg(self.port.to_string())
            .arg(self.directory.path())
            .arg(options.to_string());
        if let Some(offset) = options["clock_offset"].as_str() {
            command
                .env("LD_PRELOAD", find_faketime_library())
                .envs([("FAKETIME", offset), ("FAKETIME_DONT_FAKE_MONOTONIC", "1")]);
        }
        let mut process = Process::spawn(&mut command, &self.directory.path().join("log"));
        process.wait_for_port(self.port);
        self.process = Some(process);
    }

    pub(crate) fn compute_fingerprint(&self) -> String {
        let pem = fs::read(self.directory.path().join("server.pem")).unwrap();
        hex::encode(digest(
            &SHA256,
            &CertificateDer::from_pem_slice(&pem).unwrap(),
        ))
    }

    /// The key of an input that trusts this server.
    pub(super) fn format_trust(&self) -> String {
        format!(
            "trusted_fingerprints = ['{}']\n",
            self.compute_fingerprint()
        )
    }
}

/// Writes a self-signed `NAME.pem` with the application URI `urn:NAME`, and `NAME.key`.
pub(super) fn create_certificate(directory: &Path, name: &str, key_bits: u32) {
    let extensions = [
        &format!("subjectAltName=URI:urn:{name},IP:127.0.0.1"),
        "keyUsage=digitalSignature,nonRepudiation,keyEncipherment,dataEncipherment,keyCertSign",
        "extendedKeyUsage=serverAuth,clientAuth",
        "basicConstraints=CA:FALSE",
    ];
    let output = Command::new("openssl")
        .current_dir(directory)
        .args([
            "req",
            "-x509",
            "-nodes",
            "-newkey",
            &format!("rsa:{key_bits}"),
        ])
        .args([
            "-subj",
            &format!("/CN={name}"),
            "-out",
            &format!("{name}.pem"),
        ])
        .args(["-keyout", &format!("{name}.key")])
        .args(
            extensions
                .iter()
                .flat_map(|extension| ["-addext", extension]),
        )
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
}
