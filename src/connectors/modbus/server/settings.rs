//! The config keys of a Modbus server.

use std::sync::Arc;

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Deserialize;

use super::ModbusServer;
use super::map::RegisterMap;
use super::mapping::Mapping;
use crate::connector::{BuildContext, NoConnection, Server, Settings};
use crate::connectors::modbus::point::{ByteOrder, PointType, RegisterTable, TextLayout};
use crate::model::ConfigDuration;
use crate::net::{IpNetwork, parse_listen_address};
use crate::points::{DeferredPoint, PointReference};

/// Port 502 needs a privilege.
const DEFAULT_PORT: u16 = 5020;
/// With the gateway's other files, this stays under the common limit of 1,024 file descriptors.
const MAX_CLIENTS: u16 = 256;

/// Serves the latest values of points to Modbus TCP clients, such as an HMI.
#[derive(Deserialize, JsonSchema)]
pub(crate) struct ServerSettings {
    /// The address and port to listen on; `0.0.0.0:502` accepts clients on every interface.
    #[serde(default = "default_listen")]
    listen: String,
    /// The IP addresses and CIDR networks that may connect. Required unless `listen` is a loopback address.
    #[serde(default)]
    allow: Vec<IpNetwork>,
    /// The points to serve, each with its address.
    #[serde(default)]
    points: Vec<DeferredPoint<MappingSettings>>,
    /// The byte order of the points that have none of their own.
    #[serde(default)]
    order: ByteOrder,
    /// The age above which a value is stale. Default: when it is overdue and its input has stalled.
    max_age: Option<ConfigDuration>,
    /// The maximum number of connections. At the limit, a new connection replaces an idle one.
    #[serde(default = "default_max_clients")]
    max_clients: u16,
    /// A connection that completes no request for this long is closed.
    #[serde(default = "default_idle_timeout")]
    idle_timeout: ConfigDuration,
}

/// One point and the address at which it is served.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct MappingSettings {
    /// The point to serve, as `input/device/point`.
    pub source: PointReference,
    /// The register or bit table.
    #[serde(default)]
    pub table: RegisterTable,
    /// The first register or bit, zero-based as on the wire.
    pub address: u32,
    /// How the value is encoded; by default `u16`, or `bool` in a table of bits.
    #[serde(rename = "type")]
    pub point_type: Option<PointType>,
    /// The value of one count: with 0.1, the value 230.1 is served as 2301.
    pub scale: Option<f64>,
    /// Lets clients write this point. Its source must have `write` too.
    #[serde(default)]
    pub write: bool,
    /// The order of bytes on the wire, A being the most significant; by default the server's.
    pub order: Option<ByteOrder>,
    /// The counts in one unit: with 10, the value 230.1 is served as 2301.
    pub divisor: Option<f64>,
    /// The value that is served as 0.
    pub offset: Option<f64>,
    /// The bit that holds the value, or the lowest bit of a field, 0 being the least significant.
    pub bit: Option<u8>,
    /// The width of a bit field, such as 8 for a byte.
    pub bits: Option<u8>,
    /// The length of a string, in registers.
    pub registers: Option<u8>,
    /// The position of a string's characters in each register; by default it follows `order`.
    pub layout: Option<TextLayout>,
    /// The codes to serve for text values, as in { 0 = "off", 1 = "on" }; by default the source's.
    #[serde(default)]
    pub labels: IndexMap<String, String>,
    /// The age above which this value is stale; by default the server's.
    pub max_age: Option<ConfigDuration>,
    /// A free-text description, for the exported register map.
    pub description: Option<String>,
}

fn default_listen() -> String {
    format!("127.0.0.1:{DEFAULT_PORT}")
}

fn default_max_clients() -> u16 {
    32
}

fn default_idle_timeout() -> ConfigDuration {
    ConfigDuration::from_secs(300)
}

impl Settings<dyn Server> for ServerSettings {
    type Connection = NoConnection;

    fn build(
        self,
        _: NoConnection,
        build_context: &mut BuildContext<'_, '_>,
    ) -> Option<Arc<dyn Server>> {
        let BuildContext { path, issues, .. } = build_context;
        if !(1..=MAX_CLIENTS).contains(&self.max_clients) {
            let count = self.max_clients;
            let message = format!("`max_clients` is {count}; give 1 to {MAX_CLIENTS}");
            issues.add_error(path.join("max_clients"), message);
        }
        for (key, duration) in [
            ("idle_timeout", Some(self.idle_timeout)),
            ("max_age", self.max_age),
        ] {
            if duration.is_some_and(|duration| duration.0.is_zero()) {
                issues.add_error(path.join(key), format!("`{key}` must be greater than zero"));
            }
        }
        let points_path = path.join("points");
        let mappings = self.points.into_iter().enumerate().filter_map(
            |(index, DeferredPoint(mut settings))| {
                settings.order = settings.order.or(Some(self.order));
                settings.max_age = settings.max_age.or(self.max_age);
                let result = Mapping::compile(index, settings);
                let key = result.as_ref().err().map_or("", |error| error.key());
                issues.ok_or_record(points_path.join(index).join(key), result)
            },
        );
        let map = RegisterMap::new(mappings.collect());
        map.check_overlaps(&points_path, issues);

        let address = parse_listen_address(&self.listen, DEFAULT_PORT);
        let address = issues.ok_or_record(path.join("listen"), address)?;
        if self.allow.is_empty() && !address.ip().to_canonical().is_loopback() {
            let message = format!(
                "Modbus has no authentication, so a server on {address} needs a list of its \
                 clients; add `allow = [\"192.168.1.20\", \"192.168.2.0/24\"]`"
            );
            issues.add_error(path.join("listen"), message);
        }
        Some(Arc::new(ModbusServer {
            path: path.clone(),
            address,
            allowed_networks: self.allow,
            max_clients: self.max_clients.into(),
            idle_timeout: self.idle_timeout.0,
            map: Arc::new(map),
        }))
    }
}
