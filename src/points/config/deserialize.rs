//! Deserializes a table that mixes common keys with a driver's options, in one pass.
//!
//! `#[serde(flatten)]` cannot do this: it buffers the values, which loses the position of an
//! error, and it does not work with `deny_unknown_fields`.

use std::fmt;
use std::marker::PhantomData;

use schemars::JsonSchema;
use serde::de::value::MapAccessDeserializer;
use serde::de::{
    DeserializeOwned, DeserializeSeed, Error, Expected, IntoDeserializer, MapAccess, Unexpected,
    Visitor,
};
use serde::{Deserialize, Deserializer};
use toml::de::ValueDeserializer;

use super::settings::{DeviceSettings, DriverOptions, PointSettings, WriteSettings};
use crate::model::get_field_names;

/// A settings struct with common keys and a field of driver options.
trait MixedSettings: Default {
    type Options: DriverOptions;
    const COMMON_KEYS: &[&str];
    const REQUIRED_KEY: Option<&str> = None;

    /// Reads the value of `key`, which is one of `COMMON_KEYS`.
    fn read_value<'de, M: MapAccess<'de>>(
        &mut self,
        key: &str,
        map: &mut M,
    ) -> Result<(), M::Error>;

    fn set_options(&mut self, options: Self::Options);

    fn from_map<'de, M: MapAccess<'de>>(map: M) -> Result<Self, M::Error> {
        let mut settings = Self::default();
        let options = Self::Options::deserialize(MapAccessDeserializer::new(OptionsAccess {
            map,
            settings: &mut settings,
            known_keys: KnownKeys([Self::COMMON_KEYS, get_field_names::<Self::Options>()]),
            missing_key: Self::REQUIRED_KEY,
        }))?;
        settings.set_options(options);
        Ok(settings)
    }
}

/// Implements the part of [`MixedSettings`] that lists the common fields.
macro_rules! common_fields {
    ($($field:ident $(as $wrapper:ident)?),*) => {
        const COMMON_KEYS: &[&str] = &[$(stringify!($field)),*];

        fn read_value<'de, M: MapAccess<'de>>(&mut self, key: &str, map: &mut M) -> Result<(), M::Error> {
            $(if key == stringify!($field) {
                self.$field = map.next_value()$(.map(|$wrapper(value)| value))??;
            })*
            Ok(())
        }

        fn set_options(&mut self, options: Self::Options) {
            self.options = options;
        }
    };
}

impl<D: DriverOptions, P: DriverOptions, W: DriverOptions> MixedSettings
    for DeviceSettings<D, P, W>
{
    type Options = D;
    common_fields!(
        profile,
        enabled,
        description,
        interval,
        report,
        heartbeat,
        groups,
        points
    );
}

impl<P: DriverOptions, W: DriverOptions> MixedSettings for PointSettings<P, W> {
    type Options = P;
    const REQUIRED_KEY: Option<&str> = Some("name");
    common_fields!(
        name,
        units,
        description,
        interval,
        group,
        poll,
        report,
        deadband,
        write as BoolOrWrite
    );
}

impl<W: DriverOptions> MixedSettings for WriteSettings<W> {
    type Options = W;
    common_fields!(min, max, repeat, repeat_for, fallback);
}

/// Yields the option entries of `map`, and stores its common entries in `settings`.
struct OptionsAccess<'a, M, S> {
    map: M,
    settings: &'a mut S,
    known_keys: KnownKeys,
    missing_key: Option<&'static str>,
}

impl<'de, M: MapAccess<'de>, S: MixedSettings> MapAccess<'de> for OptionsAccess<'_, M, S> {
    type Error = M::Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(
        &mut self,
        seed: K,
    ) -> Result<Option<K::Value>, M::Error> {
        while let Some(key) = self.map.next_key_seed(self.known_keys)? {
            if !S::COMMON_KEYS.contains(&key) {
                return seed.deserialize(key.into_deserializer()).map(Some);
            }
            self.missing_key.take_if(|missing| *missing == key);
            self.settings.read_value(key, &mut self.map)?;
        }
        self.missing_key
            .map_or(Ok(None), |key| Err(Error::missing_field(key)))
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, M::Error> {
        self.map.next_value_seed(seed)
    }
}

/// Deserializes a key, and rejects one that is in neither list.
#[derive(Clone, Copy)]
struct KnownKeys([&'static [&'static str]; 2]);

