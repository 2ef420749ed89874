//! The field names of a struct, from its derived `Deserialize`.

use serde::de::{self, DeserializeOwned, Visitor};

/// Empty unless `T` is deserialized as a struct, which it is not if it uses `flatten`.
pub fn get_field_names<T: DeserializeOwned>() -> &'static [&'static str] {
    let mut field_names: &[&str] = &[];
    let _ = T::deserialize(FieldNameRecorder(&mut field_names));
    field_names
}

/// Records the names that a struct passes to `deserialize_struct`, and then fails.
struct FieldNameRecorder<'a>(&'a mut &'static [&'static str]);

impl<'de> de::Deserializer<'de> for FieldNameRecorder<'_> {
    type Error = de::value::Error;

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Self::Error> {
        Err(de::Error::custom(
            "this deserializer only records field names",
        ))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Self::Error> {
        *self.0 = fields;
        self.deserialize_any(visitor)
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit
        unit_struct newtype_struct seq tuple tuple_struct map enum identifier ignored_any
    }
}
