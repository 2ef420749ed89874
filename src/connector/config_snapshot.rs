//! The parts of a config that a component may refer to outside its own settings.

use serde_json::Value as Json;

use crate::points::PointDirectory;

/// Immutable. A config change publishes a new one in `GatewayContext::config_snapshot`.
#[derive(Default)]
pub struct ConfigSnapshot {
    pub points: PointDirectory,
    /// The value of `gateway` in an expression, with `id` and `vars`.
    pub gateway: Json,
}
