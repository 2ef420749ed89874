//! The part of the gateway that an alarm concerns.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::ConnectorId;

/// Displayed and serialized as a string, such as `outputs.cloud`, `inputs.bus.meter` or `store`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum AlarmSource {
    Connector(ConnectorId),
    /// A named part of a connector, such as one device.
    Component(ConnectorId, String),
    Route(String),
    Profile(String),
    /// An `[alarms.NAME]` section.
    Alarm(String),
    /// A point, as `input/device/point`.
    Point(String),
    Config,
    DeadLetters,
    Gateway,
    Ota,
    Store,
    Web,
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("unknown alarm source {text:?}")]
pub struct ParseAlarmSourceError {
    text: String,
}

impl From<ConnectorId> for AlarmSource {
    fn from(id: ConnectorId) -> Self {
        Self::Connector(id)
    }
}

impl fmt::Display for AlarmSource {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Connector(id) => id.fmt(formatter),
            Self::Component(id, component) => write!(formatter, "{id}.{component}"),
            Self::Route(name) => write!(formatter, "routes.{name}"),
            Self::Profile(name) => write!(formatter, "profiles.{name}"),
            Self::Alarm(name) => write!(formatter, "alarms.{name}"),
            Self::Point(reference) => formatter.write_str(reference),
            Self::Config => formatter.write_str("config"),
            Self::DeadLetters => formatter.write_str("dead_letters"),
            Self::Gateway => formatter.write_str("gateway"),
            Self::Ota => formatter.write_str("ota"),
            Self::Store => formatter.write_str("store"),
            Self::Web => formatter.write_str("web"),
        }
    }
}

impl FromStr for AlarmSource {
    type Err = ParseAlarmSourceError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse_connector = |create_id: fn(String) -> ConnectorId, path: &str| match path
            .split_once('.')
        {
            Some((name, component)) => Self::Component(create_id(name.into()), component.into()),
            None => Self::Connector(create_id(path.into())),
        };
        Ok(match (text.split_once('.'), text) {
            (Some(("inputs", path)), _) => parse_connector(ConnectorId::input, path),
            (Some(("outputs", path)), _) => parse_connector(ConnectorId::output, path),
            (Some(("servers", path)), _) => parse_connector(ConnectorId::server, path),
            (Some(("routes", name)), _) => Self::Route(name.into()),
            (Some(("profiles", name)), _) => Self::Profile(name.into()),
            (Some(("alarms", name)), _) => Self::Alarm(name.into()),
            (_, "config") => Self::Config,
            (_, "dead_letters") => Self::DeadLetters,
            (_, "gateway") => Self::Gateway,
            (_, "ota") => Self::Ota,
            (_, "store") => Self::Store,
            (_, "web") => Self::Web,
            _ if text.contains('/') => Self::Point(text.into()),
            _ => return Err(ParseAlarmSourceError { text: text.into() }),
        })
    }
}

impl Serialize for AlarmSource {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// For the command line, which reads a running gateway's status as JSON.
impl<'de> Deserialize<'de> for AlarmSource {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?
            .parse()
            .map_err(de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn every_source_round_trips_through_its_documented_string() {
        let device = AlarmSource::Component(ConnectorId::input("bus"), "meter.1".into());
        for (source, text) in [
            (ConnectorId::input("bus").into(), "inputs.bus"),
            (ConnectorId::output("cloud").into(), "outputs.cloud"),
            (ConnectorId::server("hmi").into(), "servers.hmi"),
            (device, "inputs.bus.meter.1"),
            (AlarmSource::Route("all".into()), "routes.all"),
            (AlarmSource::Profile("pm5".into()), "profiles.pm5"),
            (AlarmSource::Alarm("hot".into()), "alarms.hot"),
            (AlarmSource::Point("inputs/a/v1.2".into()), "inputs/a/v1.2"),
            (AlarmSource::Config, "config"),
            (AlarmSource::DeadLetters, "dead_letters"),
            (AlarmSource::Gateway, "gateway"),
            (AlarmSource::Ota, "ota"),
            (AlarmSource::Store, "store"),
            (AlarmSource::Web, "web"),
        ] {
            assert_eq!(json!(source), text);
            assert_eq!(from_value::<AlarmSource>(json!(text)).unwrap(), source);
        }
        assert!("inputs".parse::<AlarmSource>().is_err());
    }
}
