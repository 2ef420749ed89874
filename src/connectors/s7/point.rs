//! A point's validated address and codec.

use serde_json::{Map, Value as Json, json};

use super::address::{Operand, Width};
use super::codec::Codec;
use super::error::SettingsError;
use super::settings::{S7DeviceOptions, S7PointOptions, S7Type, S7WriteOptions};
use super::wire::{Area, ByteRange};
use crate::points::{DataType, DriverPoint, Layers, PointConfigError, PointSettingsOf};

pub(super) struct S7Point {
    pub range: ByteRange,
    width: Width,
    pub codec: Codec,
    pub write_options: S7WriteOptions,
}

impl S7Point {
    fn from_settings(
        settings: &PointSettingsOf<Self>,
        layers: Layers<'_, Self>,
    ) -> Result<Self, SettingsError> {
        let operand: Operand = settings.address.parse()?;
        let (default_kind, bit) = match operand.width {
            Width::Bit(bit) => (Ok(S7Type::Bool), bit),
            Width::Byte => (Ok(S7Type::U8), 0),
            Width::Word => (Err(SettingsError::WordWithoutType), 0),
            Width::DoubleWord => (Err(SettingsError::DoubleWordWithoutType), 0),
        };
        let kind = settings.kind.map_or(default_kind, Ok)?;
        let encoding = layers.get_option(|device| device.encoding.clone());
        let codec = Codec::new(settings, kind, bit, encoding.as_deref())?;
        check_width(operand.width, &codec)?;
        let (area, base_offset) = match operand.area {
            Some(area) => (area, 0),
            None => {
                let number = layers.get_option(|device| device.db).filter(|db| *db > 0);
                (
                    Area::DataBlock(number.ok_or(SettingsError::MissingDataBlock)?),
                    layers
                        .get_option(|device| device.address_offset)
                        .unwrap_or(0),
                )
            }
        };
        let size = codec.size();
        let start = operand.offset.checked_add(base_offset);
        let start = start.filter(|start| start.checked_add(size - 1).is_some());
        Ok(Self {
            range: ByteRange {
                area,
                start: start.ok_or(SettingsError::EndOutOfRange { size })?,
                size,
            },
            width: operand.width,
            codec,
            write_options: settings
                .write
                .as_ref()
                .map_or_default(|write| write.options),
        })
    }

    /// The address with the device's `db` and `address_offset` applied.
    pub(super) fn get_operand(&self) -> Operand {
        Operand {
            area: Some(self.range.area),
            offset: self.range.start,
            width: self.width,
        }
    }
}

/// A byte address or bit 0 can be the start of any type, and so can any width for a type that has
/// no mnemonic. A word or double word of another size would be ambiguous.
fn check_width(width: Width, codec: &Codec) -> Result<(), SettingsError> {
    let (is_bool, size) = (codec.kind == S7Type::Bool, codec.size());
    let has_mnemonic = size <= 4 && !codec.is_text();
    let address_size = match width {
        Width::Bit(bit) => return (is_bool || bit == 0).ok_or(SettingsError::UnalignedValue),
        _ if is_bool => return Err(SettingsError::BoolWithoutBit),
        Width::Byte => return Ok(()),
        Width::Word => 2,
        Width::DoubleWord => 4,
    };
    (!has_mnemonic || size == address_size)
        .ok_or(SettingsError::WidthMismatch { size, address_size })
}

impl DriverPoint for S7Point {
    type DeviceOptions = S7DeviceOptions;
    type PointOptions = S7PointOptions;
    type WriteOptions = S7WriteOptions;

    fn compile(
        settings: &PointSettingsOf<Self>,
        layers: Layers<'_, Self>,
        _own_layers: Layers<'_, Self>,
    ) -> Result<Self, PointConfigError> {
        Self::from_settings(settings, layers).map_err(|error| match error {
            SettingsError::Common(error) => error,
            error => PointConfigError::Driver {
                key: error.key(),
                error: Box::new(error),
            },
        })
    }

    fn data_type(&self) -> DataType {
        self.codec.data_type()
    }

    fn estimate_heap_bytes(&self) -> usize {
        self.codec.estimate_heap_bytes()
    }

    fn labels(&self) -> &[(i128, String)] {
        self.codec.labels()
    }

    /// The page's write dialog sends digits as text only to the type `string`.
    fn get_type_name(&self) -> String {
        let kind = match self.codec.is_text() {
            true => S7Type::String,
            false => self.codec.kind,
        };
        json!(kind).as_str().unwrap_or_default().to_owned()
    }

    fn describe_address(&self) -> Map<String, Json> {
        Map::from_iter([("address".into(), self.get_operand().to_string().into())])
    }

    fn clear_device_identity(options: &mut S7DeviceOptions) {
        options.max_gap = None;
    }
}