impl<'de> DeserializeSeed<'de> for KnownKeys {
    type Value = &'static str;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<&'static str, D::Error> {
        let key = String::deserialize(deserializer)?;
        let known_key = self.0.into_iter().flatten().find(|known| **known == key);
        // Same wording as serde's `unknown_field`, which needs a single static list.
        known_key.copied().ok_or_else(|| {
            let expected = self.0.concat().join("`, `");
            Error::custom(format!(
                "unknown field `{key}`, expected one of `{expected}`"
            ))
        })
    }
}

impl<D: DriverOptions, P: DriverOptions, W: DriverOptions> DeviceSettings<D, P, W> {
    /// The common keys and the driver's.
    pub fn list_keys() -> Vec<&'static str> {
        [Self::COMMON_KEYS, get_field_names::<D>()].concat()
    }
}

impl<'de, D: DriverOptions, P: DriverOptions, W: DriverOptions> Deserialize<'de>
    for DeviceSettings<D, P, W>
{
    fn deserialize<T: Deserializer<'de>>(deserializer: T) -> Result<Self, T::Error> {
        deserializer.deserialize_map(TableVisitor(PhantomData))
    }
}

struct TableVisitor<S>(PhantomData<S>);

impl<'de, S: MixedSettings> Visitor<'de> for TableVisitor<S> {
    type Value = S;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a table, as in { key = value }")
    }

    fn visit_map<M: MapAccess<'de>>(self, map: M) -> Result<S, M::Error> {
        S::from_map(map)
    }
}

impl<'de, P: DriverOptions, W: DriverOptions> Deserialize<'de> for PointSettings<P, W> {
    fn deserialize<T: Deserializer<'de>>(deserializer: T) -> Result<Self, T::Error> {
        deserializer.deserialize_any(PointVisitor(PhantomData))
    }
}

/// Also accepts a point as TOML text. The loader passes the points of a long list that way, so
/// that only one at a time is a parsed TOML tree.
struct PointVisitor<P, W>(PhantomData<(P, W)>);

impl<'de, P: DriverOptions, W: DriverOptions> Visitor<'de> for PointVisitor<P, W> {
    type Value = PointSettings<P, W>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(r#"a point, as in { name = "voltage", address = 0 }"#)
    }

    fn visit_map<M: MapAccess<'de>>(self, map: M) -> Result<Self::Value, M::Error> {
        PointSettings::from_map(map)
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Self::Value, E> {
        parse_point_text(text, &self)
    }
}

fn parse_point_text<T: DeserializeOwned, E: Error>(
    text: &str,
    expected: &dyn Expected,
) -> Result<T, E> {
    if !text.starts_with('{') {
        return Err(E::invalid_type(Unexpected::Str(text), expected));
    }
    let point = ValueDeserializer::parse(text).and_then(T::deserialize);
    point.map_err(|error| E::custom(error.message()))
}

/// An element of a `points` list of any other form. Like [`PointSettings`], it also accepts TOML
/// text.
#[derive(JsonSchema)]
#[schemars(transparent)]
pub struct DeferredPoint<T>(pub T);

impl<'de, T: DeserializeOwned> Deserialize<'de> for DeferredPoint<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer
            .deserialize_any(DeferredVisitor(PhantomData))
            .map(Self)
    }
}

struct DeferredVisitor<T>(PhantomData<T>);

impl<'de, T: DeserializeOwned> Visitor<'de> for DeferredVisitor<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a table, as in { key = value }")
    }

    fn visit_map<M: MapAccess<'de>>(self, map: M) -> Result<T, M::Error> {
        T::deserialize(MapAccessDeserializer::new(map))
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<T, E> {
        parse_point_text(text, &self)
    }
}

/// Reads `write = true` as `write = {}`, and `write = false` as no `write`.
struct BoolOrWrite<W>(Option<WriteSettings<W>>);

impl<'de, W: DriverOptions> Deserialize<'de> for BoolOrWrite<W> {
    fn deserialize<T: Deserializer<'de>>(deserializer: T) -> Result<Self, T::Error> {
        deserializer.deserialize_any(Self(None))
    }
}

impl<'de, W: DriverOptions> Visitor<'de> for BoolOrWrite<W> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("true, or limits such as { min = 0, max = 100 }")
    }

    fn visit_bool<E>(self, is_writable: bool) -> Result<Self, E> {
        Ok(Self(is_writable.then(WriteSettings::default)))
    }

    fn visit_map<M: MapAccess<'de>>(self, map: M) -> Result<Self, M::Error> {
        Ok(Self(Some(WriteSettings::from_map(map)?)))
    }
}
