//! The S7 keys of a connection, a device, a point and a `write` table.

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::de::IntoDeserializer;
use serde::{Deserialize, Deserializer, Serialize};

use crate::model::{Address, ConfigDuration, ConfigIssues, ConfigPath};

pub(super) const DEFAULT_PORT: u16 = 102;
const DEFAULT_LOCAL_TSAP: u16 = 0x0100;
const MAX_RACK: u8 = 7;
const MAX_SLOT: u8 = 31;

#[derive(Debug, Clone, Deserialize, JsonSchema)]
pub(super) struct PlcSettings {
    /// The PLC, as in tcp://192.168.0.1:102.
    pub url: Address,
    /// The rack of the CPU.
    #[serde(default)]
    pub rack: u8,
    /// The slot of the CPU: 1 on an S7-1200 or S7-1500, 2 on an S7-300, and as configured on an S7-400.
    #[serde(default = "default_slot")]
    pub slot: u8,
    /// The kind of connection resource to occupy in the CPU.
    #[serde(default)]
    pub connection_type: ConnectionType,
    /// The gateway's TSAP, for a connection that is configured in the PLC; by default "01.00".
    pub local_tsap: Option<Tsap>,
    /// The PLC's TSAP, such as "02.00" on a LOGO!. It replaces `rack`, `slot` and `connection_type`.
    pub remote_tsap: Option<Tsap>,
    /// The response timeout.
    #[serde(default = "default_timeout")]
    pub timeout: ConfigDuration,
    /// The timeout for establishing a connection.
    #[serde(default = "default_connect_timeout")]
    pub connect_timeout: ConfigDuration,
}

fn default_slot() -> u8 {
    1
}

fn default_timeout() -> ConfigDuration {
    ConfigDuration::from_secs(2)
}

fn default_connect_timeout() -> ConfigDuration {
    ConfigDuration::from_secs(5)
}

impl PlcSettings {
    pub(super) fn check(&self, path: &ConfigPath, issues: &mut ConfigIssues) {
        let url = &self.url;
        if url.scheme().is_some_and(|scheme| scheme != "tcp") || url.host().is_empty() {
            issues.add_error(path.join("url"), "write it like tcp://192.168.0.1:102");
        } else if url.credentials().is_some()
            || url.url().query().is_some()
            || url.url().path().len() > 1
        {
            let message = "give only a host and a port; `rack` and `slot` are separate keys";
            issues.add_error(path.join("url"), message);
        }
        for (key, value, max) in [("rack", self.rack, MAX_RACK), ("slot", self.slot, MAX_SLOT)] {
            if value > max {
                issues.add_error(
                    path.join(key),
                    format!("`{key}` is {value}; use 0 to {max}"),
                );
            }
        }
        for (key, timeout) in [
            ("timeout", self.timeout),
            ("connect_timeout", self.connect_timeout),
        ] {
            if timeout.0.is_zero() {
                issues.add_error(path.join(key), "use a duration above 0, such as \"2s\"");
            }
        }
    }

    pub(super) fn get_local_tsap(&self) -> u16 {
        self.local_tsap.map_or(DEFAULT_LOCAL_TSAP, |tsap| tsap.0)
    }

    pub(super) fn get_remote_tsap(&self) -> u16 {
        let bytes = [self.connection_type as u8, self.rack << 5 | self.slot];
        self.remote_tsap
            .map_or(u16::from_be_bytes(bytes), |tsap| tsap.0)
    }
}

// The discriminant is the first byte of the remote TSAP.
#[derive(Debug, Clone, Copy, Default, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(super) enum ConnectionType {
    #[default]
    Pg = 1,
    Op = 2,
    Basic = 3,
}

// A transport service access point, written as two hexadecimal bytes.
#[derive(Debug, Clone, Copy, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String")]
pub(super) struct Tsap(u16);

#[derive(Debug, thiserror::Error)]
#[error("`{0}` is not a TSAP; write its two hexadecimal bytes like \"02.00\"")]
pub(super) struct TsapSyntaxError(String);

