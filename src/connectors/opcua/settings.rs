//! The OPC UA config keys.

use std::fmt;
use std::num::NonZeroU32;
use std::str::FromStr;

use opcua::crypto::SecurityPolicy;
use ring::digest::{SHA256, digest};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::model::{Address, ConfigDuration, ConfigIssues, ConfigPath, FilePath, Secret, Size};

pub(super) const DEFAULT_PORT: u16 = 4840;
const MIN_RESPONSE_SIZE: Size = Size::from_kib(64);
const MAX_RESPONSE_SIZE: Size = Size::from_mib(64);
const MIN_SESSION_TIMEOUT: ConfigDuration = ConfigDuration::from_secs(10);

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct ConnectionSettings {
    /// The server, as `opc.tcp://host:4840`. The addresses that it advertises are never used.
    pub url: Address,
    /// The security policy. `auto` is the strongest current one that the server offers, and never `none`.
    #[serde(default)]
    pub security_policy: PolicySetting,
    /// Whether messages are encrypted or only signed, unless `security_policy` is `none`.
    #[serde(default)]
    pub security_mode: ModeSetting,
    /// The SHA-256 fingerprints of the server certificates to trust.
    #[serde(default)]
    pub trusted_fingerprints: Vec<Fingerprint>,
    /// The user name. Without it and `user_cert`, the login is anonymous.
    pub username: Option<String>,
    /// The user's password.
    pub password: Option<Secret>,
    /// Lets the password be sent unencrypted, or to a server whose certificate is not trusted.
    #[serde(default)]
    pub allow_insecure_password: bool,
    /// PEM or DER file of the user's certificate, for a login by certificate.
    #[schemars(extend("x-file" = "certificate"))]
    pub user_cert: Option<FilePath>,
    /// PEM file of the RSA key of `user_cert`.
    #[schemars(extend("x-file" = "key"))]
    pub user_key: Option<FilePath>,
    /// PEM or DER file of the client's application certificate. Default: one that is created at first use.
    #[schemars(extend("x-file" = "certificate"))]
    pub client_cert: Option<FilePath>,
    /// PEM file of the RSA key of `client_cert`.
    #[schemars(extend("x-file" = "key"))]
    pub client_key: Option<FilePath>,
    /// How long to wait for a response.
    #[serde(default = "default_timeout")]
    pub timeout: ConfigDuration,
    /// How long the server should keep the session and its queued changes after the connection breaks.
    #[serde(default = "default_session_timeout")]
    pub session_timeout: ConfigDuration,
    /// The number of changes of each point that the server should queue.
    #[serde(default = "default_queue_size")]
    pub queue_size: NonZeroU32,
    /// The number of points in one subscription, for a server that has a limit and does not advertise it.
    pub max_subscription_points: Option<NonZeroU32>,
    /// The maximum size of a response. The latest strings and arrays may take twice this in memory.
    #[serde(default = "default_max_response")]
    pub max_response: Size,
    /// How far the server's clock may differ from the gateway's before its timestamps are corrected.
    #[serde(default = "default_max_clock_offset")]
    pub max_clock_offset: ConfigDuration,
}

fn default_timeout() -> ConfigDuration {
    ConfigDuration::from_secs(10)
}

fn default_session_timeout() -> ConfigDuration {
    ConfigDuration::from_secs(120)
}

fn default_queue_size() -> NonZeroU32 {
    const { NonZeroU32::new(1000).expect("it is not zero") }
}

fn default_max_clock_offset() -> ConfigDuration {
    ConfigDuration::from_secs(60)
}

