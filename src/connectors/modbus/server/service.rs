//! Executes requests against the latest values of the mapped points.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use tokio_modbus::Request;

use super::error::RequestError;
use super::frame::{Reply, check_quantity};
use super::map::RegisterMap;
use super::mapping::Mapping;
use super::write::{WritePlan, Writer};
use crate::connectors::modbus::codec::EncodeError;
use crate::connectors::modbus::point::RegisterTable::{self, Coil, Discrete, Holding, Input};
use crate::points::{CurrentReading, PointDirectory, PointHandle};

/// A register map whose sources are resolved in one config.
pub(super) struct Service {
    map: Arc<RegisterMap>,
    /// By mapping index. `None` if the source's input or device is disabled.
    sources: Vec<Option<PointHandle>>,
}

impl Service {
    pub(super) fn new(map: Arc<RegisterMap>, points: &PointDirectory) -> Self {
        let references = map.mappings().iter().map(|it| &it.settings.source);
        let sources = references
            .map(|it| points.find_configured_point(it))
            .collect();
        Self { map, sources }
    }

    pub(super) async fn execute_request(
        &self,
        request: Request<'_>,
        writer: &Writer<'_>,
    ) -> Result<Reply, RequestError> {
        let plan = match request {
            Request::ReadCoils(address, count) => return self.read_block(Coil, address, count),
            Request::ReadDiscreteInputs(address, count) => {
                return self.read_block(Discrete, address, count);
            }
            Request::ReadInputRegisters(address, count) => {
                return self.read_block(Input, address, count);
            }
            Request::ReadHoldingRegisters(address, count) => {
                return self.read_block(Holding, address, count);
            }
            Request::WriteSingleCoil(address, bit) => {
                self.plan_write(writer, Coil, address, &[bit.into()], None)
            }
            Request::WriteMultipleCoils(address, bits) => {
                let words = Vec::from_iter(bits.iter().map(|bit| u16::from(*bit)));
                self.plan_write(writer, Coil, address, &words, None)
            }
            Request::WriteSingleRegister(address, word) => {
                self.plan_write(writer, Holding, address, &[word], None)
            }
            Request::WriteMultipleRegisters(address, words) => {
                self.plan_write(writer, Holding, address, &words, None)
            }
            Request::MaskWriteRegister(address, and_mask, or_mask) => {
                self.plan_write(writer, Holding, address, &[or_mask], Some(!and_mask))
            }
            _ => Err(RequestError::UnsupportedFunction),
        };
        writer.execute_plan(plan?).await.map(|()| Reply::Written)
    }

    /// Addresses and bits between the mappings are 0.
    fn read_block(
        &self,
        table: RegisterTable,
        address: u16,
        count: u16,
    ) -> Result<Reply, RequestError> {
        check_quantity(count.into(), table.max_read_count().into())?;
        let addresses = u32::from(address)..u32::from(address) + u32::from(count);
        let points = self
            .list_points(table, &addresses)?
            .map(|(mapping, source)| {
                let source = require_source(mapping, source)?;
                match source.descriptor().is_polled() {
                    true => Ok((mapping, source)),
                    false => Err(RequestError::WriteOnly {
                        point: mapping.settings.source.to_string(),
                    }),
                }
            });
        let points: Vec<_> = points.collect::<Result<_, _>>()?;
        let queries = points
            .iter()
            .map(|(mapping, source)| (*source, mapping.settings.max_age.map(|age| age.0)));
        let readings = PointHandle::get_current_readings(&Vec::from_iter(queries), Instant::now());

        let mut words = vec![0; count.into()];
        for ((mapping, source), reading) in points.into_iter().zip(readings) {
            let offset = (mapping.settings.address - addresses.start) as usize;
            let encoded_words = encode_reading(mapping, source, reading)?;
            for (word, encoded_word) in words[offset..].iter_mut().zip(encoded_words) {
                *word |= encoded_word;
            }
        }
        Ok(match table.is_bit_table() {
            true => Reply::Bits(words),
            false => Reply::Registers(words),
        })
    }

