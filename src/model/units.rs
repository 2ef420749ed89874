//! Durations and sizes with units, as written in a config.

use std::borrow::Cow;
use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// Prevents overflow in arithmetic on `Instant`.
const MAX_DURATION: Duration = Duration::from_secs(20 * 366 * 86_400);

/// A duration or a size that does not parse.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum UnitError {
    #[error("in `{text}`, `M` is ambiguous; write `m` for minutes, or `months`")]
    AmbiguousUnit { text: String },
    #[error("`{text}` is too long; the limit is 20 years")]
    DurationTooLong { text: String },
    #[error(r#"`{text}` is not a duration; give a number and a unit in quotes, such as "500ms", "2s" or "5m""#)]
    InvalidDuration { text: String },
    #[error(r#"`{text}` is not a size; write it like "512KiB", "64MiB" or "1GiB""#)]
    InvalidSize { text: String },
}

/// A duration such as `"2s"` or `"1h 30m"`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConfigDuration(pub Duration);

impl ConfigDuration {
    pub const fn from_secs(secs: u64) -> Self {
        Self(Duration::from_secs(secs))
    }

    pub const fn from_millis(millis: u64) -> Self {
        Self(Duration::from_millis(millis))
    }
}

impl FromStr for ConfigDuration {
    type Err = UnitError;

    fn from_str(text: &str) -> Result<Self, UnitError> {
        // `humantime` would parse `5M` as five months.
        if text
            .split(|c: char| !c.is_alphabetic())
            .any(|unit| unit == "M")
        {
            return Err(UnitError::AmbiguousUnit { text: text.into() });
        }
        match humantime::parse_duration(text.trim()) {
            Ok(duration) if duration <= MAX_DURATION => Ok(Self(duration)),
            Ok(_) => Err(UnitError::DurationTooLong { text: text.into() }),
            Err(_) => Err(UnitError::InvalidDuration { text: text.into() }),
        }
    }
}

impl fmt::Display for ConfigDuration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_duration(self.0).fmt(f)
    }
}

/// A number of bytes such as `"64MiB"`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size(pub u64);

impl Size {
    pub const fn from_kib(kib: u64) -> Self {
        Self(kib << 10)
    }

    pub const fn from_mib(mib: u64) -> Self {
        Self(mib << 20)
    }

    /// Saturates on 32-bit targets.
    pub fn as_usize(self) -> usize {
        usize::try_from(self.0).unwrap_or(usize::MAX)
    }
}

impl FromStr for Size {
    type Err = UnitError;

    fn from_str(text: &str) -> Result<Self, UnitError> {
        match text.trim().parse::<bytesize::ByteSize>() {
            Ok(size) => Ok(Self(size.0)),
            Err(_) => Err(UnitError::InvalidSize { text: text.into() }),
        }
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = bytesize::ByteSize(self.0).to_string();
        f.pad(&text.replace(".0 ", " ").replace(' ', ""))
    }
}

/// Converts a number without a unit to a string, so that the parser reports its own error for it.
struct StringOrNumberVisitor(&'static str);

impl de::Visitor<'_> for StringOrNumberVisitor {
    type Value = String;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }

    fn visit_str<E>(self, text: &str) -> Result<String, E> {
        Ok(text.to_owned())
    }

    fn visit_i64<E>(self, number: i64) -> Result<String, E> {
        Ok(number.to_string())
    }

    fn visit_u64<E>(self, number: u64) -> Result<String, E> {
        Ok(number.to_string())
    }
}

macro_rules! impl_string_serde {
    ($unit:ident, $format:literal, $expected:literal) => {
        impl<'de> Deserialize<'de> for $unit {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                let text = deserializer.deserialize_any(StringOrNumberVisitor($expected))?;
                text.parse().map_err(de::Error::custom)
            }
        }

        impl Serialize for $unit {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl JsonSchema for $unit {
            fn inline_schema() -> bool {
                true
            }

            fn schema_name() -> Cow<'static, str> {
                stringify!($unit).into()
            }

            fn json_schema(_: &mut SchemaGenerator) -> Schema {
                json_schema!({ "type": ["string", "integer"], "format": $format })
            }
        }
    };
}

impl_string_serde!(ConfigDuration, "span", r#"a duration such as "2s""#);
impl_string_serde!(Size, "size", r#"a size such as "64MiB""#);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn units_parse_and_display() {
        assert_eq!("1m 30s".parse(), Ok(ConfigDuration::from_secs(90)));
        assert_eq!("0.5s".parse(), Ok(ConfigDuration::from_millis(500)));
        assert_eq!("64 MiB".parse(), Ok(Size::from_mib(64)));
        assert_eq!(Size::from_mib(64).to_string(), "64MiB");
    }

    #[test]
    fn duration_without_unit_is_rejected() {
        let error = serde_json::from_str::<ConfigDuration>("5").unwrap_err();
        assert!(error.to_string().contains("a number and a unit"), "{error}");
    }

    #[test]
    fn uppercase_m_is_rejected_as_ambiguous() {
        assert!(
            "5M".parse::<ConfigDuration>()
                .unwrap_err()
                .to_string()
                .contains("ambiguous")
        );
    }
}