impl TryFrom<String> for Tsap {
    type Error = TsapSyntaxError;

    fn try_from(text: String) -> Result<Self, TsapSyntaxError> {
        let digits = match text.trim().split_once('.') {
            Some((high, low)) if high.len() == 2 => [high, low].concat(),
            _ => text.trim().trim_start_matches("0x").to_owned(),
        };
        let mut bytes = [0; 2];
        hex::decode_to_slice(digits, &mut bytes).map_err(|_| TsapSyntaxError(text))?;
        Ok(Self(u16::from_be_bytes(bytes)))
    }
}

#[derive(Debug, Clone, Default, Deserialize, Serialize, JsonSchema)]
pub(super) struct S7DeviceOptions {
    /// The data block of the addresses that name none, such as DBW4.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub db: Option<u16>,
    /// The number of bytes that is added to the addresses that name no data block.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("default" = 0))]
    pub address_offset: Option<u16>,
    /// The maximum number of unlisted bytes that are read to merge two ranges.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("default" = 16))]
    pub max_gap: Option<u16>,
    /// The code page of `string` and `char` points, such as windows-1251 or gbk.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("default" = "windows-1252"))]
    pub encoding: Option<String>,
}

#[derive(Debug, Clone, Default, Deserialize, Serialize, JsonSchema)]
pub(super) struct S7PointOptions {
    /// The address in Siemens notation, such as DB1.DBD0, DB1.DBX6.2, MW10, I0.3 or VW2.
    pub address: String,
    /// The data type. A word or double word address requires it; a bit defaults to `bool`, and a byte to `u8`.
    #[serde(
        rename = "type",
        default,
        deserialize_with = "deserialize_type",
        skip_serializing_if = "Option::is_none"
    )]
    pub kind: Option<S7Type>,
    /// The declared number of characters of a `string`, a `wstring` or an array of `char`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub length: Option<u16>,
    /// The multiplier of the raw value.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scale: Option<f64>,
    /// The divisor of the raw value, such as 27648 for an analog channel.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub divisor: Option<f64>,
    /// The offset that is added after scaling.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub offset: Option<f64>,
    /// Raw values that mean "no reading", such as 32767 and -32768 on an analog channel.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub invalid: Vec<serde_json::Number>,
    /// Names to report in place of raw values, as in { 0 = "off", 1 = "on" }.
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    pub labels: IndexMap<String, String>,
}

#[derive(Debug, Clone, Copy, Default, Deserialize, Serialize, JsonSchema)]
pub(super) struct S7WriteOptions {
    /// Read the value after writing it, and fail the command if it differs.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub read_back: bool,
    /// Set a bit by reading and rewriting its byte, which can undo the PLC's own changes.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub read_modify_write: bool,
}

// The aliases are the names that STEP 7 uses.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(super) enum S7Type {
    Bool,
    #[serde(alias = "sint")]
    I8,
    #[serde(alias = "byte", alias = "usint")]
    U8,
    #[serde(alias = "int")]
    I16,
    #[serde(alias = "word", alias = "uint")]
    U16,
    #[serde(alias = "dint")]
    I32,
    #[serde(alias = "dword", alias = "udint")]
    U32,
    #[serde(alias = "lint")]
    I64,
    #[serde(alias = "lword", alias = "ulint")]
    U64,
    #[serde(alias = "real")]
    F32,
    #[serde(alias = "lreal")]
    F64,
    String,
    Wstring,
    Char,
    Time,
    Ltime,
    S5time,
    Date,
    #[serde(alias = "tod")]
    TimeOfDay,
    #[serde(alias = "dt")]
    DateAndTime,
    Dtl,
    Ldt,
}

/// Ignores case, because STEP 7 writes `DINT` and TIA Portal `DInt`.
fn deserialize_type<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<S7Type>, D::Error> {
    let parse_name = |name: String| S7Type::deserialize(name.to_lowercase().into_deserializer());
    Option::deserialize(deserializer)?
        .map(parse_name)
        .transpose()
}
