//! Converts JSON readings to typed metric values, and commanded values to JSON.

use serde_json::Value as Json;

use super::payload::{Metric, MetricType, MetricValue};
use crate::points::{DataType, Decimal, JsonReading};

/// A reading, in 16 bytes, since the table keeps one for each metric.
#[derive(Debug, Clone, PartialEq)]
pub(super) enum SampleValue {
    Integer(i64),
    /// Above `i64::MAX`.
    Unsigned(u64),
    /// Finite. It is also a whole number that was written with a decimal point.
    Real(f64),
    Boolean(bool),
    Text(Box<Box<str>>),
    Bad,
}

impl From<JsonReading<'_>> for SampleValue {
    fn from(reading: JsonReading<'_>) -> Self {
        match reading {
            JsonReading::Number(number) => number.into(),
            JsonReading::Bool(flag) => Self::Boolean(flag),
            JsonReading::Text(json) => serde_json::from_str(json).map_or(Self::Bad, Self::Text),
            JsonReading::Bad(_) => Self::Bad,
        }
    }
}

impl From<Decimal> for SampleValue {
    fn from(number: Decimal) -> Self {
        let integer = (!number.has_decimal_point()).then(|| number.round());
        let converted = integer.flatten().and_then(|integer| {
            let signed = integer.try_into().map(Self::Integer);
            (signed.or_else(|_| integer.try_into().map(Self::Unsigned))).ok()
        });
        converted.unwrap_or_else(|| Self::Real(number.to_f64()))
    }
}

impl SampleValue {
    pub(super) fn is_good(&self) -> bool {
        !matches!(self, Self::Bad)
    }

    pub(super) fn get_heap_bytes(&self) -> usize {
        match self {
            Self::Text(text) => size_of::<Box<str>>() + text.len(),
            _ => 0,
        }
    }

    /// `None` if the value is bad, or if `datatype` cannot represent it.
    pub(super) fn encode(&self, datatype: MetricType) -> Option<MetricValue> {
        match (self, datatype) {
            (Self::Bad, _) => None,
            (Self::Text(text), MetricType::String) => Some(MetricValue::String(text.to_string())),
            (_, MetricType::String) => Some(MetricValue::String(self.to_json().to_string())),
            (Self::Boolean(flag), MetricType::Boolean) => Some(MetricValue::Boolean(*flag)),
            (Self::Integer(integer), _) => encode_integer((*integer).into(), datatype),
            (Self::Unsigned(integer), _) => encode_integer((*integer).into(), datatype),
            (Self::Real(real), _) => encode_real(*real, datatype),
            _ => None,
        }
    }

    /// The type of a metric that had `current`, once it must represent this good value too. A
    /// type only widens, so a metric changes its type at most twice.
    pub(super) fn select_type(&self, current: Option<MetricType>) -> MetricType {
        use MetricType::{Boolean, Double, Int64, String, UInt64};
        let candidates: &[_] = match current {
            None => &[Double, Int64, UInt64, Boolean],
            Some(Boolean | Double | String) => &[],
            Some(_) => &[Double],
        };
        (current.iter().chain(candidates).copied())
            .find(|datatype| self.encode(*datatype).is_some())
            .unwrap_or(String)
    }

    pub(super) fn to_json(&self) -> Json {
        match self {
            Self::Integer(integer) => (*integer).into(),
            Self::Unsigned(integer) => (*integer).into(),
            Self::Real(real) => (*real).into(),
            Self::Boolean(flag) => (*flag).into(),
            Self::Text(text) => (&***text).into(),
            Self::Bad => Json::Null,
        }
    }
}

fn encode_integer(integer: i128, datatype: MetricType) -> Option<MetricValue> {
    match datatype {
        MetricType::Int64 => Some(MetricValue::Long(
            i64::try_from(integer).ok()?.cast_unsigned(),
        )),
        MetricType::UInt64 => Some(MetricValue::Long(integer.try_into().ok()?)),
        _ => {
            // A double must not round a 64-bit counter or id, unless it prints as that number.
            let real = integer as f64;
            let is_exact = real as i128 == integer
                || Decimal::from_float(real).and_then(Decimal::round) == Some(integer);
            encode_real(real, datatype).filter(|_| is_exact)
        }
    }
}

fn encode_real(real: f64, datatype: MetricType) -> Option<MetricValue> {
    match datatype {
        MetricType::Double => Some(MetricValue::Double(real)),
        MetricType::Float => {
            let float = real as f32;
            let is_exact = f64::from(float) == real
                || (float.is_finite() && Decimal::from_float(float)?.to_f64() == real);
            is_exact.then_some(MetricValue::Float(float))
        }
        MetricType::Int64 | MetricType::UInt64 if real.fract() == 0.0 => {
            encode_integer(real as i128, datatype)
        }
        _ => None,
    }
}

