//! The binary protocol of OPC UA Part 6, up to the secure channel.

mod channel;
mod chunk;
mod reader;
mod response;
mod security;
#[cfg(test)]
mod tests;
mod transport;
mod value;

pub(super) use channel::Channel;
pub(super) use reader::Reader;
pub(super) use response::Response;
#[cfg(fuzzing)]
pub(super) use response::parse_response;
pub(super) use security::{Certificate, ChannelSecurity, KeyPair, find_policy};
pub(super) use value::{BuiltInType, DataValue};
