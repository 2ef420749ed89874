//! An edge gateway: events from Modbus, MQTT and NATS are routed, committed to disk, and
//! forwarded when the uplink allows.
//!
//! `docs/architecture.md` lists the modules and their layering. To write a connector, start at
//! [`connector`]; a point driver also uses [`points`]. The other public modules serve the binary,
//! the integration tests and the fuzz targets.

pub mod cli;
pub mod config;
pub mod connector;
pub mod connectors;
pub mod control;
mod delivery;
mod expr;
pub mod model;
pub mod net;
pub mod ota;
pub mod points;
pub mod registry;
pub mod route;
pub mod runtime;
mod simulator;
pub mod store;
pub mod util;
pub mod web;