/// `None` if the point's values decide.
pub(super) fn get_catalog_type(data_type: DataType) -> Option<MetricType> {
    Some(match data_type {
        DataType::Bool => MetricType::Boolean,
        DataType::I64 => MetricType::Int64,
        DataType::U64 => MetricType::UInt64,
        DataType::F32 => MetricType::Float,
        DataType::F64 => MetricType::Double,
        DataType::String => MetricType::String,
        DataType::Any => return None,
    })
}

/// The commanded value of `metric`, whose type in the birth is `birth_type`. `None` for a null, a
/// number that is not finite, and a type that no point has.
pub(super) fn decode_value(metric: &Metric, birth_type: MetricType) -> Option<Json> {
    let stated_type = metric.datatype.and_then(MetricType::from_integer_code);
    let integer_type = stated_type.unwrap_or(birth_type);
    Some(match metric.value.as_ref().filter(|_| !metric.is_null)? {
        // Senders differ in whether they sign-extend a narrow integer.
        MetricValue::Int(bits) => match integer_type {
            MetricType::Int8 => (*bits as i8).into(),
            MetricType::Int16 => (*bits as i16).into(),
            MetricType::UInt8 | MetricType::UInt16 | MetricType::UInt32 | MetricType::UInt64 => {
                (*bits).into()
            }
            _ => bits.cast_signed().into(),
        },
        MetricValue::Long(bits) if integer_type == MetricType::UInt64 => (*bits).into(),
        MetricValue::Long(bits) => bits.cast_signed().into(),
        MetricValue::Float(float) if float.is_finite() => {
            Decimal::from_float(*float)?.to_f64().into()
        }
        MetricValue::Double(double) if double.is_finite() => (*double).into(),
        MetricValue::Float(_) | MetricValue::Double(_) => return None,
        MetricValue::Boolean(flag) => (*flag).into(),
        MetricValue::String(text) => text.as_str().into(),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::MetricType::{Boolean, Double, Float, Int8, Int16, Int64, String, UInt32, UInt64};
    use super::MetricValue as Wire;
    use super::*;

    #[test]
    fn a_type_widens_until_it_represents_the_value() {
        let (minus_three, odd) = (Wire::Long(u64::MAX - 2), Wire::Long((1 << 53) + 1));
        let text = |text: &str| Wire::String(text.into());
        for (json, current, expected_type, expected_value) in [
            ("7", None, Double, Wire::Double(7.0)),
            ("1e18", None, Double, Wire::Double(1e18)),
            ("1e300", Some(Float), Double, Wire::Double(1e300)),
            ("-3", Some(Int64), Int64, minus_three),
            ("7.0", Some(Int64), Int64, Wire::Long(7)),
            ("7.5", Some(Int64), Double, Wire::Double(7.5)),
            ("-1", Some(UInt64), Double, Wire::Double(-1.0)),
            ("230.2", Some(Float), Float, Wire::Float(230.2)),
            ("16777217", Some(Float), Double, Wire::Double(16_777_217.0)),
            ("9007199254740993", None, Int64, odd),
            ("18446744073709551615", None, UInt64, Wire::Long(u64::MAX)),
            ("2.50", Some(Boolean), String, text("2.5")),
        ] {
            let value = SampleValue::from(Decimal::parse_json(json).unwrap());
            assert_eq!(value.select_type(current), expected_type, "{json}");
            assert_eq!(value.encode(expected_type), Some(expected_value), "{json}");
        }
    }

    #[test]
    fn a_commanded_value_keeps_its_sign_and_its_digits() {
        for (value, stated_type, birth_type, expected) in [
            (Wire::Int(65_533), Some(Int16), Int64, Some(json!(-3))),
            (Wire::Int(u32::MAX - 2), Some(Int16), Int64, Some(json!(-3))),
            (Wire::Int(253), Some(Int8), Double, Some(json!(-3))),
            (Wire::Int(!0), Some(UInt32), Int64, Some(json!(u32::MAX))),
            (Wire::Long(u64::MAX), None, Int64, Some(json!(-1))),
            (Wire::Long(u64::MAX), None, UInt64, Some(json!(u64::MAX))),
            (Wire::Float(0.1), None, Float, Some(json!(0.1))),
            (Wire::Double(f64::NAN), None, Double, None),
        ] {
            let metric = Metric {
                datatype: stated_type.map(|it| it as u32),
                value: Some(value),
                ..Metric::default()
            };
            assert_eq!(decode_value(&metric, birth_type), expected, "{metric:?}");
        }
    }
}