fn default_max_response() -> Size {
    Size::from_kib(512)
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum PolicySetting {
    #[default]
    Auto,
    #[serde(rename = "aes256_sha256_rsapss")]
    Aes256Sha256RsaPss,
    #[serde(rename = "aes128_sha256_rsaoaep")]
    Aes128Sha256RsaOaep,
    #[serde(rename = "basic256sha256")]
    Basic256Sha256,
    Basic256,
    None,
}

impl PolicySetting {
    /// The policies that it allows, strongest first.
    pub(super) fn list_policies(self) -> &'static [SecurityPolicy] {
        match self {
            Self::Auto => &[
                SecurityPolicy::Aes256Sha256RsaPss,
                SecurityPolicy::Basic256Sha256,
                SecurityPolicy::Aes128Sha256RsaOaep,
            ],
            Self::Aes256Sha256RsaPss => &[SecurityPolicy::Aes256Sha256RsaPss],
            Self::Aes128Sha256RsaOaep => &[SecurityPolicy::Aes128Sha256RsaOaep],
            Self::Basic256Sha256 => &[SecurityPolicy::Basic256Sha256],
            Self::Basic256 => &[SecurityPolicy::Basic256],
            Self::None => &[SecurityPolicy::None],
        }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum ModeSetting {
    #[default]
    SignAndEncrypt,
    Sign,
}

impl ConnectionSettings {
    pub(crate) fn new(url: Address) -> Self {
        Self {
            url,
            security_policy: PolicySetting::default(),
            security_mode: ModeSetting::default(),
            trusted_fingerprints: Vec::new(),
            username: None,
            password: None,
            allow_insecure_password: false,
            user_cert: None,
            user_key: None,
            client_cert: None,
            client_key: None,
            timeout: default_timeout(),
            session_timeout: default_session_timeout(),
            queue_size: default_queue_size(),
            max_subscription_points: None,
            max_response: default_max_response(),
            max_clock_offset: default_max_clock_offset(),
        }
    }

    /// Reports invalid and conflicting settings; `path` is their path in the config.
    pub(crate) fn check(&self, path: &ConfigPath, issues: &mut ConfigIssues) {
        let is_url_valid = self.url.scheme() == Some("opc.tcp") && !self.url.host().is_empty();
        let failed_checks = [
            (!is_url_valid, "url", "write it like opc.tcp://host:4840"),
            (
                self.url.credentials().is_some(),
                "url",
                "set the credentials as `username` and `password`, not in the URL",
            ),
            (
                self.password.is_some() && self.username.is_none(),
                "password",
                "a `password` needs a `username`",
            ),
            (
                self.username.is_some() && self.user_cert.is_some(),
                "user_cert",
                "set either `username` or `user_cert`, not both",
            ),
            (
                self.user_cert.is_some() != self.user_key.is_some(),
                "user_cert",
                "set both `user_cert` and `user_key`, or neither",
            ),
            (
                self.client_cert.is_some() != self.client_key.is_some(),
                "client_cert",
                "set both `client_cert` and `client_key`, or neither",
            ),
            (
                self.timeout.0.is_zero(),
                "timeout",
                "`timeout` is zero; give a duration such as \"10s\"",
            ),
            (
                self.session_timeout < MIN_SESSION_TIMEOUT,
                "session_timeout",
                "the shortest `session_timeout` is \"10s\"",
            ),
            (
                !(MIN_RESPONSE_SIZE..=MAX_RESPONSE_SIZE).contains(&self.max_response),
                "max_response",
                "`max_response` must be between \"64KiB\" and \"64MiB\"",
            ),
        ];
        for (_, key, message) in failed_checks.into_iter().filter(|check| check.0) {
            issues.add_error(path.join(key), message);
        }
    }

    /// The URL that is sent to the server.
    pub(super) fn format_url(&self) -> String {
        let url = self.url.url();
        let (host, port) = (url.host_str(), self.url.port_or(DEFAULT_PORT));
        format!("opc.tcp://{}:{port}{}", host.unwrap_or(""), url.path())
    }
}

/// The SHA-256 digest of a certificate in DER.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(inline, description = "")]
pub(crate) struct Fingerprint(#[schemars(with = "String")] [u8; 32]);

#[derive(Debug, thiserror::Error)]
#[error(
    "a fingerprint is a SHA-256 digest of 64 hex digits, not a SHA-1 thumbprint of 40; \
     `tagferry opcua endpoints URL` prints both"
)]
pub(crate) struct FingerprintError;

impl Fingerprint {
    pub(super) fn compute(certificate: &[u8]) -> Self {
        let mut bytes = [0; 32];
        bytes.copy_from_slice(digest(&SHA256, certificate).as_ref());
        Self(bytes)
    }
}

/// Ignores case, colons and white space.
impl FromStr for Fingerprint {
    type Err = FingerprintError;

    fn from_str(text: &str) -> Result<Self, FingerprintError> {
        let digits = text.replace(|it: char| it == ':' || it.is_whitespace(), "");
        let mut bytes = [0; 32];
        hex::decode_to_slice(digits, &mut bytes).map_err(|_| FingerprintError)?;
        Ok(Self(bytes))
    }
}

impl TryFrom<String> for Fingerprint {
    type Error = FingerprintError;

    fn try_from(text: String) -> Result<Self, FingerprintError> {
        text.parse()
    }
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl Serialize for Fingerprint {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[derive(Debug, Clone, Default, Deserialize, Serialize, JsonSchema)]
pub(crate) struct DeviceOptions {
    /// Whether the server sends changes, or the gateway reads the points at each interval.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("default" = "subscribe"))]
    pub mode: Option<ReadMode>,
    /// How often the server checks a subscribed point for a change. Default: the point's interval.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sampling_interval: Option<ConfigDuration>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum ReadMode {
    Subscribe,
    Poll,
}

#[derive(Debug, Clone, Default, Deserialize, Serialize, JsonSchema)]
pub(crate) struct PointOptions {
    /// The node id, as `ns=2;s=Press.Force` or, with the namespace's URI, `nsu=urn:press;i=1001`.
    pub node: String,
}
