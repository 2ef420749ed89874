//! References to the points of any input, written as `input/device/point`.

use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

const WILDCARD: &str = "+";

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum ReferenceSyntaxError {
    #[error("`{text}` is not a point; write `input/device/point`, as in \"bus/meter/power\"")]
    MissingLevel { text: String },
    #[error("`{text}` has a wildcard; name one point")]
    Wildcard { text: String },
}

/// One point, as `input/device/point`.
// Only the point's name may contain `/`, so the text is split at the first two.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
#[schemars(inline, extend("format" = "point"))]
pub struct PointReference {
    pub input: String,
    pub device: String,
    pub point: String,
}

/// Points as `input/device/point`, where `+` matches any name at its level.
// A level is `None` for the wildcard.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
#[schemars(inline, extend("format" = "point-pattern"))]
pub struct PointPattern {
    pub input: Option<String>,
    pub device: Option<String>,
    pub point: Option<String>,
}

impl PointPattern {
    pub fn matches_point(&self, input: &str, device: &str, point: &str) -> bool {
        self.matches_device(input, device) && matches_level(&self.point, point)
    }

    pub fn matches_device(&self, input: &str, device: &str) -> bool {
        matches_level(&self.input, input) && matches_level(&self.device, device)
    }
}

pub(super) fn matches_level(level: &Option<String>, name: &str) -> bool {
    level.as_ref().is_none_or(|expected| expected == name)
}

impl FromStr for PointPattern {
    type Err = ReferenceSyntaxError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut levels = text.splitn(3, '/');
        let mut parse_level = || match levels.next() {
            None | Some("") => Err(ReferenceSyntaxError::MissingLevel { text: text.into() }),
            Some(name) => Ok((name != WILDCARD).then(|| name.to_owned())),
        };
        Ok(Self {
            input: parse_level()?,
            device: parse_level()?,
            point: parse_level()?,
        })
    }
}

impl FromStr for PointReference {
    type Err = ReferenceSyntaxError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.parse()? {
            PointPattern {
                input: Some(input),
                device: Some(device),
                point: Some(point),
            } => Ok(Self {
                input,
                device,
                point,
            }),
            _ => Err(ReferenceSyntaxError::Wildcard { text: text.into() }),
        }
    }
}

impl From<&PointReference> for PointPattern {
    fn from(reference: &PointReference) -> Self {
        Self {
            input: Some(reference.input.clone()),
            device: Some(reference.device.clone()),
            point: Some(reference.point.clone()),
        }
    }
}

impl fmt::Display for PointReference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}/{}", self.input, self.device, self.point)
    }
}

impl fmt::Display for PointPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let levels = [&self.input, &self.device, &self.point];
        f.write_str(
            &levels
                .map(|level| level.as_deref().unwrap_or(WILDCARD))
                .join("/"),
        )
    }
}

macro_rules! impl_string_conversions {
    ($($type:ident),*) => {$(
        impl TryFrom<String> for $type {
            type Error = ReferenceSyntaxError;

            fn try_from(text: String) -> Result<Self, Self::Error> {
                text.parse()
            }
        }

        impl From<$type> for String {
            fn from(value: $type) -> Self {
                value.to_string()
            }
        }
    )*};
}

impl_string_conversions!(PointReference, PointPattern);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reference_has_three_levels_and_only_a_pattern_has_wildcards() {
        let reference: PointReference = "bus/pump/flow m3/h".parse().unwrap();
        assert_eq!(reference.point, "flow m3/h");
        assert_eq!(reference.to_string(), "bus/pump/flow m3/h");
        for text in [
            "",
            "bus/pump",
            "bus//flow",
            "bus/pump/",
            "bus.pump.flow",
            "bus/+/flow",
        ] {
            assert!(text.parse::<PointReference>().is_err(), "{text}");
        }
        let pattern: PointPattern = "bus/+/flow".parse().unwrap();
        assert_eq!(pattern.to_string(), "bus/+/flow");
        assert!(pattern.matches_point("bus", "pump", "flow"));
        assert!(!pattern.matches_point("bus", "pump", "level"));
        assert!(!pattern.matches_point("plc", "pump", "flow"));
    }
}
