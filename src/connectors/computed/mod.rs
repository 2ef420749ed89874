//! The `computed` point driver, whose points are CEL expressions over other points.
//!
//! | Module | Job |
//! |---|---|
//! | `point` | The config keys, and their compilation |
//! | `validation` | The checks that need the whole config: references and cycles |
//! | `evaluate` | From the readings of a point's sources to its own reading |
//! | `graph` | The order of evaluation within one input |
//! | `source`, `preview` | The driver, and its API endpoint |
//! | `page` | The extension of the web page |

mod evaluate;
mod graph;
mod page;
mod point;
mod preview;
mod source;
#[cfg(test)]
mod tests;
mod validation;

pub use graph::evaluate_point;

use crate::connector::{ConnectorFactory, ConnectorType};

pub const CONNECTOR_TYPE: ConnectorType = ConnectorType {
    name: "computed",
    title: "Computed",
    input: Some(
        ConnectorFactory::from_point_source::<source::ComputedSource>().with_tools(preview::TOOLS),
    ),
    output: None,
    server: None,
    ota: None,
    page: page::PAGE,
};
