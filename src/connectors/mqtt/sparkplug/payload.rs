//! The part of the Sparkplug B Protocol Buffers schema that an edge node uses.

use prost::{Message, Oneof};

pub(super) const BD_SEQ_METRIC: &str = "bdSeq";
pub(super) const REBIRTH_METRIC: &str = "Node Control/Rebirth";

/// The specification's data type codes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum MetricType {
    Int8 = 1,
    Int16 = 2,
    Int32 = 3,
    Int64 = 4,
    UInt8 = 5,
    UInt16 = 6,
    UInt32 = 7,
    UInt64 = 8,
    Float = 9,
    Double = 10,
    Boolean = 11,
    String = 12,
}

impl MetricType {
    pub(super) fn from_integer_code(code: u32) -> Option<Self> {
        let signed = [Self::Int8, Self::Int16, Self::Int32, Self::Int64];
        let unsigned = [Self::UInt8, Self::UInt16, Self::UInt32, Self::UInt64];
        (signed.into_iter().chain(unsigned)).find(|it| *it as u32 == code)
    }
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct Payload {
    #[prost(uint64, optional, tag = "1")]
    pub timestamp: Option<u64>,
    #[prost(message, repeated, tag = "2")]
    pub metrics: Vec<Metric>,
    #[prost(uint64, optional, tag = "3")]
    pub seq: Option<u64>,
    #[prost(string, optional, tag = "4")]
    pub uuid: Option<String>,
    #[prost(bytes = "vec", optional, tag = "5")]
    pub body: Option<Vec<u8>>,
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct Metric {
    #[prost(string, optional, tag = "1")]
    pub name: Option<String>,
    #[prost(uint64, optional, tag = "2")]
    pub alias: Option<u64>,
    #[prost(uint64, optional, tag = "3")]
    pub timestamp: Option<u64>,
    #[prost(uint32, optional, tag = "4")]
    pub datatype: Option<u32>,
    #[prost(bool, tag = "5")]
    pub is_historical: bool,
    #[prost(bool, tag = "7")]
    pub is_null: bool,
    #[prost(message, optional, boxed, tag = "9")]
    pub properties: Option<Box<PropertySet>>,
    #[prost(oneof = "MetricValue", tags = "10, 11, 12, 13, 14, 15")]
    pub value: Option<MetricValue>,
}

#[derive(Clone, PartialEq, Oneof)]
pub(super) enum MetricValue {
    #[prost(uint32, tag = "10")]
    Int(u32),
    /// A signed value is in two's complement.
    #[prost(uint64, tag = "11")]
    Long(u64),
    #[prost(float, tag = "12")]
    Float(f32),
    #[prost(double, tag = "13")]
    Double(f64),
    #[prost(bool, tag = "14")]
    Boolean(bool),
    #[prost(string, tag = "15")]
    String(String),
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct PropertySet {
    #[prost(string, repeated, tag = "1")]
    keys: Vec<String>,
    #[prost(message, repeated, tag = "2")]
    values: Vec<TypedProperty>,
}

#[derive(Clone, PartialEq, Message)]
struct TypedProperty {
    #[prost(uint32, tag = "1")]
    datatype: u32,
    #[prost(oneof = "PropertyValue", tags = "3, 7, 8")]
    value: Option<PropertyValue>,
}

#[derive(Clone, PartialEq, Oneof)]
pub(super) enum PropertyValue {
    #[prost(uint32, tag = "3")]
    Int(u32),
    #[prost(bool, tag = "7")]
    Boolean(bool),
    #[prost(string, tag = "8")]
    String(String),
}

impl Metric {
    /// A metric of the node itself, which has no alias.
    pub(super) fn from_name(name: &str, datatype: MetricType, value: MetricValue) -> Self {
        Self {
            name: Some(name.to_owned()),
            datatype: Some(datatype as u32),
            value: Some(value),
            ..Self::default()
        }
    }

    pub(super) fn from_bd_seq(bd_seq: u8) -> Self {
        let value = MetricValue::Long(bd_seq.into());
        Self::from_name(BD_SEQ_METRIC, MetricType::Int64, value)
    }

    pub(super) fn add_property(&mut self, key: &str, value: PropertyValue) {
        let datatype = match value {
            PropertyValue::Int(_) => MetricType::Int32,
            PropertyValue::Boolean(_) => MetricType::Boolean,
            PropertyValue::String(_) => MetricType::String,
        };
        let properties = self.properties.get_or_insert_default();
        properties.keys.push(key.to_owned());
        properties.values.push(TypedProperty {
            datatype: datatype as u32,
            value: Some(value),
        });
    }
}

/// The current time, in the form of a payload's timestamp.
pub(super) fn get_timestamp() -> u64 {
    crate::util::clock::now().wall_ms.max(0) as u64
}
