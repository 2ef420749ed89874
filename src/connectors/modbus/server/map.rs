//! A server's points, ordered by table and address.

use std::ops::Range;

use super::error::RequestError;
use super::mapping::Mapping;
use crate::connectors::modbus::point::RegisterTable;
use crate::model::{ConfigIssues, ConfigPath};

/// HMIs read bits in aligned groups of up to this size.
const BIT_ALIGNMENT: u32 = 16;

/// In a valid config, the address ranges of two mappings are either disjoint or equal. They are
/// equal for bit fields of the same registers.
pub(super) struct RegisterMap(Vec<Mapping>);

impl RegisterMap {
    pub(super) fn new(mut mappings: Vec<Mapping>) -> Self {
        mappings.sort_unstable_by_key(|it| {
            let settings = &it.settings;
            (
                settings.table,
                settings.address,
                settings.bit,
                it.config_index,
            )
        });
        mappings.shrink_to_fit();
        Self(mappings)
    }

    pub(super) fn mappings(&self) -> &[Mapping] {
        &self.0
    }

    /// `path` is the config path of the list of points.
    pub(super) fn check_overlaps(&self, path: &ConfigPath, issues: &mut ConfigIssues) {
        // The valid mappings that share the highest address range so far: at most one for each bit.
        let mut group: Vec<&Mapping> = Vec::new();
        for mapping in &self.0 {
            let (table, range) = (mapping.settings.table, mapping.get_address_range());
            group.retain(|it| {
                it.settings.table == table && it.get_address_range().end > range.start
            });
            let has_common_bit = |other: &Mapping| {
                let mut masks = other.get_masks().into_iter().zip(mapping.get_masks());
                masks.any(|(left, right)| left & right != 0)
            };
            let is_conflict =
                |it: &&&Mapping| it.get_address_range() != range || has_common_bit(it);
            let Some(other) = group.iter().find(is_conflict) else {
                group.push(mapping);
                continue;
            };
            let Range { start, end } = other.get_address_range();
            let message = format!(
                "`{}` at {table} address {} overlaps `{}` (points[{}]), which occupies {start} to {}",
                mapping.settings.source,
                range.start,
                other.settings.source,
                other.config_index,
                end - 1,
            );
            issues.add_error(path.join(mapping.config_index).join("address"), message);
        }
    }

    /// Returns the indexes of the mappings in `addresses`. Fails if there is none, if one is only
    /// partly inside, or if `addresses` extend beyond the first or the last mapping of `table`.
    pub(super) fn select_mappings(
        &self,
        table: RegisterTable,
        addresses: &Range<u32>,
    ) -> Result<Range<usize>, RequestError> {
        let mappings = self.get_table_mappings(table);
        let Range { start, end } = self.find_overlapping(table, addresses);
        let create_error = |address| RequestError::Unmapped { table, address };
        (start < end).ok_or(create_error(addresses.start))?;

        for mapping in [&self.0[start], &self.0[end - 1]] {
            let range = mapping.get_address_range();
            if range.start < addresses.start || range.end > addresses.end {
                return Err(RequestError::PartialValue {
                    point: mapping.settings.source.to_string(),
                    first_address: range.start,
                    last_address: range.end - 1,
                });
            }
        }
        let alignment = if table.is_bit_table() {
            BIT_ALIGNMENT
        } else {
            1
        };
        let min_address = mappings[0].settings.address / alignment * alignment;
        let max_end = mappings[mappings.len() - 1].get_address_range().end;
        let max_end = max_end.next_multiple_of(alignment);
        (addresses.start >= min_address).ok_or(create_error(addresses.start))?;
        (addresses.end <= max_end).ok_or(create_error(max_end))?;
        Ok(start..end)
    }

    /// Returns the indexes of the mappings that are wholly or partly in `addresses`.
    pub(super) fn find_overlapping(
        &self,
        table: RegisterTable,
        addresses: &Range<u32>,
    ) -> Range<usize> {
        let start = (self.0).partition_point(|it| {
            (it.settings.table, it.get_address_range().end) <= (table, addresses.start)
        });
        let end = (self.0).partition_point(|it| {
            (it.settings.table, it.settings.address) < (table, addresses.end)
        });
        start..end
    }

    fn get_table_mappings(&self, table: RegisterTable) -> &[Mapping] {
        let start = self.0.partition_point(|it| it.settings.table < table);
        let end = self.0.partition_point(|it| it.settings.table <= table);
        &self.0[start..end]
    }
}
