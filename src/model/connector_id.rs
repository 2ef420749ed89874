//! The identity of an input, an output or a server.

use std::fmt;

use serde::{Serialize, Serializer};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Direction {
    Input,
    Output,
    Server,
}

/// Displayed and serialized as the connector's config path, such as `outputs.cloud`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnectorId {
    pub direction: Direction,
    pub name: String,
}

impl ConnectorId {
    pub fn input(name: impl Into<String>) -> Self {
        Self {
            direction: Direction::Input,
            name: name.into(),
        }
    }

    pub fn output(name: impl Into<String>) -> Self {
        Self {
            direction: Direction::Output,
            name: name.into(),
        }
    }

    pub fn server(name: impl Into<String>) -> Self {
        Self {
            direction: Direction::Server,
            name: name.into(),
        }
    }
}

impl fmt::Display for ConnectorId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.direction {
            Direction::Input => write!(formatter, "inputs.{}", self.name),
            Direction::Output => write!(formatter, "outputs.{}", self.name),
            Direction::Server => write!(formatter, "servers.{}", self.name),
        }
    }
}

impl Serialize for ConnectorId {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