    /// Records a refusal in the audit trail, for every point that the request covers. `mask`
    /// selects the bits to write in a single register.
    fn plan_write(
        &self,
        writer: &Writer<'_>,
        table: RegisterTable,
        address: u16,
        words: &[u16],
        mask: Option<u16>,
    ) -> Result<WritePlan<'_>, RequestError> {
        let addresses = u32::from(address)..u32::from(address) + words.len() as u32;
        (self.validate_write(table, &addresses, words, mask)).inspect_err(|error| {
            writer.record_refusal(
                self.list_requested_values(table, &addresses, words, mask),
                error,
            );
        })
    }

    /// A value is null if the request has only a part of it, or if it cannot be decoded.
    fn list_requested_values(
        &self,
        table: RegisterTable,
        addresses: &Range<u32>,
        words: &[u16],
        mask: Option<u16>,
    ) -> WritePlan<'_> {
        let mut plan = WritePlan::default();
        for index in self.map.find_overlapping(table, addresses) {
            let mapping = &self.map.mappings()[index];
            let (range, field_mask) = (mapping.get_address_range(), mapping.get_masks()[0]);
            if mask.is_some_and(|mask| mask & field_mask == 0) {
                continue;
            }
            let value = (range.start.checked_sub(addresses.start))
                .and_then(|offset| words.get(offset as usize..)?.get(..range.len()))
                .filter(|_| mask.is_none_or(|mask| mask & field_mask == field_mask))
                .zip(self.sources[index].as_ref())
                .and_then(|(words, source)| mapping.decode_value(words, source).ok());
            plan.add_value(&mapping.settings.source, None, value.unwrap_or_default());
        }
        plan
    }

    /// Validates every address of a write and decodes its values.
    fn validate_write(
        &self,
        table: RegisterTable,
        addresses: &Range<u32>,
        words: &[u16],
        mask: Option<u16>,
    ) -> Result<WritePlan<'_>, RequestError> {
        let (mut plan, mut next_address, mut written_bits) =
            (WritePlan::default(), addresses.start, 0);
        for (mapping, source) in self.list_points(table, addresses)? {
            let (range, field_mask) = (mapping.get_address_range(), mapping.get_masks()[0]);
            if range.start > next_address {
                break;
            }
            next_address = range.end;
            if mask.is_some_and(|mask| mask & field_mask == 0) {
                continue;
            }
            written_bits |= field_mask;
            let reference = &mapping.settings.source;
            if !mapping.settings.write {
                return Err(RequestError::ReadOnly {
                    point: reference.to_string(),
                });
            }
            let source = require_source(mapping, source)?;
            let words = &words[(range.start - addresses.start) as usize..][..range.len()];
            let value = mapping.decode_value(words, source);
            let value = value.map_err(|_| RequestError::Undecodable {
                point: reference.to_string(),
            })?;
            plan.add_value(reference, Some(source.descriptor()), value);
        }
        (next_address == addresses.end).ok_or(RequestError::Unmapped {
            table,
            address: next_address,
        })?;
        mask.is_none_or(|mask| mask == written_bits)
            .ok_or(RequestError::InvalidMask)?;
        Ok(plan)
    }

    fn list_points(
        &self,
        table: RegisterTable,
        addresses: &Range<u32>,
    ) -> Result<impl Iterator<Item = (&Mapping, &Option<PointHandle>)> + use<'_>, RequestError>
    {
        let indexes = self.map.select_mappings(table, addresses)?;
        Ok(self.map.mappings()[indexes.clone()]
            .iter()
            .zip(&self.sources[indexes]))
    }
}

fn require_source<'a>(
    mapping: &Mapping,
    source: &'a Option<PointHandle>,
) -> Result<&'a PointHandle, RequestError> {
    source.as_ref().ok_or_else(|| RequestError::SourceDisabled {
        point: mapping.settings.source.to_string(),
    })
}

fn encode_reading(
    mapping: &Mapping,
    source: &PointHandle,
    reading: CurrentReading,
) -> Result<Vec<u16>, RequestError> {
    let get_name = || mapping.settings.source.to_string();
    match reading {
        CurrentReading::Available(Ok(value)) => {
            mapping.encode_value(&value, source).map_err(|error| {
                let (point, is_text, value) =
                    (get_name(), value.to_json().is_string(), value.to_string());
                match error {
                    EncodeError::ExpectedNumber | EncodeError::ExpectedBool if is_text => {
                        RequestError::UnexpectedText { point, value }
                    }
                    error => RequestError::Unrepresentable {
                        point,
                        value,
                        error: error.into(),
                    },
                }
            })
        }
        CurrentReading::Available(Err(quality)) => Err(RequestError::SourceBad {
            point: get_name(),
            quality,
        }),
        CurrentReading::Pending => Err(RequestError::SourcePending { point: get_name() }),
        CurrentReading::Stale => Err(RequestError::SourceStale { point: get_name() }),
    }
}
