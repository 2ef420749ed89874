//! The certificate for HTTPS. The data directory holds a copy, against which the CLI verifies the
//! server.

use std::net::IpAddr;
use std::path::Path;
use std::{fs, io};

use rcgen::{CertificateParams, DnType, KeyPair};
use rustls::ServerConfig;

use super::CERTIFICATE_FILE;
use crate::net::ServerTls;
use crate::util::atomic_file;

pub(crate) fn load_configured(data_dir: &Path, files: &ServerTls) -> io::Result<ServerConfig> {
    let config = files.build_config()?;
    if let Err(error) =
        atomic_file::write(&data_dir.join(CERTIFICATE_FILE), &fs::read(&*files.cert)?)
    {
        tracing::warn!(path = %files.cert, %error, "cannot copy the certificate to the data directory");
    }
    Ok(config)
}

/// Loads the self-signed certificate, or creates one if it is missing or corrupt.
pub(crate) fn load_or_create_self_signed(
    data_dir: &Path,
    address: IpAddr,
) -> io::Result<ServerConfig> {
    let (cert, key) = (data_dir.join(CERTIFICATE_FILE), data_dir.join("web.key"));
    let files = ServerTls {
        cert: cert.clone().into(),
        key: key.clone().into(),
        client_ca: None,
    };
    files.build_config().or_else(|_| {
        let (cert_pem, key_pem) = generate_certificate(address).map_err(io::Error::other)?;
        atomic_file::write(&key, key_pem.as_bytes())?;
        atomic_file::write(&cert, cert_pem.as_bytes())?;
        tracing::info!(path = %cert.display(), "created a self-signed certificate");
        files.build_config()
    })
}

/// The certificate is valid from 1975 to 4096, so it works with an unset clock and never needs
/// renewal.
fn generate_certificate(address: IpAddr) -> Result<(String, String), rcgen::Error> {
    let host = rustix::system::uname()
        .nodename()
        .to_string_lossy()
        .into_owned();
    let mut names = vec!["localhost".into(), "127.0.0.1".into(), "::1".into()];
    names.extend(
        [format!("{host}.local"), host.clone()]
            .into_iter()
            .filter(|name| name.is_ascii()),
    );
    names.extend((!address.is_unspecified()).then(|| address.to_string()));
    let mut params = CertificateParams::new(names)?;
    params
        .distinguished_name
        .push(DnType::CommonName, format!("tagferry on {host}"));
    let key = KeyPair::generate()?;
    Ok((params.self_signed(&key)?.pem(), key.serialize_pem()))
}
