//! The register map as CSV.

use serde_json::{Value as Json, json};

use super::map::RegisterMap;
use super::mapping::Mapping;
use crate::connectors::modbus::point::RegisterTable;
use crate::points::{Decimal, PointDirectory, PointHandle};
use crate::util::spreadsheet::{create_csv_writer, finish_csv, format_cell};

/// The source is `None` if it is disabled.
type CellFn = fn(&Mapping, Option<&PointHandle>) -> Json;

#[rustfmt::skip]
const COLUMNS: &[(&str, CellFn)] = &[
    ("name", |it, _| json!(it.settings.source)),
    ("table", |it, _| json!(it.settings.table)),
    ("wire address", |it, _| json!(it.settings.address)),
    ("modicon number", |it, _| json!(format_modicon_number(it))),
    ("type", |it, _| json!(it.codec.point_type)),
    ("registers", |it, _| json!(is_register(it).then(|| it.codec.register_count()))),
    ("order", |it, _| json!(it.settings.order.filter(|_| is_register(it)))),
    ("bit", |it, _| json!(it.settings.bit)),
    ("bits", |it, _| json!(it.settings.bits)),
    ("layout", |it, _| json!(it.settings.layout)),
    ("multiplier", |it, _| json!(it.settings.scale)),
    ("divisor", |it, _| json!(it.settings.divisor)),
    ("offset", |it, _| json!(it.settings.offset)),
    ("units", |_, source| json!(source.map(|it| &it.descriptor().units))),
    ("access", |it, source| json!(format_access(it, source))),
    ("min", |it, source| json!(get_limits(it, source).0)),
    ("max", |it, source| json!(get_limits(it, source).1)),
    ("labels", |it, source| json!(format_labels(it, source))),
    ("description", |it, _| json!(it.settings.description)),
];

pub(super) fn export_map(map: &RegisterMap, points: &PointDirectory) -> csv::Result<Vec<u8>> {
    let mut writer = create_csv_writer();
    writer.write_record(COLUMNS.iter().map(|(heading, _)| heading))?;
    for mapping in map.mappings() {
        let source = points.find_configured_point(&mapping.settings.source);
        let cells = COLUMNS
            .iter()
            .map(|(_, get_cell)| get_cell(mapping, source.as_ref()));
        writer.write_record(cells.map(format_cell))?;
    }
    finish_csv(writer)
}

fn is_register(mapping: &Mapping) -> bool {
    !mapping.settings.table.is_bit_table()
}

/// The table's digit and the one-based address, as in 400011.
fn format_modicon_number(mapping: &Mapping) -> String {
    let prefix = match mapping.settings.table {
        RegisterTable::Coil => 0,
        RegisterTable::Discrete => 1,
        RegisterTable::Input => 3,
        RegisterTable::Holding => 4,
    };
    format!("{prefix}{:05}", mapping.settings.address + 1)
}

fn format_access(mapping: &Mapping, source: Option<&PointHandle>) -> &'static str {
    match (
        mapping.settings.write,
        source.is_none_or(|it| it.descriptor().is_polled()),
    ) {
        (false, _) => "R",
        (true, true) => "RW",
        (true, false) => "W",
    }
}

fn get_limits(mapping: &Mapping, source: Option<&PointHandle>) -> (Option<f64>, Option<f64>) {
    let policy = source.and_then(|it| {
        it.descriptor()
            .write
            .as_ref()
            .filter(|_| mapping.settings.write)
    });
    let limits = policy.map_or_default(|it| it.limits);
    (
        limits.min.map(Decimal::to_f64),
        limits.max.map(Decimal::to_f64),
    )
}

fn format_labels(mapping: &Mapping, source: Option<&PointHandle>) -> String {
    let labels = mapping.get_labels(source).iter();
    Vec::from_iter(labels.map(|(code, label)| format!("{code}={label}"))).join("; ")
}
